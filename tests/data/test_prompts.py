import copy

import pytest

from burnish.data import as_rows, encode_prompts
from burnish.errors import InputError

ASK = [{"role": "user", "content": "2+2?"}]


def encode(rows, chat):
    return encode_prompts(as_rows(rows), chat)


def test_every_other_column_reaches_rewards_except_completion(gpt2):
    rows = [{"Prompt": "2+2=", "completion": "4", "Meta": {"a": [1, None]}}, {"prompt": "a", "level": 2}]
    prompts = encode(rows, gpt2)
    assert prompts.columns == ("Meta", "level")
    assert [(row.label, row.prompt, row.tokens.tolist(), row.columns) for row in prompts] == [
        ("row 0", "2+2=", [17, 10, 17, 28], {"Meta": {"a": [1, None]}, "level": None}),
        ("row 1", "a", [64], {"Meta": None, "level": 2}),
    ]


def test_a_question_is_a_user_s_turn_or_a_line(inst, gpt2):
    rows = [{"question": "2+2?", "answer": "Add.\n#### 4\n"}]
    [chat], [plain] = encode(rows, inst), encode(rows, gpt2)
    ids = inst.processing_class.apply_chat_template(ASK, add_generation_prompt=True, return_dict=False)
    assert (chat.prompt, chat.tokens.tolist()) == (ASK, ids)
    assert (plain.prompt, plain.tokens.tolist()) == ("2+2?\n", [17, 10, 17, 30, 198])
    assert chat.columns == plain.columns == rows[0] | {"solution": "4"}


@pytest.mark.parametrize(
    ("columns", "solution"),
    [
        ({"Answer": " four "}, "four"),
        ({"answer": 4}, "4"),
        ({"answer": "#### Working\nAdd.\n#### 4"}, "4"),
        ({"answer": "#### 4", "solution": " mine "}, " mine "),
        ({"answer": "#### 4", "solution": None}, "4"),
    ],
)
def test_the_solution_of_a_question(gpt2, columns, solution):
    assert encode([{"question": "2+2?", **columns}], gpt2)[0].columns["solution"] == solution


def test_edits_by_a_reward_reach_neither_the_user_s_rows_nor_the_next_epoch(inst):
    rows = [{"prompt": [{"role": "User", "content": "2+2?"}], "tests": [1]}]
    before, prompts = copy.deepcopy(rows), encode(rows, inst)
    row = prompts[0]
    row.prompt[0]["content"] = "changed"
    row.columns["tests"].append(2)
    assert rows == before
    assert (prompts[0].prompt, prompts[0].columns) == (ASK, {"tests": [1]})


def test_a_row_s_template_arguments_apply(templated):
    [row] = encode([{"prompt": ASK, "chat_template_kwargs": {"mood": "calm"}}], templated)
    assert templated.decode(row.tokens) == "calmuser\n2+2?\nassistant\n"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": ""}, "the prompt is empty"),
        ({"prompt": [{"role": "user", "content": ""}]}, "the prompt is empty"),
        ({"prompt": []}, "'prompt' must be a list of one or more messages"),
        ({"prompt": None}, "'prompt' is missing"),
        ({"prompt": "a", "image": "a.png"}, "it has images, which need a conversation"),
    ],
)
def test_a_bad_prompt_is_refused_by_row(inst, row, message):
    with pytest.raises(InputError, match=f"row 1: {message}"):
        encode([{"prompt": "a b"}, row], inst)


def test_unknown_columns_are_listed_with_the_schemas(gpt2):
    with pytest.raises(InputError, match=r"\[riddle\]\. The layouts known are: prompt; question"):
        encode([{"riddle": "a"}], gpt2)
