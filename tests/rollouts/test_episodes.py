"""What reward functions are shown of a sampled reply."""

from concurrent.futures import Future
from unittest.mock import Mock

import numpy as np
import pytest
from chat.corpus import tokenizer_for

from burnish import Chat, Completion, SamplingParams, add_response_schema
from burnish.data import PromptRow
from burnish.rollouts.collector import Collector
from burnish.rollouts.rewards import Rewards


@pytest.mark.parametrize(
    ("prepare", "expected"),
    [
        (lambda tokenizer: tokenizer, {"content": "<think>\nr\n</think>\n\n4"}),
        (add_response_schema, {"content": "4", "reasoning_content": "r"}),
    ],
)
def test_rewards_see_a_parsed_reply_only_after_add_response_schema(prepare, expected):
    tokenizer = prepare(tokenizer_for("qwen3", "roles"))
    chat, asked, seen = Chat(tokenizer), [{"role": "user", "content": "2+2?"}], []
    ids = np.array(tokenizer.encode("<think>\nr\n</think>\n\n4<|im_end|>"))
    sampled = Future()
    sampled.set_result([[Completion(ids, np.zeros(len(ids), np.float32), "stop", 0)]])
    sampler = Mock(submit=lambda *_: sampled)

    def reward(completions):
        seen.extend(completions)
        return [0.0]

    row = PromptRow("Row 1", asked, chat.prompt(asked).tokens, {})
    Collector(chat, sampler, Rewards(reward), SamplingParams(max_tokens=32))([row], 1)
    assert seen == [[{"role": "assistant", **expected}]]
