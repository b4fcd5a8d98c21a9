"""The stock rewards on every form in which a reply reaches them."""

import pickle
from itertools import chain

import pytest
from agents import END, START, TEMPLATE, add, agent_tokenizer, build, call, play, text, user
from chat.corpus import byte_tokenizer

from burnish import add_response_schema, rewards
from burnish.rollouts.reward_models import _conversation
from burnish.runtime.records import read_record

OF_TEXT = [
    rewards.accuracy_reward,
    rewards.reasoning_accuracy_reward,
    rewards.think_format_reward,
    rewards.get_cosine_scaled_reward(10**9, -1.0, -1.0),
]
OF_IDS = [rewards.get_soft_overlong_punishment(500, 100), rewards.get_repetition_penalty_reward(40)]
RIGHT, WRONG = [1, 1, 1, 1, 0, 0], [0, 0, 1, -1, 0, 0]
REASONS = TEMPLATE.replace(
    "{{ m.content }}", "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
)
OPENS = REASONS.replace("assistant\n{% endif %}", "assistant\n<think>{% endif %}")
ROWS = [{"prompt": user("Go"), "solution": "4"}]
CALL = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "add", "arguments": {}}}]}


def said(content, **more):
    return {"role": "assistant", "content": content, **more}


def marks(completion, prompt):
    given = {"completions": [completion], "prompts": [prompt], "solution": ["4"], "completion_ids": [[1, 2, 3]]}
    return pytest.approx([func(**given)[0] for func in OF_TEXT + OF_IDS])


def forms(answer, other):
    """Each as a completion and its prompt. `other` is an answer that must not be the one that is judged."""
    box, decoy, ask = rf"\boxed{{{answer}}}", rf"\boxed{{{other}}}", user("Go")
    whole, result = f"<think>Add.</think>{box}", {"role": "tool", "content": decoy}
    return {
        "string": (whole, f"1+1 is {decoy}. Go"),
        "message": ([said(whole)], ask),
        "message without a role": ([{"content": whole}], ask),
        "parts": ([said([{"type": "text", "text": whole[:-4]}, {"type": "text", "text": whole[-4:]}])], ask),
        "parsed": ([said(box, reasoning_content=decoy)], ask),
        "episode": ([CALL, result, said(box, reasoning_content="Add.")], ask),
        "ends on a result": ([said(whole, tool_calls=CALL["tool_calls"]), result], ask),
        "ends on the environment": ([said(decoy), *ask, said(whole), *user(decoy)], ask),
        "opened string": (f"Add.\n</think>\n\n{box}", "Go\n<think>\n"),
        "prefill": ([said(f"{answer}}}")], [*ask, said(r"<think>Add.</think>\boxed{")]),
        "parsed prefill": ([said(box, reasoning_content=" add.")], [*ask, said("<think>First")]),
        "prefilled reasoning": ([said(box)], [*ask, said("", reasoning_content="Add.")]),
        "prefilled episode": ([CALL, result, said(whole)], [*ask, said("<think>First")]),
    }


@pytest.mark.parametrize("form", forms(4, 5))
def test_a_right_reply_gets_full_marks_and_a_wrong_one_does_not(form):
    assert marks(*forms(4, 5)[form]) == RIGHT
    assert marks(*forms(5, 4)[form]) == WRONG


@pytest.mark.parametrize(
    ("completion", "prompt", "expected"),
    [
        (r"\boxed{4}", "Go<think>", [1, 0, 0, 1]),
        ([said("", reasoning_content=r"\boxed{4}")], user("Go"), [0, 0, 0, -1]),
        ([said(r"Add.</think>\boxed{4}")], user("Go <think>"), [1, 1, 0, 1]),
        (r"Add.</think>\boxed{4}", "Use <think> tags. Go", [1, 1, 0, 1]),
        (r"<think>Add.</think>\boxed{4}", "Go<think>", [1, 1, 0, 1]),
        ([said(r"<think>Add.</think>\boxed{4}"), *user("Sure?"), CALL], user("Go"), [0, 0, 0, -1]),
        ([], user("Go"), [0, 0, 0, -1]),
    ],
)
def test_a_block_has_to_be_opened_once_and_closed(completion, prompt, expected):
    assert marks(completion, prompt) == [*expected, 0, 0]


def scored(trainer):
    """Only the completions are passed on, and as they would reach another process."""
    given = trainer.scored[0]
    return marks(pickle.loads(pickle.dumps(given.completions[0])), user("Go"))


def writing(*pieces):
    """A `rollout_func` whose episode has these pieces of text, the model's and the environment's in turn."""

    def rollout_func(prompts, trainer):
        ids = [trainer.chat.processing_class.encode(piece, add_special_tokens=False) for piece in pieces]
        one = {"prompt_ids": trainer.chat.prompt(prompts[0]).tokens, "completion_ids": list(chain(*ids))}
        one["env_mask"] = [1 - index % 2 for index, each in enumerate(ids) for _ in each]
        return {key: [value] * len(prompts) for key, value in one.items()} | {"logprobs": None}

    return rollout_func


def rolled(folder, tokenizer, *pieces, **arguments):
    trainer = build(folder, tokenizer=tokenizer, rollout_func=writing(*pieces), train_dataset=ROWS, **arguments)
    trainer.train()
    return trainer


@pytest.mark.parametrize("parses", [False, True])
@pytest.mark.parametrize(
    ("template", "reply", "expected"),
    [
        (OPENS, "Add.\n</think>\n\n\\boxed{4}", RIGHT),
        (OPENS, "</think>\\boxed{4}", RIGHT),
        (OPENS, "Add.", [0, 0, 0, -1, 0, 0]),
        (REASONS, "<think>\n\n</think>\\boxed{4}", RIGHT),
        (REASONS, "\\boxed{4}", [1, 0, 0, 1, 0, 0]),
    ],
    ids=["opened", "opened and empty", "never closed", "empty", "no block"],
)
def test_parsing_and_a_template_that_opens_the_block_change_no_mark(template, reply, expected, parses, tmp_path):
    tokenizer = agent_tokenizer(template)
    trainer = rolled(tmp_path, add_response_schema(tokenizer) if parses else tokenizer, reply + END)
    assert scored(trainer) == expected
    assert parses or trainer.scored[0].completions[0] == [said(reply)]


def test_tags_that_are_special_tokens_are_seen(tmp_path):
    tokenizer = byte_tokenizer(TEMPLATE, special=[START, END, "<think>", "</think>"], eos_token=END)
    assert scored(rolled(tmp_path, tokenizer, r"<think>Add.</think>\boxed{4}" + END)) == RIGHT


def test_the_last_turn_of_an_episode_with_a_call_is_judged(tmp_path):
    turns = "Call.</think>" + call("add", a=2, b=2), r"Done.</think>\boxed{4}"
    options = {"max_completion_length": 300}
    trainer = play(tmp_path, *turns, tools=[add], tokenizer=agent_tokenizer(OPENS), options=options)
    assert [message["role"] for message in trainer.scored[0].completions[0]] == ["assistant", "tool", "assistant"]
    assert scored(trainer) == RIGHT


@pytest.mark.parametrize(("answer", "other", "expected"), [(4, 5, RIGHT), (5, 4, WRONG)])
def test_of_a_rollout_with_a_mask_the_models_last_turn_is_judged(answer, other, expected, tmp_path):
    between = f"\n{START}user\n\\boxed{{{other}}}{END}\n{START}assistant\n<think>"
    pieces = f"Ask.</think>Well?{END}", between, f"Add.</think>\\boxed{{{answer}}}{END}", between
    assert scored(rolled(tmp_path, agent_tokenizer(OPENS), *pieces)) == expected


class Asks:
    def reset(self, **_):
        return " on"


@pytest.mark.parametrize(
    ("turns", "arguments", "asked"),
    [
        ([r" add.</think>\boxed{4}"], {"environment_factory": Asks}, "Go on"),
        ([r" add.</think>\boxed{4}"], {"tools": [add]}, "Go"),
        ([" call.</think>" + call("add", a=2, b=2), r"<think>Done.</think>\boxed{4}"], {"tools": [add]}, "Go"),
    ],
    ids=["environment", "parsed", "two turns"],
)
def test_an_episode_continues_its_prefill_and_is_judged_with_it(turns, arguments, asked, tmp_path):
    arguments |= {"train_dataset": [{"prompt": [*user("Go"), said("<think>First")]}]}
    trainer = play(
        tmp_path, *turns, tokenizer=agent_tokenizer(REASONS), options={"max_completion_length": 300}, **arguments
    )
    assert text(trainer, trainer.asked[0].tokens).endswith(f"{asked}{END}\n{START}assistant\n<think>First")
    assert marks(trainer.scored[0].completions[0], trainer.scored[0].prompts[0]) == RIGHT


def test_a_reward_model_reads_a_prefill_and_its_reply_as_one_turn():
    assert _conversation([*user("Go"), said("Step 1:")], [said(" add.")]) == [*user("Go"), said("Step 1: add.")]


@pytest.mark.parametrize("method", ["GRPO", "RLOO", "OnlineDPO", "SDPO"])
def test_a_reward_that_never_varies_is_named(method, tmp_path, caplog):
    def varied(prompts):
        return [index % 2 for index in range(len(prompts))]

    def unsuited(prompts):
        return [None] * len(prompts)

    funcs, options = [varied, rewards.think_format_reward, unsuited], {"max_steps": 2}
    options["max_new_tokens" if method == "OnlineDPO" else "max_completion_length"] = 3
    build(tmp_path, method, options, reward_funcs=funcs).train()
    found = [line["message"] for line in read_record(tmp_path / "out").warnings if line["kind"] == "constant_reward"]
    assert [message.partition(" in this run")[0] for message in found] == [
        "The reward think_format_reward has given nothing but 0",
        "The reward unsuited has given nothing but None",
    ]
    assert all(caplog.text.count(message) == 1 for message in found)
