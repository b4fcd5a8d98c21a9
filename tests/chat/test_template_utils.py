"""The helpers that keep TRL's names, against TRL itself where it has an answer."""

import copy
import pickle

import pytest
import trl
import trl.chat_template_utils
from chat.corpus import byte_tokenizer, source, tokenizer_for
from transformers import AutoProcessor, AutoTokenizer

import burnish
from burnish import InputError
from burnish.chat_template_utils import (
    add_response_schema,
    get_training_chat_template,
    is_chat_template_prefix_preserving,
    parse_response,
)

ASKED = [{"role": "user", "content": "2+2?"}]
FOUR, FIVE = ([{"role": "assistant", "content": text}] for text in ("<think>Hmm.</think>4", "5"))
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 2}}}
CALLED = [*ASKED, {"role": "assistant", "content": "", "tool_calls": [CALL]}, {"role": "tool", "content": "4"}]
ROWS = [
    {"messages": ASKED + FOUR},
    {"prompt": ASKED},
    {"prompt": ASKED + FIVE},
    {"prompt": ASKED, "chat_template_kwargs": {"enable_thinking": False}},
    {"prompt": ASKED, "completion": FOUR, "source": "left out"},
    {"prompt": ASKED, "completion": FIVE, "label": False},
    {"prompt": ASKED, "chosen": FOUR, "rejected": FIVE},
    {"prompt": ASKED, "chosen": FIVE, "rejected": FOUR},
    {"chosen": ASKED + FOUR, "rejected": ASKED + FIVE},
]
REASONED = {"role": "assistant", "content": "4", "reasoning_content": "r"}


def add(a: int) -> int:
    """Doubles.

    Args:
        a: A number.
    """
    return 2 * a


@pytest.fixture
def processor():
    return AutoProcessor.from_pretrained("HuggingFaceTB/SmolVLM-256M-Instruct")


@pytest.mark.parametrize("function", ["apply_chat_template", "maybe_apply_chat_template"])
@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_5_think", "olmo3_think", "gptoss", "llama3_1"])
def test_rows_render_as_under_trl(name, function):
    tokenizer = tokenizer_for(name)
    ours, theirs = getattr(burnish, function), getattr(trl, function)
    for row in ROWS:
        assert ours(row, tokenizer) == theirs(copy.deepcopy(row), tokenizer)
    row, options = {"prompt": CALLED, "completion": FIVE}, {"tools": [add], "enable_thinking": False}
    assert ours(row, tokenizer, **options) == theirs(row, tokenizer, **options)


def test_a_processor_renders_with_its_own_template(processor):
    processor.tokenizer.chat_template = "another"
    for row in ROWS:
        parts = {
            key: [m | {"content": [{"type": "text", "text": m["content"]}]} for m in value]
            for key, value in row.items()
            if isinstance(value, list)
        }
        rendered = burnish.apply_chat_template(parts, processor)
        assert rendered == trl.apply_chat_template(parts, processor)
        assert "User: 2+2?" in "".join(rendered.values())


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "4"}, "columns"),
        ({"messages": ASKED, "prompt": ASKED}, "columns"),
        ({"prompt": "2+2?", "completion": FOUR}, "`prompt` must be a list"),
        ({"prompt": [{"role": "system", "content": "Add."}]}, "'system'"),
    ],
)
def test_a_row_of_no_schema_is_refused(row, message):
    with pytest.raises(InputError, match=message):
        burnish.apply_chat_template(row, tokenizer_for("qwen3"))


def test_plain_rows_are_left_alone():
    for row in ({"text": "4"}, {"prompt": "2+2=", "completion": "4", "label": True}):
        assert burnish.maybe_apply_chat_template(row, None) is row


def test_parse_response_agrees_with_trl():
    ours, theirs = (tokenizer_for("qwen3") for _ in range(2))
    assert add_response_schema(ours) is ours
    trl.chat_template_utils.add_response_schema(theirs)
    prefix = burnish.Chat(ours).prompt(ASKED).tokens.tolist()
    for text in ("4", "<think>\nr\n</think>\n\n4", '<tool_call>\n{"name": "add", "arguments": {"a": 2}}\n</tool_call>'):
        ids = ours.encode(text + "<|im_end|>")
        expected = trl.chat_template_utils.parse_response(theirs, ids, prefix, [add])
        assert parse_response(ours, ids, prefix, [add]) == expected


def test_parse_response_follows_a_template_that_changes():
    tokenizer = tokenizer_for("qwen3")
    ids = tokenizer.encode("<think>r</think>4")
    assert parse_response(tokenizer, ids, []) == REASONED
    tokenizer.chat_template = source("smollm2")
    assert parse_response(tokenizer, ids, []) == {"role": "assistant", "content": "<think>r</think>4"}


def test_the_schema_of_a_processor_goes_with_its_tokenizer(processor, tmp_path):
    own = processor.tokenizer.chat_template
    processor.chat_template = source("qwen3")
    assert add_response_schema(processor) is processor
    tokenizer = processor.tokenizer
    ids = tokenizer.encode("<think>r</think>4<|im_end|>")
    assert parse_response(tokenizer, ids, []) == REASONED
    assert tokenizer.chat_template == own
    tokenizer.save_pretrained(tmp_path)
    for twin in (
        AutoTokenizer.from_pretrained(tmp_path),
        copy.deepcopy(tokenizer),
        pickle.loads(pickle.dumps(tokenizer)),
    ):
        assert parse_response(twin, ids, []) == REASONED


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_6", "gptoss", "gemma4", "olmo3_instruct", "smollm2"])
def test_prefix_preservation_is_judged_as_by_trl(name):
    tokenizer = tokenizer_for(name)
    expected = trl.chat_template_utils.is_chat_template_prefix_preserving(tokenizer)
    assert is_chat_template_prefix_preserving(tokenizer) is expected


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "gptoss", "gemma", "gemma4", "llama3", "phi3", "smollm2"])
def test_tool_calling_is_judged_as_by_trl(name):
    tokenizer = tokenizer_for(name)
    assert burnish.supports_tool_calling(tokenizer) is trl.supports_tool_calling(tokenizer)


def test_a_served_template_needs_no_training_twin(processor):
    assert get_training_chat_template(tokenizer_for("qwen3")) is None
    assert get_training_chat_template(tokenizer=tokenizer_for("gemma")) is None
    processor.tokenizer.chat_template = "another"
    assert get_training_chat_template(processor) is None
    assert is_chat_template_prefix_preserving(processor)


@pytest.mark.parametrize(
    "helper", [get_training_chat_template, add_response_schema, is_chat_template_prefix_preserving]
)
def test_the_refusal_is_raised(helper):
    with pytest.raises(InputError, match="chat_template_path"):
        helper(byte_tokenizer())
    with pytest.raises(InputError, match="could not learn to stop"):
        helper(byte_tokenizer("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"))
