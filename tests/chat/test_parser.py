"""Parsing gives back the turn that was rendered, under every template and in both vocabularies."""

import copy
import json
import logging
import pickle
import random
import time
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from itertools import product

import pytest
from chat.corpus import NAMES, VOCABULARIES, byte_tokenizer, family, source, tokenizer_for
from chat.oracle import chat_for

from burnish import Chat, InputError
from burnish.chat import probes
from burnish.chat.parsing import turn_graph

QUESTION = {"role": "user", "content": "Well?"}
VALUES = {
    "postcode": ("string", ["02139", "10115", "true", "null", "[1]", "1e5"]),
    "city": ("string", ["São Paulo", "東京 🗼", "a b", "", "x=1, y", "{a: b}", "a < b & c"]),
    "code": ("string", ['print("a\\n")\nx = 1', "if x:\n\treturn 'C:\\\\new\\\\'", "  y = [1]\n\nz", "\\d+\\"]),
    "count": ("integer", [0, -7, 12345678901234567890]),
    "ratio": ("number", [0.5, -2.0, 1e-07, 3]),
    "exact": ("boolean", [True, False]),
    "items": ("array", [[], [1, "2", [3.5, True]], ["it's", 'a "b"', "é\n"], [{"k": "v, w"}]]),
    "options": ("object", [{}, {"a": {"b": [1, None]}, "c": "}"}, {"two words": False}]),
}
PROPERTIES = {key: {"type": kind, "description": "It."} for key, (kind, _) in VALUES.items()}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Does.", "parameters": parameters}}
    for name in ("look_up", "files.read-2")
    for parameters in [{"type": "object", "properties": PROPERTIES, "required": []}]
]
TEXTS = ["4", "Two\n\nlines, é 🙂", 'A "quote" and a \\', '{"name": "Bob", "age": 3}', "f(x=1) < [2]"]
THOUGHTS = ["Hmm.", "First this,\n\nthen {that}: 2 > 1 ✓"]


def call(name="look_up", **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def answer(content="", reasoning="", calls=()):
    optional = {"reasoning_content": reasoning, "tool_calls": list(calls)}
    return {"role": "assistant", "content": content} | {key: value for key, value in optional.items() if value}


def answers(seed):
    """Every combination of reasoning, text and calls, with each value of `VALUES` somewhere among them."""
    rng = random.Random(seed)

    def some_call():
        keys = rng.sample(sorted(VALUES), rng.choice([0, 1, 2, 4]))
        return call(rng.choice(TOOLS)["function"]["name"], **{key: rng.choice(VALUES[key][1]) for key in keys})

    yield from (answer(text) for text in TEXTS)
    yield from (answer(rng.choice(TEXTS), thought) for thought in THOUGHTS)
    yield answer(calls=[call()])
    for n in range(7):
        yield answer(calls=[call(**{key: values[n % len(values)] for key, (_, values) in VALUES.items()})])
    for text in ("", rng.choice(TEXTS)):
        for thought in ("", rng.choice(THOUGHTS)):
            yield from (answer(text, thought, [some_call() for _ in range(count)]) for count in (1, 3))


def sampled(chat, message):
    """The prompt and the completion on which `message` would be trained."""
    (sequence,) = chat.sequences([QUESTION, message], tools=TOOLS if "tool_calls" in message else None)
    return sequence.tokens[: -len(sequence.at)].tolist(), sequence.targets.tolist()


def turns(chat, seed):
    for message in answers(seed):
        try:
            yield message, *sampled(chat, message)
        except InputError:
            continue  # The template cannot write this message.


def parse(chat, message, prompt, completion):
    parsed = chat.parse(completion, tools=TOOLS if "tool_calls" in message else None, prompt=prompt)
    for made in parsed.get("tool_calls", ()):
        made.pop("id", None)
    return parsed


def same(first, second):
    """Equal with types intact: as JSON, 1 differs from 1.0 and from true."""
    return json.dumps(first, sort_keys=True) == json.dumps(second, sort_keys=True)


def as_written(chat, message, completion):
    """Some templates drop the text beside a call, and some write it just as they write reasoning."""
    if message["content"] and "tool_calls" in message:
        for reasoning in (message.get("reasoning_content", ""), message["content"]):
            twin = answer("", reasoning, message["tool_calls"])
            with suppress(InputError):
                if sampled(chat, twin)[1] == completion:
                    return twin
    return message


def misread(chat, seed=0):
    """The first turn that does not come back, unless its capability is refused."""
    for message, prompt, completion in turns(chat, seed):
        if ("tool parsing" if "tool_calls" in message else "parsing") in chat.refusals:
            continue
        parsed = parse(chat, message, prompt, completion)
        if not same(parsed, as_written(chat, message, completion)):
            return f"{chat.decode(completion, verbatim=True)!r} is read as {parsed}, not {message}"
    return None


def writes_calls(chat):
    return any("tool_calls" in message for message, _, _ in turns(chat, 0))


def distinct_turn_graphs(names, vocabulary):
    """One chat for each turn graph, since revisions of a template often write turns alike."""
    return {chat._parser._reader._graph.edges: chat for chat in (chat_for(n, vocabulary) for n in names)}.values()


def read(chat, text, **options):
    return chat.parse(chat.processing_class.encode(text), **options)


@pytest.fixture(params=[(f, v) for f in sorted(set(map(family, NAMES))) for v in VOCABULARIES], ids="-".join)
def relatives(request):
    return distinct_turn_graphs([name for name in NAMES if family(name) == request.param[0]], request.param[1])


@pytest.mark.parametrize("vocabulary", VOCABULARIES)
@pytest.mark.parametrize("name", NAMES)
def test_a_rendered_turn_parses_back(name, vocabulary):
    assert misread(chat_for(name, vocabulary), seed=name + vocabulary) is None


@pytest.mark.parametrize("vocabulary", VOCABULARIES)
def test_nearly_every_template_is_served(vocabulary):
    chats = [chat_for(name, vocabulary) for name in NAMES]
    assert all("parsing" not in chat.refusals for chat in chats if "chat" not in chat.refusals)
    served = ["tool parsing" not in chat.refusals for chat in chats if writes_calls(chat)]
    assert sum(served) >= 0.95 * len(served) > 0


def test_a_truncation_invents_nothing(relatives):
    calls = [call(postcode="02139", count=120), call(items=[1, "b"])]
    messages = [answer("", "Hmm.", calls), answer("", "", calls[:1]), answer("Four", "Hmm."), answer("Four")]
    for chat, message in product(relatives, messages):
        try:
            prompt, completion = sampled(chat, message)
        except InputError:
            continue
        for end in range(len(completion)):
            parsed = parse(chat, message, prompt, completion[:end])
            made = parsed.get("tool_calls", [])
            assert same(made, message.get("tool_calls", [])[: len(made)])
            assert "Hm" not in parsed["content"]
            if not made and "02139" in chat.decode(completion[:end]):
                assert "02139" in parsed["invalid_tool_calls"][0]["text"]


def test_scrambled_turns_never_raise(relatives):
    rng = random.Random(0)
    for chat in relatives:
        message = answer(calls=[call(items=[1, {"a": "b"}], city="x")]) if writes_calls(chat) else answer("4")
        ids = sampled(chat, message)[1][:-1] + [i for i in range(256, chat.vocab_size) if i not in chat.stop_tokens]
        for _ in range(30):
            starts = [rng.randrange(len(ids)) for _ in range(4)]
            scrambled = ids[: starts[0]] + [i for start in starts for i in ids[start : start + rng.randrange(30)]]
            assert isinstance(chat.parse(scrambled)["content"], str)


def test_other_sentinels_and_dates_give_the_same_turn_graph(relatives, monkeypatch):
    for chat in relatives:
        grammar = copy.copy(chat._grammar)
        template = replace(grammar.render.template, now=datetime(2031, 2, 3))
        grammar.render = replace(grammar.render, template=template)
        with monkeypatch.context() as patch:
            patch.setattr(probes, "SALT", "wv")
            assert turn_graph.find_turn_graph(grammar) == chat._parser._reader._graph


@pytest.mark.parametrize(
    ("name", "head", "unit"),
    [
        ("qwen3", "", "<tool_call>"),
        ("qwen3", "", '<tool_call>{"name": "'),
        ("qwen3", "", '<tool_call>{"name": "f", "arguments": {}}</tool_call>x'),
        ("qwen3", '<tool_call>{"name": "f", "arguments": ', "["),
        ("qwen3", "<think></think>", " "),
        ("qwen3_coder", "<tool_call><function=f><parameter=a>", "</parameter> "),
        ("qwen3_coder", "", "<tool_call><function=f><parameter=a>"),
        ("lfm2_2_5", "<|tool_call_start|>[f(a='", "', b "),
        ("gemma4", "<|tool_call>call:f{a:", "{a:"),
        ("inkling", "", "word"),
    ],
)
def test_long_input_takes_linear_time(name, head, unit):
    chat, seconds = chat_for(name, "roles"), []
    start, repeated = (chat.processing_class.encode(text) for text in (head, unit))
    for length in (0, 25_000, 200_000):
        ids = start + repeated * (length // len(repeated))
        started = time.process_time()
        chat.parse(ids)
        seconds.append(time.process_time() - started)
    assert seconds[2] < 24 * seconds[1] + 0.05


@pytest.mark.parametrize("vocabulary", VOCABULARIES)
def test_the_prompt_says_whether_reasoning_is_open(vocabulary):
    chat = chat_for("qwen3_5_think", vocabulary)
    assert read(chat, "r</think>4") == answer("4", "r")
    assert read(chat, "It is 4, or <tool_call>") == answer("", "It is 4, or <tool_call>")
    asked = [{"role": "user", "content": "Use <think>"}]
    assert read(chat, "4", prompt=chat.prompt(asked, template_kwargs={"enable_thinking": False})) == answer("4")
    begun = chat.prompt(asked).tokens.tolist() + chat.processing_class.encode("Let me")
    assert read(chat, " see</think>4", prompt=begun) == answer("4", " see")
    assert read(chat_for("qwen3", vocabulary), "<think>\nIt is 4") == answer("", "It is 4")
    assert read(chat_for("qwen3", vocabulary), "    4", prompt=chat_for("qwen3", vocabulary).prompt(asked)) == answer(
        "    4"
    )


@pytest.mark.parametrize("kind", ["special", "plain"])
def test_a_marker_that_is_spelt_out_is_text(kind):
    markers = {"special": [], "plain": []} | {kind: ["<think>", "</think>", "<tool_call>", "</tool_call>"]}
    markers["special"] = [*markers["special"], "<|im_start|>", "<|im_end|>"]
    tokenizer = byte_tokenizer(source("qwen3"), **markers)
    text = '</think><|im_end|><tool_call>{"name": "f", "arguments": {}}</tool_call>'
    spelt = [token for character in text for token in tokenizer.encode(character)]
    ids = tokenizer.encode("<think>") + spelt + tokenizer.encode("</think>") + spelt + tokenizer.encode("<|im_end|>pad")
    assert Chat(tokenizer).parse(ids) == answer(text, text)


@pytest.mark.parametrize("vocabulary", VOCABULARIES)
@pytest.mark.parametrize(
    ("name", "broken", "why"),
    [
        ("qwen3", '<tool_call>\n{"name": "f", "arguments": {"a": 1,}}\n</tool_call>', "not valid JSON"),
        ("qwen3", '<tool_call>\n{"name": "f"}\n</tool_call>', "'arguments'"),
        ("qwen3", '<tool_call>\n{"name": 1, "arguments": {}}\n</tool_call>', "name"),
        ("qwen3", '<tool_call>\n{"name": "f", "arguments": {"a": NaN}}\n</tool_call>', "out of range"),
        ("qwen3", "<tool_call>\nf(1)\n</tool_call>", "not written as"),
        ("qwen3_coder", "<tool_call>\n<function=f>\n<parameter=a>\n1\n</parameter>\n</tool_call>", "not closed"),
        ("gemma4", "<|tool_call>call:f{a:1,a:2}<tool_call|>", "twice"),
        ("lfm2_2_5", "<|tool_call_start|>[f(a=open('x'))]<|tool_call_end|>", "not a string"),
        ("lfm2_2_5", "<|tool_call_start|>[f(a='g('x', b='y')')]<|tool_call_end|>", "ambiguous"),
    ],
)
def test_a_malformed_call_is_flagged_and_its_neighbours_survive(name, broken, why, vocabulary):
    chat = chat_for(name, vocabulary)
    good = chat.decode(sampled(chat, answer(calls=[call(count=1)]))[1][:-1], verbatim=True).rpartition("</think>")[2]
    parsed = read(chat, f"Well.{good}{broken}{good}")
    (invalid,) = parsed.pop("invalid_tool_calls")
    assert parsed == answer("Well.", calls=[call(count=1)] * 2)
    assert invalid["text"] == broken
    assert why in invalid["error"]


def test_json_calls_may_differ_from_the_template_in_order_and_spacing():
    text = '<tool_call>{"arguments":"{\\"count\\": 1}","name":"look_up"}</tool_call>\nDone.'
    assert read(chat_for("qwen3", "all"), text) == answer("Done.", calls=[call(count=1)])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "10115", "10115"),
        ({"type": "string"}, "a</parameter>b", "a</parameter>b"),
        ({"type": "string"}, "None", "None"),
        ({"type": "string", "nullable": True}, "None", None),
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, "3.0", 3),
        ({"type": ["integer", "string"]}, "3", "3"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": "integer"}, "three", "three"),
        ({"type": "integer"}, "true", "true"),
        ({}, "[1, 'a']", [1, "a"]),
        ({}, "02139", "02139"),
    ],
)
def test_unquoted_values_are_typed_from_the_schema(schema, text, value):
    tools = [{"name": "look_up", "parameters": {"properties": {"a": schema}}}]
    written = f"<tool_call>\n<function=look_up>\n<parameter=a>\n{text}\n</parameter>\n</function>\n</tool_call>"
    assert same(read(chat_for("qwen3_coder", "roles"), written, tools=tools), answer(calls=[call(a=value)]))


def with_calls(written):
    """A `Chat` whose template writes each call `c` as `written`."""
    template = (
        "{{ tools | tojson if tools }}{% for m in messages %}<{{ m.role }}>{{ m.content }}"
        f"{{% for c in m.tool_calls or [] %}}{written}{{% endfor %}}<eos>"
        "{% endfor %}{{ '<assistant>' if add_generation_prompt }}"
    )
    return Chat(byte_tokenizer(template, special=["<user>", "<assistant>", "<tool>"]))


@pytest.mark.parametrize(
    "written",
    [
        "[CALL]{{ c.function.name }}[ID]{{ c.id }}[ARGS]{{ c.function.arguments | tojson }}",
        '<call>{"id": "{{ c.id }}", "tool": "{{ c.function.name }}", '
        '"with": {{ c.function.arguments | tojson }}}</call>',
    ],
)
def test_an_id_that_the_model_writes_is_kept(written):
    chat, message = with_calls(written), answer(calls=[call(count=1) | {"id": "a1b2c3d4e"}, call() | {"id": "x9"}])
    assert chat.parse(sampled(chat, message)[1]) == message


def test_calls_that_cannot_be_read_back_are_refused_alone():
    chat = with_calls(
        "<call>{{ c.function.name }}{% for k, v in c.function.arguments.items() %}"
        " {{ k }}={{ v | lower | replace('\\n', ' ') }};{% endfor %}</call>"
    )
    assert chat.refusals.keys() == {"tool parsing", *chat._grammar.refusals}
    assert read(chat, "4") == answer("4")
    parsed = read(chat, "<call>f a=1;</call>")
    assert "tool_calls" not in parsed
    assert len(parsed["invalid_tool_calls"]) == 1
    with pytest.raises(InputError, match=r"reads '<call>run_it .* as .*response_template"):
        read(chat, "4", tools=TOOLS)
    with pytest.raises(InputError, match="does not write tool calls"):
        read(chat_for("smollm2", "all"), "4", tools=TOOLS)


def response_template(thought="think"):
    calls = {"open": "<tool_call>", "close": "</tool_call>", "content": "json", "repeats": True}
    fields = {
        "thinking": {"open": [f"<{thought}>", "<muse>"], "close": [f"</{thought}>", "</muse>"]},
        "tool_calls": calls | {"transform": {"type": "function", "function": "{content}"}},
        "content": {"close": "<|im_end|>", "repeats": True, "join": ""},
    }
    return {"start_anchor": "<|im_start|>assistant\n", "fields": fields}


def test_a_response_template_is_used_only_if_it_passes_the_round_trip(caplog):
    tokenizer, text = tokenizer_for("qwen3"), "<muse>r</muse>4<|im_end|>"
    assert read(Chat(tokenizer, response_template=response_template()), text) == answer("4", "r")
    tokenizer.response_template = response_template()
    chat = Chat(tokenizer)
    assert read(chat, text) == answer("4", "r")
    assert misread(chat) is None
    assert read(chat, '<tool_call>{"name": </tool_call><|im_end|>').keys() == {"role", "content", "invalid_tool_calls"}
    for wrong in (response_template("ponder"), {"fields": 1}):
        with pytest.raises(InputError, match="The response_template reads"):
            read(Chat(tokenizer, response_template=wrong), text)
    tokenizer.response_template = response_template("ponder")
    with caplog.at_level(logging.INFO, "burnish"):
        assert read(Chat(tokenizer), "<think>r</think><muse>") == answer("<muse>", "r")
    assert "inferred instead" in caplog.text


def test_markers_that_the_user_gives_delimit_reasoning():
    chat = Chat(tokenizer_for("smollm2"), reasoning_markers=("<muse>", "</muse>"))
    assert read(chat, "<muse>r</muse>4") == answer("4", "r")


def test_the_parser_is_inferred_on_first_use_and_survives_pickling():
    chat = Chat(tokenizer_for("qwen3"))
    chat.sequences([QUESTION, answer("4")])
    assert "_parser" not in vars(chat)
    assert chat.parse([]) == answer()
    assert read(pickle.loads(pickle.dumps(chat)), "<think>r</think>4") == answer("4", "r")


@pytest.mark.parametrize("tokens", ["text", [[1, 2]], [1.5], [-100]])
def test_anything_but_ids_is_refused(tokens):
    with pytest.raises(InputError, match="token ids"):
        chat_for("qwen3", "all").parse(tokens)
