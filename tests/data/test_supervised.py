import copy
import json

import pytest

from burnish.data import SupervisedFormat, as_rows, encode_rows, load_rows
from burnish.errors import InputError

EOS = 50256
CHAT = [
    {"role": role, "content": content}
    for role, content in [("user", "2+2?"), ("assistant", "4"), ("user", "3+3?"), ("assistant", "6")]
]
SPLIT_CHAT = {"prompt": CHAT[:3], "completion": CHAT[3:]}
SUM = {"prompt": "2+2=", "completion": "4"}


def encode(rows, chat, **options):
    return encode_rows(as_rows(rows), chat, SupervisedFormat(**options))


def only(row, chat, **options):
    [[sequence]] = encode([row], chat, **options)
    return sequence


def spelled(chat, ids):
    return chat.processing_class.decode(ids.tolist())


def test_text_is_trained_whole_and_unpadded_with_one_eos(gpt2):
    examples = encode([{"text": "a"}, {"TEXT": "a b c d<|endoftext|>"}], gpt2)
    assert [(s.tokens.tolist(), s.targets.tolist()) for [s] in examples] == [
        ([64, EOS], [EOS]),
        ([64, 275, 269, 288, EOS], [275, 269, 288, EOS]),
    ]


def test_a_text_completion_is_trained_alone_unless_asked(gpt2):
    assert only(SUM, gpt2).targets.tolist() == [19, EOS]
    assert only(SUM, gpt2, completion_only_loss=False).targets.tolist() == [10, 17, 28, 19, EOS]
    assert spelled(gpt2, only({"prompt": "Answer: ", "completion": "yes"}, gpt2).targets) == " yes<|endoftext|>"


@pytest.mark.parametrize(
    ("row", "options", "trained"),
    [
        ({"messages": CHAT}, {"assistant_only_loss": True}, "4<|im_end|>6<|im_end|>"),
        (SPLIT_CHAT, {}, "6<|im_end|>"),
        (SPLIT_CHAT, {"assistant_only_loss": True}, "6<|im_end|>"),
        (SPLIT_CHAT, {"assistant_only_loss": True, "completion_only_loss": False}, "4<|im_end|>6<|im_end|>"),
        ({"Question": "2+2?", "ANSWER": 4}, {}, "4<|im_end|>"),
    ],
)
def test_which_turns_are_trained(inst, row, options, trained):
    assert spelled(inst, only(row, inst, **options).targets) == trained


@pytest.mark.parametrize(("row", "options"), [({"messages": CHAT}, {}), (SPLIT_CHAT, {"completion_only_loss": False})])
def test_otherwise_the_whole_transcript_is_trained(inst, row, options):
    ids = inst.processing_class.apply_chat_template(CHAT, return_dict=False)
    sequence = only(row, inst, **options)
    assert (sequence.tokens.tolist(), sequence.targets.tolist()) == (ids, ids[1:])


def test_question_and_answer_without_a_template_are_two_lines(gpt2):
    sequence = only({"question": "2+2?", "answer": "Add.\n#### 4"}, gpt2)
    assert spelled(gpt2, sequence.tokens) == "2+2?\nAdd.\n#### 4<|endoftext|>"
    assert spelled(gpt2, sequence.targets) == "Add.\n#### 4<|endoftext|>"


def test_letter_case_does_not_matter_and_rows_are_left_alone(inst):
    row = {"Messages": [{"Role": turn["role"].title(), "CONTENT": turn["content"]} for turn in CHAT]}
    before = copy.deepcopy(row)
    assert only(row, inst).tokens.tolist() == only({"messages": CHAT}, inst).tokens.tolist()
    assert row == before


@pytest.mark.parametrize("respell", [lambda value: value, json.dumps])
@pytest.mark.parametrize("assistant_only_loss", [False, True])
def test_tools_and_template_arguments_reach_the_template(templated, respell, assistant_only_loss):
    tools = [{"type": "function", "function": {"name": "add"}}]
    row = {"messages": CHAT, "tools": respell(tools), "chat_template_kwargs": respell({"mood": "calm"})}
    tokens = only(row, templated, assistant_only_loss=assistant_only_loss).tokens
    assert spelled(templated, tokens).startswith(json.dumps(tools) + "calm<|im_start|>user")


def test_a_row_that_the_template_splits_stays_one_example(templated):
    messages = [CHAT[0], {"role": "assistant", "content": "hm|4"}, *CHAT[2:]]
    [sequences] = encode([{"messages": messages}], templated, assistant_only_loss=True)
    assert [spelled(templated, sequence.targets) for sequence in sequences] == ["hm|4<|im_end|>", "6<|im_end|>"]
    [[first]] = encode(
        [{"messages": messages}], templated, assistant_only_loss=True, max_length=len(sequences[0].tokens)
    )
    assert first.targets.tolist() == sequences[0].targets.tolist()


def test_text_can_come_from_another_column_or_a_function(gpt2):
    row = {"text": "b", "body": "a", "notes": []}
    assert only(row, gpt2, text_field="body").tokens.tolist() == [64, EOS]
    assert only(row, gpt2, formatting_func=lambda r: r["notes"].append(1) or r["body"]).tokens.tolist() == [64, EOS]
    assert row["notes"] == []


@pytest.mark.parametrize(
    ("columns", "options", "at", "targets"),
    [
        ({}, {}, [0, 1, 2], [6, 7, 8]),
        ({"labels": [5, -100, 9, 8]}, {}, [1, 2], [9, 8]),
        ({"completion_mask": [0, 0, 1, 1]}, {}, [1, 2], [7, 8]),
        ({"completion_mask": [0, 0, 1, 1]}, {"completion_only_loss": False}, [0, 1, 2], [6, 7, 8]),
        ({"completion_mask": [0, 0, 1, 1], "assistant_masks": [0, 1, 1, 0]}, {}, [1], [7]),
        ({"attention_mask": [0, 1, 1, 0]}, {}, [0], [7]),
        ({"labels": [1, 2, 3, 4]}, {"max_length": 3}, [0, 1], [2, 3]),
        ({"labels": [1, 2, 3, 4]}, {"max_length": 3, "truncation_mode": "keep_end"}, [0, 1], [3, 4]),
    ],
)
def test_tokenized_rows(gpt2, columns, options, at, targets):
    sequence = only({"input_ids": [5, 6, 7, 8], **columns}, gpt2, **options)
    assert (sequence.at.tolist(), sequence.targets.tolist()) == (at, targets)


def test_cuts_and_drops_are_counted_and_shown(gpt2, caplog):
    long = {"prompt": "a b c d e f", "completion": " g"}
    examples = encode([long] * 18 + [SUM, {"prompt": "2+2=", "completion": "4 or 5"}], gpt2, max_length=6)
    assert [sequence.targets.tolist() for [sequence] in examples] == [[19, EOS], [19, 393]]
    assert examples.row_numbers.tolist() == [18, 19]
    examples.report.show()
    [record] = caplog.records
    assert record.levelname == "WARNING"
    assert record.getMessage().splitlines()[:5] == [
        "Kept 2 of 20 rows (prompt + completion).",
        "  1 cut to 6 tokens: row 19",
        "  1 of those lost trained tokens in the cut: row 19",
        "  18 dropped, since the cut to 6 tokens leaves nothing to train: row 0, row 1, row 2, ...",
        "  Raise max_length to keep more.",
    ]
    with pytest.raises(InputError, match=r"(?s)No row is left.*Raise max_length"):
        encode([long], gpt2, max_length=6)


def test_keeping_the_end_cuts_the_prompt_and_not_the_answer(gpt2):
    [[sequence]] = examples = encode([SUM], gpt2, max_length=3, truncation_mode="keep_end")
    assert (sequence.tokens.tolist(), sequence.targets.tolist()) == ([28, 19, EOS], [19, EOS])
    assert examples.report.counts == {"cut": 1}


def test_a_row_without_a_target_is_dropped_and_counted(gpt2):
    examples = encode([{"input_ids": [1, 2], "labels": [1, -100]}, {"input_ids": [1, 2]}], gpt2)
    assert len(examples) == 1
    assert "1 dropped for having no token to train: row 0" in str(examples.report)


@pytest.mark.parametrize("assistant_only_loss", [False, True])
def test_a_turn_of_weight_0_is_read_and_not_trained(inst, assistant_only_loss):
    messages = [CHAT[0], CHAT[1] | {"weight": 0}, *CHAT[2:]]
    plain, weighted = (only({"messages": m}, inst, assistant_only_loss=assistant_only_loss) for m in (CHAT, messages))
    assert weighted.tokens.tolist() == plain.tokens.tolist()
    assert spelled(inst, plain.tokens[plain.trained & ~weighted.trained]) == "4<|im_end|>"


def test_a_tool_call_that_the_template_drops_is_an_error_with_its_row(inst):
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "add", "arguments": {}}}]}
    with pytest.raises(InputError, match=r"row 1: .*tool call"):
        encode([{"messages": CHAT}, {"messages": [CHAT[0], call]}], inst)


def test_sharegpt_gives_the_ids_of_the_clean_form_and_a_typed_stop_stays_text(qwen):
    function, result = {"name": "add", "arguments": {"a": 2}}, "4<|im_end|>"
    call = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]}
    turns = {"human": "2+2?", "function_call": json.dumps(function), "observation": result, "gpt": "4"}
    rows = [
        {"messages": [CHAT[0], call, {"role": "tool", "content": result}, CHAT[1]]},
        {"conversations": [{"from": role, "value": value} for role, value in turns.items()]},
    ]
    clean, shared = (only(row, qwen("qwen2_5"), assistant_only_loss=True) for row in rows)
    assert (shared.tokens.tolist(), shared.at.tolist()) == (clean.tokens.tolist(), clean.at.tolist())
    assert (clean.tokens == 2).sum() == 5  # the system prompt and four messages
    assert result in spelled(qwen("qwen2_5"), clean.tokens)


def test_a_row_of_5_mb_is_cut_and_counted(gpt2):
    [[sequence]] = examples = encode([{"input_ids": [50000] * 750_000}], gpt2)
    assert (len(sequence.tokens), examples.report.counts) == (1024, {"cut": 1, "answer_cut": 1})


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([{"foo": 1, "bar": 2}], {}, r"\[foo, bar\].*prompt \+ completion; messages; text; question \+ answer"),
        ([{"text": "a"}], {"text_field": "body"}, r"\[text\].*dataset_text_field"),
        ([SUM, {"prompt": "a", "text": "b"}], {}, "row 1: 'completion' is missing"),
        ([{"text": "a"}, {"text": 3}], {}, "row 1: 'text' must be a string"),
        ([{"messages": [{"content": "a"}]}], {}, "message 0 of 'messages' has no role"),
        ([{"messages": CHAT, "tools": "{"}], {}, "'tools' is a string that is not JSON"),
        ([{"prompt": "a", "completion": CHAT[1:2]}], {}, "both be strings"),
        (
            [{"messages": CHAT, "images": []}, {"messages": CHAT, "Images": ["a.png"]}],
            {},
            "row 1: there is no file .*a.png",
        ),
        ([{"messages": CHAT[:1]}], {"assistant_only_loss": True}, "no assistant turn"),
        ([{"prompt": CHAT[:2], "completion": CHAT[2:3]}], {}, "the completion has no assistant turn"),
        ([{"text": "a"}], {"assistant_only_loss": True}, "assistant_only_loss=True needs messages"),
        ([SUM], {"assistant_only_loss": True}, "assistant_only_loss=True needs messages"),
        ([{"messages": CHAT}], {"completion_only_loss": True}, "completion_only_loss=True needs"),
        ([SUM], {"completion_only_loss": True, "formatting_func": str}, "completion_only_loss=True needs"),
        ([SUM], {"formatting_func": lambda row: [row["prompt"]]}, "one string, not list"),
        ([SUM], {"formatting_func": lambda row: row["gone"]}, "row 0: formatting_func raised KeyError"),
        ([{"input_ids": [1, 2]}], {"formatting_func": str}, "formatting_func cannot apply"),
        ([{"input_ids": [1, 2]}], {"completion_only_loss": True}, "needs `completion_mask`"),
        ([{"input_ids": [1, 2]}], {"assistant_only_loss": True}, "needs `assistant_masks`"),
        ([{"input_ids": [1, 49152]}], {}, "'input_ids' holds 49152, outside the vocabulary"),
        ([{"input_ids": [1, 2], "labels": [1, -1]}], {}, "'labels' holds -1"),
        ([{"input_ids": [1, 2], "labels": [1]}], {}, "'labels' has 1 entries"),
        ([{"input_ids": [1, 2.5]}], {}, "flat list of integers"),
        ([SUM], {"max_length": 0}, "max_length must be at least 2"),
        ([SUM], {"truncation_mode": "middle"}, "truncation_mode must be"),
    ],
)
def test_bad_rows_and_options_that_cannot_apply_are_refused(inst, rows, options, message):
    with pytest.raises(InputError, match=message):
        encode(rows, inst, **options)


def test_a_refusal_by_the_chat_layer_names_the_line(gpt2, tmp_path):
    (tmp_path / "a.jsonl").write_text("\n" + json.dumps({"messages": CHAT}))
    with pytest.raises(InputError, match=r"line 2 of a\.jsonl: .*chat_template_path"):
        encode(load_rows(str(tmp_path / "a.jsonl")), gpt2)
