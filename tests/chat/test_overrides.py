"""What a user can tell `Chat` where probing fails, and what `Chat` tells of itself."""

from datetime import datetime

import pytest
from chat.corpus import byte_tokenizer, source, tokenizer_for
from chat.oracle import CHAT, REASONED, answer

from burnish.chat import CAPABILITIES, Chat
from burnish.chat.template import Template
from burnish.errors import InputError

MARKERS = ["<user>", "<assistant>", "<end>", "<pad>", "<other>"]


def tokenizer(turn="<{{m.role}}>{{m.content}}<end>", start=""):
    template = start + "{% for m in messages %}" + turn + "{% endfor %}"
    return byte_tokenizer(template + "{% if add_generation_prompt %}<assistant>{% endif %}", special=MARKERS)


def targets(chat, messages):
    return [chat.decode(sequence.targets, verbatim=True) for sequence in chat.sequences(messages)]


def test_given_stops_replace_the_guess():
    padded = tokenizer("<{{m.role}}>{{m.content}}<end><pad>")
    assert targets(Chat(padded), CHAT[:2]) == ["First.<end><pad>"]
    chat = Chat(padded, stop_tokens=["<end>", "<other>"])
    assert targets(chat, CHAT[:4]) == ["First.<end>Second.<end>"]
    assert {chat.decode([stop], verbatim=True) for stop in chat.stop_tokens} == {"<end>", "<other>", "<eos>"}
    assert chat.decode(chat.bridge(CHAT[:2], CHAT[2:3]).tokens, verbatim=True).startswith("<pad><user>")


def test_wrong_stops_fail_the_checks():
    with pytest.raises(InputError, match=r"none of stop_tokens.*<end>.*<end><user>"):
        Chat(tokenizer(), stop_tokens=["<other>"]).sequences(CHAT)
    assert "drops the text" in Chat(tokenizer_for("gptoss"), stop_tokens=["<|return|>", "<|message|>"]).refusals["chat"]
    for stops in ("<end>", ["<nope>"], [3]):
        with pytest.raises(InputError, match="stop_tokens must be"):
            Chat(tokenizer(), stop_tokens=stops)


def test_given_markers_train_reasoning_that_the_template_neither_opens_nor_renders():
    forgetful = tokenizer("<{{m.role}}>{{m.content.split('</think>')[-1]}}<end>")
    assert "drops the reasoning" in Chat(forgetful).refusals["reasoning"]
    for encode in (Chat(forgetful).sequences, Chat(forgetful).transcript):
        with pytest.raises(InputError, match=r"cuts message 1 at '</think>'.*reasoning_markers"):
            encode([CHAT[0], answer("<think>Hmm</think>First.")])
    chat = Chat(forgetful, reasoning_markers=("<think>", "</think>"))
    expected = ["<think>Hmm</think>First.<end>", "<think>Well</think>Second.<end>"]
    assert targets(chat, REASONED) == expected
    assert targets(chat, [CHAT[0], answer("<think>Hmm</think>First.")]) == expected[:1]


def test_given_markers_must_agree_with_a_template_that_writes_reasoning():
    agreeing = Chat(tokenizer_for("qwen3"), reasoning_markers=("<think>", "</think>"))
    assert targets(agreeing, REASONED) == targets(Chat(tokenizer_for("qwen3")), REASONED)
    with pytest.raises(InputError, match=r"\[R\].*\[/R\].*<think>"):
        Chat(tokenizer_for("qwen3"), reasoning_markers=("[R]", "[/R]")).sequences(REASONED)
    with pytest.raises(InputError, match="reasoning_markers must be"):
        Chat(tokenizer(), reasoning_markers="<>")


def test_what_was_derived_is_described():
    facts = Chat(tokenizer_for("qwen3_5_nothink")).describe()
    assert facts["reasoning markers"] == "'<think>' and '</think>'"
    assert facts["thinking mode"].startswith("enable_thinking=True")
    assert Chat(tokenizer_for("gptoss")).describe()["an answer ends with"] == "<|return|> (<|end|> in history)"
    without = Chat(byte_tokenizer())
    assert (without.describe(), set(without.refusals)) == ({}, set(CAPABILITIES))


def test_the_fingerprint_changes_with_whatever_changes_the_ids():
    chats = [
        Chat(tokenizer()),
        Chat(tokenizer(start="Hello.")),
        Chat(tokenizer(), eos_token="<other>"),
        Chat(tokenizer(), stop_tokens=["<end>", "<other>"]),
        Chat(tokenizer(), chat_template_kwargs={"enable_thinking": False}),
        Chat(tokenizer(), reasoning_markers=("<think>", "</think>")),
        Chat(byte_tokenizer(tokenizer().chat_template, special=MARKERS[::-1])),
    ]
    assert len({chat.fingerprint for chat in chats}) == len(chats)
    assert Chat(tokenizer()).fingerprint == chats[0].fingerprint


def test_the_fingerprint_holds_only_as_much_of_the_date_as_the_template_prints():
    def dates(text):
        return Template({"default": text}, {}, datetime(2001, 2, 3, 4, 5, 6, 7)).dates()

    assert dates(source("qwen3")) == []
    assert dates(source("gptoss")) == dates(source("muse_spark")) == ["2001-02-03"]
    assert dates("{{ strftime_now(format) }}")[0].endswith("000007")
    first, second = (Chat(tokenizer(start="{{ strftime_now('%S.%f') }}")).fingerprint for _ in range(2))
    assert first != second


def test_a_chat_with_overrides_is_loaded_as_it_is():
    chat = Chat(tokenizer(), stop_tokens=["<end>", "<other>"])
    assert Chat.load("unread", processing_class=chat) is chat
    with pytest.raises(InputError, match="a Chat already"):
        Chat.load("unread", processing_class=chat, eos_token="<end>")
