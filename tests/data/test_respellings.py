"""One conversation, in each schema and kind of file, gives the same tokens under a real template."""

import json
from importlib.util import find_spec
from pathlib import Path

import datasets
import pytest
import transformers
from tiny import INST

from burnish.chat import Chat
from burnish.data import SupervisedFormat, as_rows, encode_rows
from burnish.data.formats.preferences import PreferenceFormat

FUNCTION = {"name": "add", "description": "Adds.", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"name": "add", "arguments": {"a": 2, "b": [2.5, None]}}
ASK, RESULT, FOUR = (
    {"role": role, "content": text} for role, text in [("user", "2+2?"), ("tool", "4"), ("assistant", "Four.")]
)
CALLING = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": CALL}]}
WIRE_CALL = CALL | {"arguments": json.dumps(CALL["arguments"])}
WIRE_CALLING = {"role": "assistant", "content": None, "tool_calls": [{"type": "function", "function": WIRE_CALL}]}
SPEAKERS = [("Human", "2+2?"), ("function_call", json.dumps(CALL)), ("observation", "4"), ("gpt", "Four.")]
ANSWERS = SupervisedFormat(assistant_only_loss=True)


@pytest.fixture(scope="module")
def qwen():
    template = (Path(find_spec("trl").origin).parent / "chat_templates" / "qwen2_5.jinja").read_text(encoding="utf-8")
    return Chat(transformers.AutoTokenizer.from_pretrained(INST), chat_template=template)


def encode(source, chat, format):
    [sequences] = encode_rows(as_rows(source), chat, format)
    return [(sequence.tokens.tolist(), chat.processing_class.decode(sequence.targets)) for sequence in sequences]


def save(row, path):
    if path.suffix == ".json":
        path.write_text(json.dumps([row], indent=2))
    elif path.suffix == ".tsv":
        path.write_text(
            "\ufeffChats\r\n\r\n" + "\t".join(row) + "\r\n" + "\t".join(map(json.dumps, row.values())), "utf-8"
        )
    else:
        datasets.Dataset.from_list([{name: json.dumps(value) for name, value in row.items()}]).to_parquet(path)
    return path


@pytest.mark.parametrize("name", ["a.json", "a.tsv", "a.parquet"])
@pytest.mark.parametrize(
    "row",
    [
        {"Messages": [{"Role": "User", "Content": [{"Type": "text", "Text": "2+2?"}]}, WIRE_CALLING, RESULT, FOUR]}
        | {"Tools": TOOLS},
        {"conversations": [{"from": speaker, "value": value} for speaker, value in SPEAKERS], "tools": [FUNCTION]},
        {"messages": [ASK, {"role": "assistant", "function_call": WIRE_CALL}, RESULT | {"role": "function"}, FOUR]}
        | {"functions": [FUNCTION]},
    ],
    ids=["OpenAI", "ShareGPT", "OpenAI's functions"],
)
def test_a_conversation_with_tools(qwen, tmp_path, row, name):
    [(tokens, trained)] = encode(save(row, tmp_path / name), qwen, ANSWERS)
    assert [(tokens, trained)] == encode([{"messages": [ASK, CALLING, RESULT, FOUR], "tools": TOOLS}], qwen, ANSWERS)
    assert trained == f"<tool_call>\n{json.dumps(CALL)}\n</tool_call><|im_end|>Four.<|im_end|>"
    assert json.dumps(TOOLS[0]) in qwen.processing_class.decode(tokens)


def test_a_pair_whose_arguments_are_a_json_string(qwen):
    wire = {"input": {"messages": [ASK], "tools": TOOLS}, "preferred_output": [WIRE_CALLING]}
    clean = {"prompt": [ASK], "chosen": [CALLING], "rejected": [FOUR], "tools": TOOLS}
    pair = encode([wire | {"non_preferred_output": [FOUR]}], qwen, PreferenceFormat())
    assert pair == encode([clean], qwen, PreferenceFormat())
    assert json.dumps(CALL) in pair[0][1]


def test_an_alpaca_row_is_two_turns_with_no_preamble(inst):
    [(tokens, trained)] = encode(
        [{"instruction": "Add.", "input": "2+2?", "output": "Four."}], inst, SupervisedFormat()
    )
    text = inst.processing_class.apply_chat_template([ASK | {"content": "Add.\n\n2+2?"}, FOUR], tokenize=False)
    assert (inst.processing_class.decode(tokens), trained) == (text.removesuffix("\n"), "Four.<|im_end|>")


@pytest.mark.parametrize("format", [SupervisedFormat(), ANSWERS])
def test_a_turn_of_weight_zero_is_not_trained(inst, format):
    [(_, trained)] = encode([{"messages": [ASK, FOUR | {"content": "Five.", "Weight": 0}, ASK, FOUR]}], inst, format)
    assert "Four.<|im_end|>" in trained
    assert "Five" not in trained
