"""Parsing gives back the turn that was rendered, under every template and in both vocabularies."""

import functools
import json
import random
from contextlib import suppress
from dataclasses import replace
from datetime import datetime

import pytest
from chat.corpus import DEVELOPMENT, HELD_OUT, VOCABULARIES, source, tokenizer_for

from burnish import Chat, InputError
from burnish.chat import layout, probes

NAMES = DEVELOPMENT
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


@functools.cache
def chat_for(name, vocabulary="all"):
    return Chat(tokenizer_for(name, vocabulary))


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


@pytest.fixture(scope="module", params=[(name, v) for name in NAMES for v in VOCABULARIES], ids="-".join)
def chat(request):
    return chat_for(*request.param)


def test_a_rendered_turn_parses_back(chat):
    assert misread(chat) is None


def test_a_truncation_invents_nothing(chat):
    if "parsing" in chat.refusals:
        return
    calls = [call(postcode="02139", count=120), call(items=[1, "b"])]
    shapes = [("", THOUGHTS[0], calls), ("", "", calls), ("", "", calls[:1]), ("Four", THOUGHTS[0]), ("Four",)]
    for message in (answer(*shape) for shape in shapes):
        try:
            prompt, completion = sampled(chat, message)
            whole = parse(chat, message, prompt, completion)
        except InputError:
            continue
        for end in range(len(completion)):
            parsed = parse(chat, message, prompt, completion[:end])
            made = parsed.get("tool_calls", [])
            assert same(made, whole.get("tool_calls", [])[: len(made)])
            assert "Hm" not in parsed["content"]
            if "02139" in chat.decode(completion[:end]) and not made:
                assert "02139" in parsed["invalid_tool_calls"][0]["text"]


def test_other_sentinels_and_dates_give_the_same_layout(chat, monkeypatch):
    if "parsing" in chat.refusals:
        return
    grammar = chat._grammar
    first = layout.find_layout(grammar)
    template = replace(grammar.render.template, now=datetime(2031, 2, 3))
    monkeypatch.setattr(grammar, "render", replace(grammar.render, template=template))
    monkeypatch.setattr(probes, "SALT", "wv")
    assert layout.find_layout(grammar) == first


@pytest.mark.parametrize("vocabulary", VOCABULARIES)
def test_nearly_every_template_is_served(vocabulary):
    chats = [chat_for(name, vocabulary) for name in NAMES]
    assert all("parsing" not in chat.refusals for chat in chats if "chat" not in chat.refusals)
    served = ["tool parsing" not in chat.refusals for chat in chats if writes_calls(chat)]
    assert sum(served) >= 0.95 * len(served) > 0
