import copy
import json

import pytest

from burnish.chat import Chat
from burnish.data import as_rows, encode_rows
from burnish.data.formats.preferences import PreferenceFormat, UnpairedFormat
from burnish.errors import InputError

ASK = [{"role": "user", "content": "2+2?"}]


def say(content):
    return [{"role": "assistant", "content": content}]


def encode(rows, chat, **options):
    return encode_rows(as_rows(rows), chat, PreferenceFormat(**options))


def scored(chat, pair):
    return [chat.processing_class.decode(side.targets.tolist()) for side in pair]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "2+2=", "chosen": "4", "rejected": "5"}, ["4", "5"]),
        ({"Chosen": "The sky is blue", "Rejected": "The sky is green"}, [" blue", " green"]),
        ({"chosen": "2+2=4", "rejected": "2+2=4 or 5"}, ["4", "4 or 5"]),
        ({"prompt": "It is a cat", "chosen": "s", "rejected": "!"}, [" cats", " cat!"]),
        ({"prompt": "It is a cat", "chosen": "!", "rejected": "s"}, [" cat!", " cats"]),
    ],
)
def test_text_sides_are_scored_from_the_earlier_boundary(gpt2, row, expected):
    [pair] = encode([row], gpt2)
    assert scored(gpt2, pair) == [side + "<|endoftext|>" for side in expected]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": ASK, "chosen": say("4"), "rejected": say("5")},
        {"chosen": ASK + say("4"), "rejected": ASK + say("5")},
        {"prompt": "2+2?", "chosen": ASK + say("4"), "rejected": ASK + say("5")},
        {"prompt": "2+2?", "chosen": say("4"), "rejected": say("5")},
    ],
)
def test_every_spelling_of_a_conversational_pair_gives_the_same_tokens(inst, row):
    [pair] = encode([row], inst)
    prompt = inst.processing_class.apply_chat_template(ASK, add_generation_prompt=True, return_dict=False)
    assert scored(inst, pair) == ["4<|im_end|>", "5<|im_end|>"]
    assert [side.tokens.tolist() for side in pair] == [prompt + side.targets.tolist() for side in pair]


def test_shared_assistant_turns_belong_to_the_implicit_prompt(inst):
    history = ASK + say("Hm.") + ASK
    [pair] = encode([{"chosen": history + say("4"), "rejected": history + say("5")}], inst)
    assert scored(inst, pair) == ["4<|im_end|>", "5<|im_end|>"]


@pytest.fixture
def qwen3(qwen):
    return qwen("qwen3")


def test_both_sides_are_whole_when_only_one_starts_with_what_the_prompt_opens(qwen3):
    template = qwen3.processing_class.chat_template + "{% if add_generation_prompt %}{{ '<think>\\n' }}{% endif %}"
    chat = Chat(copy.deepcopy(qwen3.processing_class), chat_template=template)
    thought, blunt = say("<think>\nAdd.\n</think>\n\n4"), say("5")
    pair, swapped = encode(
        [{"prompt": ASK, "chosen": a, "rejected": b} for a, b in [(thought, blunt), (blunt, thought)]], chat
    )
    assert scored(chat, pair) == ["Add.\n</think>\n\n4<|im_end|>", "\n</think>\n\n5<|im_end|>"]
    assert [(s.tokens.tolist(), s.at.tolist()) for s in pair] == [(s.tokens.tolist(), s.at.tolist()) for s in swapped][
        ::-1
    ]


def test_arguments_as_json_and_a_null_content_give_the_same_pair(qwen3):
    def row(content, respell):
        call = {"type": "function", "function": {"name": "add", "arguments": respell({"a": 2})}}
        return {"prompt": ASK, "chosen": [say(content)[0] | {"tool_calls": [call]}], "rejected": say("5")}

    clean, other = encode([row("", dict), row(None, json.dumps)], qwen3)
    assert clean[0].tokens.tolist() == other[0].tokens.tolist()
    assert '{"name": "add", "arguments": {"a": 2}}' in scored(qwen3, clean)[0]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([{"prompt": "2+2=", "completion": c, "label": c == "4"} for c in "54"], [[("5", 0)], [("4", 1)]]),
        ([{"messages": ASK + say("Hm.") + ASK + say("5"), "label": False}], [[("5", 0)]]),
        ([{"prompt": ASK, "chosen": say("4"), "rejected": say("5")}], [[("4", 1), ("5", 0)]]),
    ],
)
def test_unpaired_completions_keep_their_labels_through_the_cut_and_the_cache(inst, rows, expected):
    for _ in range(2):
        examples = encode_rows(as_rows(rows), inst, UnpairedFormat(4, "keep_end"))
        assert [[(inst.decode(s.targets), s.columns["label"]) for s in unit] for unit in examples] == expected


def test_dropped_and_identical_pairs_are_counted(gpt2):
    rows = [
        {"prompt": "a b c d", "chosen": " e", "rejected": " f"},
        {"prompt": "a", "chosen": " b", "rejected": " b"},
        {"prompt": "a b", "chosen": " c d e", "rejected": " c d f"},
        {"prompt": "a", "chosen": " b", "rejected": " c"},
    ]
    pairs = encode(rows, gpt2, max_length=4)
    assert len(pairs) == 3
    assert scored(gpt2, pairs[1]) == [" c d", " c d"]
    assert str(pairs.report).splitlines()[:7] == [
        "Kept 3 of 4 rows (prompt + chosen + rejected).",
        "  1 cut to 4 tokens: row 2",
        "  1 of those lost trained tokens in the cut: row 2",
        "  1 dropped, since the cut to 4 tokens leaves nothing to train: row 0",
        "  1 with identical sides, which show no preference: row 1",
        "  1 with sides that are identical after the cut: row 2",
        "  Raise max_length to keep more.",
    ]


def test_keeping_the_end_keeps_a_pair_with_a_long_prompt(gpt2):
    rows = [{"prompt": "a b c d", "chosen": " e", "rejected": " f"}]
    [pair] = encode(rows, gpt2, max_length=3, truncation_mode="keep_end")
    assert [side.tokens.tolist() for side in pair] == [[288, 304, 50256], [288, 277, 50256]]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": ASK, "chosen": say("4"), "rejected": say("hm|5") + ASK + say("5")}, "'rejected' makes 2 sequences"),
        ({"prompt": ASK, "chosen": ASK, "rejected": say("5")}, "'chosen' has no assistant turn"),
        ({"prompt": ASK, "chosen": "4", "rejected": "5"}, "must all be strings"),
        ({"chosen": say("4"), "rejected": say("5")}, "the prompt is empty"),
        ({"chosen": "4", "rejected": "5"}, "the prompt is empty"),
        ({"prompt": "a", "chosen": "4"}, r"known are: prompt \+ chosen \+ rejected; chosen \+ rejected"),
    ],
)
def test_a_bad_pair_is_refused_by_row(templated, row, message):
    with pytest.raises(InputError, match=f"row 0: .*{message}"):
        encode([row], templated)
