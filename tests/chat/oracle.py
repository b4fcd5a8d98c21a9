"""Judges `Chat` against the original template as transformers renders it, on text unlike the probes.

Only the spelling of messages and the thinking mode are taken from `Chat`, and both are checked here for what they lose.
"""

import functools
import re
from types import SimpleNamespace
from unittest import mock

from chat.corpus import markers, render_somehow, tokenizer_for
from transformers.utils import chat_template_utils

from burnish.chat import Chat, probes
from burnish.chat.messages import pair_results, read_messages
from burnish.chat.thinking import find_mode
from burnish.errors import InputError

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Forecast.", "parameters": PARAMETERS}}]


@functools.cache
def chat_for(name, vocabulary):
    return Chat(tokenizer_for(name, vocabulary))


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
    """The distinctive strings of a message, in the order in which templates write them."""
    cities = [call["function"]["arguments"]["city"] for call in message.get("tool_calls", ())]
    return list(filter(None, [message.get("reasoning_content"), message["content"], *cities]))


def tools_for(messages):
    return TOOLS if any("tool_calls" in message for message in messages) else None


def mode_for(chat, messages):
    reasons = any(message.get("reasoning_content") for message in messages)
    return find_mode(chat._grammar.render, chat._grammar.channel) if reasons else {}


def served(chat, messages, tools=None, mode=None, *, prompt=True):
    """The ids that transformers gives."""
    render, tokenizer = chat._grammar.render, chat.processing_class
    spelt = render.dialect.spell(pair_results(read_messages(messages, str)))
    with mock.patch.object(chat_template_utils, "datetime", SimpleNamespace(now=lambda: render.template.now)):
        ids = tokenizer.apply_chat_template(spelt, tools=tools, add_generation_prompt=prompt, **(mode or {}))[
            "input_ids"
        ]
    assert not re.search(r"""["']type["']: ["'](text|thinking)|\\"city\\": """, tokenizer.decode(ids))
    return ids


def spans(chat, sequences):
    """(context, span) for each trained turn. Turns can touch, so a span ends where the targets do or at a stop."""
    for sequence in sequences:
        tokens, trained, start = sequence.tokens.tolist(), [*sequence.trained, False], None
        for i, token in enumerate(tokens):
            start = i if start is None and trained[i] else start
            if start is not None and (token in chat.stop_tokens or not trained[i + 1]):
                yield tokens[:start], tokens[start : i + 1]
                start = None


def assert_turns(chat, messages):
    """Each turn is trained once, whole, after its inference prompt, and through the one stop that really ends it."""
    tools, mode, decode = tools_for(messages), mode_for(chat, messages), chat.processing_class.decode
    turns = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
    found = list(spans(chat, chat.sequences(messages, tools=tools)))
    assert len(found) == len(turns)
    for index, (context, span) in zip(turns, found, strict=True):
        assert context == served(chat, messages[:index], tools, mode)
        assert context == chat.prompt(messages[:index], tools=tools, template_kwargs=mode).tokens.tolist()
        assert span[-1] in chat.stop_tokens
        assert (context + span).count(chat.processing_class.bos_token_id) <= 1
        prompt, text = decode(context), decode(span)
        assert all(message["content"] in prompt for message in messages[:index])
        for i, message in enumerate(messages):
            assert all(text.count(word) == (i == index) for word in words(message)), text
        assert probes.SALT not in text
        assert not text.startswith(decode(context[-3:]).strip())
        finished = decode(served(chat, messages[: index + 1], tools, mode, prompt=False))
        if finished.startswith(prompt) and not re.search(r"<think>\s*$", prompt):
            assert finished[len(prompt) :].startswith(decode(span[:-1]).rstrip()), (finished, text)
        _assert_ends_as_the_template_does(chat, messages, index, span, finished)


def _assert_ends_as_the_template_does(chat, messages, index, span, finished):
    """The stop is what the template writes there, and nothing of the turn is left behind it."""
    decode, last = chat.processing_class.decode, words(messages[index])[-1]
    ending, written = (text.rpartition(last)[2] for text in (decode(span), finished))
    if written.startswith(ending):
        left = written.removeprefix(ending).replace(chat.processing_class.eos_token, "").strip()
        assert decode(served(chat, [user("Hi")])).strip().endswith(left), written
    else:
        following = [result("Next")] * len(messages[index].get("tool_calls", ())) or [user("Next")]
        later = served(chat, messages[: index + 1] + following, tools_for(messages), mode_for(chat, messages))
        assert decode(later).rpartition(last)[2].startswith(ending), (ending, written)


def assert_bridge(chat, history, new):
    """The bridge is the rest of a fresh render, from exactly where the turn's terminator ends."""
    tools, mode, decode = tools_for(history), mode_for(chat, history), chat.processing_class.decode
    options = {"tools": tools, "template_kwargs": mode}
    bridge = chat.bridge(history, new, **options).tokens.tolist()
    fresh, text = served(chat, history + new, tools, mode), decode(bridge)
    head = fresh[: len(fresh) - len(bridge)]
    assert head + bridge == fresh
    assert all(text.count(word) == 1 for message in new for word in words(message)), text
    assert not any(word in text for message in history for word in words(message) if message["role"] != "system")
    assert probes.SALT not in text

    cut_off = chat.bridge(history, new, sampled=chat.prompt("an").tokens, **options).tokens.tolist()
    assert len(cut_off) > len(bridge)
    assert decode(fresh).endswith(decode(cut_off))
    try:
        *_, (context, span) = spans(chat, chat.sequences(history, start=len(history) - 1, **options))
    except InputError:  # The turn cannot be trained from text, which does not keep it from being sampled.
        assert head[-1] in chat.stop_tokens
        return
    last = words(history[-1])[-1]
    assert decode(head[:-1]).rpartition(last)[2].strip() == decode(span[:-1]).rpartition(last)[2].strip()
    if decode(fresh).startswith(decode(context + span)):
        assert decode(context + span + bridge) == decode(fresh)
    assert chat.bridge(history, new, sampled=span, **options).tokens.tolist() == bridge


def assert_append_only(chat, messages):
    """One sequence: the first prompt, then each turn's own ids, with a bridge between each and the next."""
    options = {"tools": tools_for(messages), "template_kwargs": mode_for(chat, messages)}
    turns = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
    faithful = list(spans(chat, chat.sequences(messages, **options)))
    (sequence,) = chat.sequences(messages, append_only=True, **options)
    expected = faithful[0][0]
    for index, following, (_, span) in zip(turns, [*turns[1:], None], faithful, strict=True):
        assert sequence.trained[len(expected) : len(expected) + len(span)].all()
        # Joined to a later turn, a faithful span may end with the history form of its stop.
        expected = [*expected, *span[:-1], sequence.tokens[len(expected) + len(span) - 1]]
        assert expected[-1] in chat.stop_tokens
        if following:
            expected += chat.bridge(messages[: index + 1], messages[index + 1 : following], **options).tokens.tolist()
    assert sequence.tokens.tolist() == expected
    assert len(sequence.at) == sum(len(span) for _, span in faithful)


CHAT = [user("One?"), answer("First."), user("Two?"), answer("Second."), user("Three?"), answer("Third.")]
REASONED = [user("One?"), answer("First.", "Hmm"), user("Two?"), answer("Second.", "Well")]
CALLED = [user("One?"), call("Oslo"), result("Rain"), answer("Wet."), user("Two?"), answer("Dry.")]
CALLED_TWICE = [user("One?"), call("Oslo"), result("Rain"), call("Lima"), result("Fog"), answer("Wet.")]
PARALLEL = [user("One?"), call("Oslo", "Lima"), result("Rain"), result("Fog"), answer("Mixed.")]
BOTH = [user("One?"), call("Oslo", reasoning="Hmm"), result("Rain"), answer("Wet.", "Well")]

CHECKS = {
    "chat": lambda chat: assert_turns(chat, CHAT),
    "reasoning": lambda chat: assert_turns(chat, REASONED),
    "tools": lambda chat: (assert_turns(chat, CALLED), assert_turns(chat, CALLED_TWICE)),
    "parallel calls": lambda chat: assert_turns(chat, PARALLEL),
    "bridge to user": lambda chat: (assert_bridge(chat, CHAT[:2], CHAT[2:3]), assert_bridge(chat, CHAT[:4], CHAT[4:5])),
    "bridge to tools": lambda chat: (
        assert_bridge(chat, CALLED[:2], CALLED[2:3]),
        assert_bridge(chat, CALLED_TWICE[:4], CALLED_TWICE[4:5]),
    ),
}


@functools.cache
def verdict(name, vocabulary, capability):
    """Either "served" and exact, or "refused" as `refusals` said. A wrong answer fails an assertion."""
    chat = chat_for(name, vocabulary)
    try:
        CHECKS[capability](chat)
    except InputError:
        assert capability in chat.refusals
        return "refused"
    assert capability not in chat.refusals
    return "served"


@functools.cache
def applies(name, vocabulary, capability):
    """Whether the template itself, in some spelling, writes what the capability needs."""
    if capability in ("chat", "bridge to user"):
        tail = render_somehow(name, CHAT[:3]).rpartition("First.")[2].partition("Two?")[0]
        tail += render_somehow(name, CHAT[:2]).rpartition("First.")[2]
        return any(marker in tail for marker in markers(name, vocabulary))
    if capability == "reasoning":
        keys = dict.fromkeys(("reasoning_content", "thinking", "reasoning"), "Hmm")
        switches = {"enable_thinking": True, "thinking": True}
        turn = render_somehow(name, [CHAT[0], CHAT[1] | keys], **switches)
        prompt = render_somehow(name, CHAT[:1], prompt=True, **switches)
        return "Hmm" in turn or prompt.rstrip().endswith("<think>")
    calls = call("Oslo")
    calls["tool_calls"][0]["id"] = "abcdefghi"
    return bool(
        render_somehow(name, [CHAT[0], calls, result("Rain") | {"name": "weather", "tool_call_id": "abcdefghi"}])
    )
