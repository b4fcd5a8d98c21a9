"""`rollout_func`, which writes the episodes in the sampler's place."""

import pytest
import torch
from agents import build

from burnish import InputError


def rollouts(**changed):
    def rollout_func(prompts, trainer):
        one = {"prompt_ids": [1, 2], "completion_ids": [40, 41, 42, trainer.chat.eos_token_id]}
        one |= {"logprobs": [-1.0, 0.0, -2.0, -3.0], "env_mask": [1, 0, 1, 1], "score": prompts[0][0]["content"]}
        return {key: [value] * len(prompts) for key, value in one.items()} | changed

    return rollout_func


def test_its_ids_are_trained_as_they_are_and_its_other_keys_reach_the_rewards(tmp_path):
    seen = []

    def reward(score, shared, completion_ids):
        seen.extend([score, shared, completion_ids[0][:3]])
        return [0.0, 1.0]

    trainer = build(
        tmp_path, rollout_func=rollouts(shared=7, prompt_ids=torch.tensor([[1, 2]] * 2)), reward_funcs=reward
    )
    trainer.train()
    sequence, stop = trainer.trained[0], trainer.chat.eos_token_id
    assert (sequence.tokens.tolist(), sequence.targets.tolist()) == ([1, 2, 40, 41, 42, stop], [40, 42, stop])
    assert sequence.columns["sampler_logprobs"].tolist() == [-1, -2, -3]
    assert seen == [["Go", "Go"], [7, 7], [40, 41, 42]]
    assert trainer.state.log_history[0]["completions/clipped_ratio"] == 0


def test_logprobs_may_be_none_unless_the_loss_starts_from_them(tmp_path):
    trainer = build(tmp_path, rollout_func=rollouts(logprobs=None))
    trainer.train()
    assert "sampler_logprobs" not in trainer.trained[0].columns
    with pytest.raises(InputError, match="logprobs=None"):
        build(tmp_path, "DPPO", rollout_func=rollouts(logprobs=None)).train()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda prompts, trainer: {"prompt_ids": []}, "Return a dict with"),
        (lambda prompts, trainer: 1 / 0, "rollout_func raised ZeroDivisionError"),
        (rollouts(completion_ids=[[1]]), "1 completion_ids for 2 prompts"),
        (rollouts(completion_ids=[[], []]), r"row 0, rollout_func gave \[\] in completion_ids"),
        (rollouts(prompt_ids=["ab", "ab"]), "token ids"),
        (rollouts(env_mask=[[1, 0]] * 2), "env_mask"),
        (rollouts(env_mask=[[0] * 4] * 2), "at least one 1"),
        (rollouts(logprobs=[[-1.0]] * 2), "1 logprobs"),
        (rollouts(completions=["a", "b"]), "Rename it"),
    ],
)
def test_a_wrong_result_is_named(function, message, tmp_path):
    with pytest.raises(InputError, match=message):
        build(tmp_path, rollout_func=function).train()
