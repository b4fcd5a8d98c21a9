import csv
import json
import pickle

import datasets
import pytest

from burnish.data import as_rows
from burnish.data.schema.recognition import natural_use, recognise
from burnish.data.schema.row_schemas import Use
from burnish.errors import InputError

SUPERVISED, PREFERENCE, UNPAIRED, PROMPTS = Use.SUPERVISED, Use.PREFERENCE, Use.UNPAIRED, Use.PROMPTS


def say(role, content):
    return [{"role": role, "content": content}]


def share(speaker, value):
    return [{"from": speaker, "value": value}]


SYSTEM, ASK, FOUR, FIVE = say("system", "Add."), say("user", "2+2?"), say("assistant", "4"), say("assistant", "5")
HUMAN = share("human", "2+2?")
FUNCTION = {"name": "add", "parameters": {"type": "object", "properties": {"Name": {"type": "integer"}}}}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"name": "add", "arguments": {"Name": 2, "b": None}}
CALLING = [{"role": "assistant", "tool_calls": [{"type": "function", "function": CALL}]}]
PAIR = {"prompt": ASK, "chosen": FOUR, "rejected": FIVE}
TEXT_PAIR = {"prompt": "2+2 is", "chosen": " 4", "rejected": " 5"}

# What a dataset was made for, a row, and its canonical form.
CASES = {
    "text": (SUPERVISED, {"text": json.dumps(ASK)}, {"text": json.dumps(ASK)}),
    "messages": (SUPERVISED, {"messages": ASK + FOUR}, {"messages": ASK + FOUR}),
    "completion": (SUPERVISED, {"prompt": ASK, "completion": FOUR}, {"prompt": ASK, "completion": FOUR}),
    "question": (SUPERVISED, {"question": "2+2?", "answer": 4}, {"prompt": ASK, "completion": FOUR}),
    "template arguments": (
        SUPERVISED,
        {"messages": ASK + CALLING, "tools": TOOLS, "chat_template_kwargs": {"Mood": "calm"}},
        {"messages": ASK + CALLING, "tools": TOOLS, "template_kwargs": {"Mood": "calm"}},
    ),
    "Alpaca": (SUPERVISED, {"instruction": "2+2?", "input": "", "output": "4"}, {"prompt": ASK, "completion": FOUR}),
    "Alpaca in full": (
        SUPERVISED,
        {"instruction": "Sum.", "input": "2, 3", "output": "5", "system": "Add.", "history": [["2+2?", "4"]]},
        {"prompt": SYSTEM + ASK + FOUR + say("user", "Sum.\n\n2, 3"), "completion": FIVE},
    ),
    "ShareGPT": (
        SUPERVISED,
        {
            "conversations": HUMAN + share("function_call", json.dumps(CALL)) + share("observation", "4"),
            "system": "Add.",
            "tools": json.dumps([FUNCTION]),
        },
        {"messages": SYSTEM + ASK + CALLING + say("tool", "4"), "tools": TOOLS},
    ),
    "OpenAI's functions": (
        SUPERVISED,
        {
            "messages": [*ASK, {"role": "assistant", "function_call": CALL, "weight": 0}, *say("function", "4")],
            "functions": [FUNCTION],
        },
        {"messages": [*ASK, CALLING[0] | {"weight": 0}, *say("tool", "4")], "tools": TOOLS},
    ),
    "pair": (PREFERENCE, PAIR | {"margin": 0.5}, PAIR | {"margin": 0.5}),
    "pair of texts": (PREFERENCE, TEXT_PAIR, TEXT_PAIR),
    "implicit pair": (PREFERENCE, {"chosen": ASK + FOUR, "rejected": ASK + FIVE}, PAIR),
    "implicit pair of texts": (PREFERENCE, {"chosen": "2+2 is 4", "rejected": "2+2 is 5"}, TEXT_PAIR),
    "implicit pair with copies": (
        PREFERENCE,
        {"prompt": "2+2?", "chosen": ASK + FOUR, "rejected": ASK + FIVE, "messages": ASK + FOUR},
        PAIR,
    ),
    "implicit pair with its question": (
        PREFERENCE,
        {"question": "2+2", "chosen": "2+2 is 4", "rejected": "2+2 is 5"},
        TEXT_PAIR,
    ),
    "question pair": (PREFERENCE, {"question": "2+2?", "chosen": "4", "rejected": "5"}, PAIR),
    "Alpaca pair": (PREFERENCE, {"instruction": "2+2?", "chosen": "4", "rejected": "5"}, PAIR),
    "ShareGPT pair": (
        PREFERENCE,
        {"conversations": HUMAN, "chosen": share("gpt", "4")[0], "rejected": share("gpt", "5")[0]},
        PAIR,
    ),
    "OpenAI pair": (
        PREFERENCE,
        {"input": {"messages": ASK, "tools": TOOLS}, "preferred_output": FOUR, "non_preferred_output": FIVE},
        PAIR | {"tools": TOOLS},
    ),
    "label": (
        UNPAIRED,
        {"prompt": "a", "completion": "b", "label": False},
        {"prompt": "a", "completions": [("b", False)]},
    ),
    "labelled conversation": (
        UNPAIRED,
        {"messages": ASK + FOUR + ASK + FIVE, "label": 1},
        {"prompt": ASK + FOUR + ASK, "completions": [(FIVE, True)]},
    ),
    "labelled ShareGPT": (
        UNPAIRED,
        {"conversations": HUMAN + share("gpt", "5"), "label": 0},
        {"prompt": ASK, "completions": [(FIVE, False)]},
    ),
}


def read(source, use, **options):
    rows = as_rows(source)
    values = pickle.loads(pickle.dumps(recognise(rows, use, **options))).read(rows.first())
    options = values.pop("options")
    return values | {name: value for name, value in options.items() if value is not None}


def shouted(value, name=""):
    """Names, keys and roles in capitals, apart from what is the user's own data."""
    if isinstance(value, list):
        return [shouted(item) for item in value]
    if isinstance(value, dict) and name not in ("arguments", "chat_template_kwargs", "function_call"):
        return {k.upper(): v if k in ("tools", "functions") else shouted(v, k) for k, v in value.items()}
    return value.upper() if name in ("role", "from") else value


def as_csv(row, folder):
    with (folder / "a.csv").open("w", newline="") as file:
        cells = [json.dumps(value) if isinstance(value, list | dict) else value for value in row.values()]
        csv.writer(file).writerows([row, cells])
    return folder / "a.csv"


@pytest.mark.parametrize("respell", [lambda row, _: [row], lambda row, _: [shouted(row)], as_csv], ids=range(3))
@pytest.mark.parametrize("case", CASES)
def test_every_schema_has_one_canonical_form(tmp_path, case, respell):
    use, row, expected = CASES[case]
    source = respell(row, tmp_path)
    assert natural_use(as_rows(source)) is use
    assert read(source, use) == expected


def test_a_pair_is_two_unpaired_completions():
    assert read([PAIR], UNPAIRED) == {"prompt": ASK, "completions": [(FOUR, True), (FIVE, False)]}


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"Prompt": json.dumps(ASK)}, ASK),
        ({"prompt": "a", "question": "b", "messages": 3}, "a"),
        ({"instruction": "2+2?", "system": "Add."}, SYSTEM + ASK),
        ({"conversations": HUMAN}, ASK),
    ],
)
def test_prompts_keep_the_spelling_of_columns_for_rewards(row, prompt):
    values = read([row | {"Test Cases": "[1]"}], PROMPTS)
    assert (values["prompt"], values["columns"]["Test Cases"]) == (prompt, "[1]")


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Write a chat.", "completion": json.dumps(ASK + FOUR)},
        {"prompt": json.dumps(ASK), "completion": "That is a chat."},
        {"prompt": '[{"role": "user", "name": "Ada"}]', "completion": '[{"role": "system", "name": "Bo"}]'},
        {"prompt": "[1, 2]", "completion": "{broken"},
    ],
)
def test_text_that_looks_like_json_stays_text(row):
    assert read([row], SUPERVISED) == row


def test_the_first_row_decides_whether_strings_are_messages():
    rows = as_rows([TEXT_PAIR, {name: json.dumps(value) for name, value in PAIR.items()}])
    assert recognise(rows, PREFERENCE).read(rows[1]) == rows[1] | {"options": {}}


def test_arrow_s_nulls_do_not_change_a_conversation():
    rows = [{"conversations": [*HUMAN, share("gpt", "4")[0] | {"weight": 0}], "system": None}]
    assert read(datasets.Dataset.from_list(rows), SUPERVISED) == {"messages": [*ASK, FOUR[0] | {"weight": 0}]}


@pytest.mark.parametrize(
    ("row", "use", "message"),
    [
        ({"foo": 1, "text": None}, SUPERVISED, r"\[foo, text \(null\)\]\. The layouts known are: .*ShareGPT.*Alpaca"),
        ({"TEXT": "a", "Text": "b"}, SUPERVISED, r"\[TEXT, Text\]\. The layouts known are: .*Two columns spell 'text'"),
        (
            {"conversations": HUMAN + share("gpt", "4"), "instruction": "a", "output": "b"},
            SUPERVISED,
            r"\[conversations, instruction, output\]\. The layouts known are: .*More than one fits",
        ),
        (PAIR, SUPERVISED, "is for `burnish dpo`"),
        (
            CASES["ShareGPT pair"][1],
            SUPERVISED,
            r"\(ShareGPT: conversations \+ chosen \+ rejected\) is for `burnish dpo`",
        ),
        ({"prompt": "a"}, SUPERVISED, "is for `burnish grpo`"),
        ({"messages": ASK + FOUR}, PROMPTS, "is for `burnish sft`"),
        ({"text": "a"}, UNPAIRED, "is for `burnish sft`"),
        ({"messages": ASK + FOUR, "label": True}, PREFERENCE, "is for `burnish kto`"),
        ({"messages": ASK + FOUR, "label": "good"}, UNPAIRED, "'label' must be true, false, 1 or 0, not 'good'"),
        ({"messages": ASK, "label": True}, UNPAIRED, "end with the assistant turn"),
        (PAIR | {"margin": "0,5"}, PREFERENCE, "'margin' must be a number such as 0.5, not '0,5'"),
        ({"messages": str(ASK)}, SUPERVISED, "'messages' is a string that is not JSON.*json.dumps"),
        ({"prompt": str(ASK), "completion": str(FOUR)}, SUPERVISED, "'prompt' is a string that is not JSON"),
        ({"messages": [ASK[0] | {"Content": "b"}]}, SUPERVISED, "has the key 'content' in two spellings"),
        ({"messages": ASK + FOUR, "TOOLS": TOOLS, "Tools": []}, SUPERVISED, "'TOOLS' and 'Tools' differ only in case"),
        ({"conversations": share("Ada", "a")}, SUPERVISED, "message 0 of 'conversations' is from 'ada'"),
        ({"conversations": share("function_call", "add(2)")}, SUPERVISED, "message 0 .*not JSON"),
        (
            {"conversations": share("system", "a") + share("gpt", "4"), "system": "b"},
            SUPERVISED,
            "different system prompts",
        ),
        ({"instruction": " ", "output": "a"}, SUPERVISED, "the instruction is empty"),
        ({"instruction": "a", "output": "a", "history": ["ab"]}, SUPERVISED, "'history' must be a list of"),
    ],
)
def test_what_is_ambiguous_or_of_another_shape_is_refused(row, use, message):
    with pytest.raises(InputError, match=message):
        read([row], use)


@pytest.mark.parametrize(
    ("row", "warning"),
    [
        ({"question": "a", "answer": "b", "text": "a b"}, "More than one fits (messages; text; question + answer)"),
        ({"Messages": ASK}, "Two columns spell 'messages', and the one in lower case is used"),
        ({"rationale": "Add."}, "'rationale' is read by neither"),
    ],
)
def test_what_trl_s_schemas_leave_out_is_reported(caplog, row, warning):
    assert read([{"messages": ASK + FOUR, **row}], SUPERVISED) == {"messages": ASK + FOUR}
    assert warning in caplog.text
