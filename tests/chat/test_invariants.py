"""What must hold under every template, checked against transformers' own rendering and on text unlike the probes."""

import functools
import json
from dataclasses import replace
from datetime import datetime

import pytest
from chat.corpus import BOS, DEVELOPMENT, HELD_OUT, family, tokenizer_for
from hypothesis import given, settings
from hypothesis import strategies as st

from burnish.chat import Chat, probes
from burnish.chat.dialect import Renderer
from burnish.chat.grammar import Grammar
from burnish.chat.messages import read_messages
from burnish.chat.thinking import find_mode
from burnish.errors import InputError

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Forecast.", "parameters": PARAMETERS}}]

every_template = pytest.mark.parametrize("name", DEVELOPMENT)


@functools.cache
def chat_for(name):
    return Chat(tokenizer_for(name))


def user(text):
    return {"role": "user", "content": text}


def answer(text, reasoning=None):
    return {"role": "assistant", "content": text, "reasoning_content": reasoning}


def call(*cities, reasoning=None):
    calls = [{"type": "function", "function": {"name": "weather", "arguments": {"city": city}}} for city in cities]
    return answer("", reasoning) | {"tool_calls": calls}


def result(text):
    return {"role": "tool", "content": text}


def words(message):
    """The distinctive strings of a message."""
    cities = [call["function"]["arguments"]["city"] for call in message.get("tool_calls", ())]
    return list(filter(None, [message["content"], message.get("reasoning_content"), *cities]))


def spans(chat, sequences):
    """(context, span) for each trained turn. Turns can touch, so a span ends where the targets do or at a stop."""
    for sequence in sequences:
        tokens, trained, start = sequence.tokens.tolist(), [*sequence.trained, False], None
        for i, token in enumerate(tokens):
            start = i if start is None and trained[i] else start
            if start is not None and (token in chat.stop_tokens or not trained[i + 1]):
                yield tokens[:start], tokens[start : i + 1]
                start = None


def assert_invariants(chat, messages, tools=None):
    tokenizer, grammar = chat.processing_class, chat._grammar
    turns = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
    found = list(spans(chat, chat.sequences(messages, tools=tools)))
    assert len(found) == len(turns)  # each turn once, and no stop inside one
    reasons = any(message.get("reasoning_content") for message in messages)
    mode = find_mode(grammar.render, grammar.channel) if reasons else {}
    for index, (context, span) in zip(turns, found, strict=True):
        assert context == chat.prompt(messages[:index], tools=tools, template_kwargs=mode).tokens.tolist()
        history = grammar.render.dialect.spell(read_messages(messages[:index], str))
        served = tokenizer.apply_chat_template(history, tools=tools, add_generation_prompt=True, **mode)
        assert context == served["input_ids"]
        assert span[-1] in chat.stop_tokens
        text = tokenizer.decode(span)
        for i, message in enumerate(messages):
            assert all(text.count(word) == (i == index) for word in words(message)), text
        assert probes.SALT not in text
        header = tokenizer.decode(context[-3:]).strip()
        assert not text.startswith(header)
        assert (context + span).count(tokenizer.bos_token_id) <= 1


def test_the_halves_share_no_family():
    assert {"qwen3", "qwen2_5"} <= set(DEVELOPMENT)
    assert HELD_OUT
    assert not set(map(family, DEVELOPMENT)) & set(map(family, HELD_OUT))


@every_template
@settings(max_examples=4)
@given(texts=st.lists(st.text("an \n:é{}'", max_size=5), min_size=2, max_size=6), system=st.booleans())
def test_chat(name, texts, system):
    messages = [(answer if i % 2 else user)(f"an W{i}{text}W{i}") for i, text in enumerate(texts)]
    assert_invariants(chat_for(name), [{"role": "system", "content": "Be brief."}] * system + messages)


@every_template
@pytest.mark.parametrize(
    ("needs", "messages"),
    [
        ({"reasoning"}, [user("One?"), answer("First.", "Hmm"), user("Two?"), answer("Second.", "Well")]),
        ({"tools"}, [user("One?"), call("Oslo"), result("Rain"), answer("Wet."), user("Two?"), answer("Dry.")]),
        ({"tools", "reasoning"}, [user("One?"), call("Oslo", reasoning="Hmm"), result("Rain"), answer("Wet.", "Well")]),
    ],
    ids=["reasoning", "tools", "both"],
)
def test_a_capability_is_exact_or_refused(name, needs, messages):
    chat, tools = chat_for(name), TOOLS if "tools" in needs else None
    if needs & chat._grammar.refusals.keys():
        with pytest.raises(InputError, match="chat template"):
            chat.sequences(messages, tools=tools)
    else:
        assert_invariants(chat, messages, tools)


@every_template
def test_parallel_calls_are_exact_or_refused(name):
    chat = chat_for(name)
    messages = [user("One?"), call("Oslo", "Lima"), result("Rain"), result("Sun"), answer("Mixed.")]
    if "tools" in chat._grammar.refusals or name == "gptoss":  # It renders only the first call.
        with pytest.raises(InputError, match="chat template"):
            chat.sequences(messages, tools=TOOLS)
    else:
        assert_invariants(chat, messages, TOOLS)


def test_templates_that_write_calls_are_served_tools():
    renders = {name: chat_for(name)._grammar.render.probe(probes.USER, probes.CALL) for name in DEVELOPMENT}
    writes_calls = {name for name, render in renders.items() if probes.sentinel("value", 1) in render}
    refused = {name for name in writes_calls if "tools" in chat_for(name)._grammar.refusals}
    assert len(writes_calls) > 40
    assert refused == {"diffusion_gemma"}  # Its prompt after a result lacks the role header.


@every_template
def test_message_text_never_becomes_a_control_token(name):
    chat = chat_for(name)
    control = chat.processing_class.added_tokens_decoder
    typed = "x" + " ".join(token.content for token in control.values()) + BOS

    def control_ids(text):
        messages, tools = [user(text), answer(text)], None
        if "tools" not in chat._grammar.refusals:
            messages, tools = [*messages, user(text), call(text), result(text), answer(text)], TOOLS
        sequences = chat.sequences(messages, tools=tools)
        assert chat.decode(sequences[0].tokens).count(text) >= 2, json.dumps(text)
        return [[token for token in sequence.tokens.tolist() if token in control] for sequence in sequences]

    assert control_ids(typed) == control_ids("x")


@every_template
def test_other_sentinels_on_another_day_give_the_same_grammar(name, monkeypatch):
    chat = chat_for(name)
    first = chat._grammar
    monkeypatch.setattr(probes, "SALT", "wv8")
    template = replace(first.render.template, now=datetime(2001, 2, 3))
    second = Grammar(Renderer(template), chat._vocabulary, [chat.eos_token_id])

    def facts(grammar):
        return grammar.render.dialect, grammar.channel, grammar.text, grammar.call, grammar.stops, set(grammar.refusals)

    assert facts(second) == facts(first)
