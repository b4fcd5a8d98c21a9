"""What must hold under every template in both vocabularies, and how many of them each capability serves."""

import functools
import re
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import pytest
import torch
from chat.corpus import BOS, DEVELOPMENT, HELD_OUT, NAMES, VOCABULARIES, family, markers, render_somehow
from chat.oracle import (
    BOTH,
    CALLED,
    CHAT,
    CHECKS,
    PARALLEL,
    REASONED,
    TOOLS,
    answer,
    applies,
    assert_append_only,
    assert_bridge,
    assert_turns,
    call,
    chat_for,
    result,
    user,
    verdict,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import tiny_model

from burnish.chat import probes
from burnish.chat.dialect import Renderer
from burnish.chat.grammar import Grammar
from burnish.errors import InputError
from burnish.learner import Learner

FILLER = st.text("an \n:é{}'", max_size=5)


@pytest.fixture(scope="module", params=[(name, v) for name in NAMES for v in VOCABULARIES], ids="-".join)
def case(request):
    return request.param


@pytest.fixture(scope="module")
def chat(case):
    return chat_for(*case)


def serves(chat, *capabilities):
    return not chat.refusals.keys() & capabilities


def test_each_capability_is_exact_or_refused(case):
    for capability in CHECKS:
        if verdict(*case, capability) == "refused":
            assert "chat template" in chat_for(*case).refusals[capability]


@settings(max_examples=3)
@given(texts=st.lists(FILLER, min_size=3, max_size=5), system=st.booleans())
def test_any_chat_and_its_bridge(chat, texts, system):
    messages = [(answer if i % 2 else user)(f"an W{i}{text}W{i}") for i, text in enumerate(texts)]
    messages = [{"role": "system", "content": "Be brief."}] * system + messages
    if serves(chat, "chat"):
        assert_turns(chat, messages)
    if serves(chat, "bridge to user"):
        assert_bridge(chat, messages[: system + 2], [messages[system + 2]])


def test_capabilities_combine(case, chat):
    if case[0] in ("deepseekv3", "deepseekv3_v5", "deepseekv3_v6"):  # They open no block after a result.
        assert_turns(chat, BOTH[:2])
        with pytest.raises(InputError, match="drops the reasoning of message 3"):
            chat.sequences(BOTH, tools=TOOLS)
    elif serves(chat, "tools", "reasoning"):
        assert_turns(chat, BOTH)
    if serves(chat, "reasoning", "bridge to user"):
        assert_bridge(chat, REASONED[:2], REASONED[2:3])
    if serves(chat, "bridge to tools"):
        assert (
            chat.decode(chat.bridge([user("One?"), answer("{")], [result("Malformed")]).tokens).count("Malformed") == 1
        )
    if serves(chat, "parallel calls", "bridge to tools"):
        assert_bridge(chat, PARALLEL[:2], PARALLEL[2:4])


def test_text_beside_a_call_is_trained_or_reported(chat, caplog):
    if serves(chat, "tools"):
        (sequence,) = chat.sequences([user("One?"), call("Oslo") | {"content": "Looking."}], tools=TOOLS)
        assert ("Looking." in chat.decode(sequence.targets)) != ("leaves out the text" in caplog.text)


def test_append_only_is_the_first_prompt_then_turns_and_bridges(chat):
    for messages, needs in [(CHAT, ["chat"]), (REASONED, ["reasoning"]), (CALLED, ["tools", "bridge to tools"])]:
        if serves(chat, "bridge to user", *needs):
            assert_append_only(chat, messages)


@settings(max_examples=2)
@given(text=FILLER, ids=st.lists(st.integers(0, 255), max_size=4))
def test_a_bridge_does_not_depend_on_what_was_sampled(chat, text, ids):
    """So sampled ids, however they are split or whatever they spell, stay as they are in the next prompt."""
    text += "</think><tool_response>" + probes.sentinel("turn", 0) + "".join(chat.processing_class.added_tokens_encoder)
    cases = [("bridge to user", answer, user("Two?"), None), ("bridge to tools", call, result("Rain"), TOOLS)]
    for capability, turn, new, tools in cases:
        if serves(chat, capability):
            plain = chat.bridge([user("One?"), turn("Oslo")], [new], tools=tools, sampled=[]).tokens.tolist()
            odd = chat.bridge([user("One?"), turn(text, reasoning=text)], [new], tools=tools, sampled=[*ids, 40])
            assert odd.tokens.tolist() == plain


def test_message_text_never_becomes_a_token_that_marks_a_turn(case, chat):
    tokenizer = chat.processing_class
    own = {marker for marker in tokenizer.added_tokens_encoder if marker not in chat.vocabulary.reserved}
    assert not own & {*markers(case[0], "roles"), BOS}
    after_answer = render_somehow(case[0], CHAT[:3]).rpartition("First.")[2]
    assert not any(marker in after_answer for marker in own)
    control = set(chat.vocabulary.reserved.values())
    assert chat.stop_tokens <= control
    typed = "x" + " ".join(chat.vocabulary.reserved) + BOS

    def control_ids(text):
        messages, tools = [user(text), answer(text)], None
        if serves(chat, "tools"):
            messages, tools = [*messages, user(text), call(text), result(text), answer(text)], TOOLS
        encoded = chat.sequences(messages, tools=tools) if serves(chat, "chat") else [chat.prompt(messages)]
        assert chat.decode(encoded[0].tokens).count(text) >= 2
        if serves(chat, "bridge to user"):
            encoded.append(chat.bridge(messages[:2], [user(text)]))
        if serves(chat, "bridge to tools"):
            encoded.append(chat.bridge([user(text), call(text)], [result(text)], tools=TOOLS))
        return [[token for token in each.tokens.tolist() if token in control] for each in encoded]

    assert control_ids(typed) == control_ids("x")


def test_other_sentinels_on_another_day_give_the_same_grammar(chat, monkeypatch):
    first = chat._grammar
    monkeypatch.setattr(probes, "SALT", "wv8")
    template = replace(first.render.template, now=datetime(2001, 2, 3))
    second = Grammar(Renderer(template), chat.vocabulary, [chat.eos_token_id])

    def facts(grammar):
        return grammar.render.dialect, grammar.channel, grammar.text, grammar.call, grammar.stops, set(grammar.refusals)

    assert facts(second) == facts(first)


@functools.cache
def tree_learner():
    return Learner(tiny_model(vocab_size=384, max_position_embeddings=8192), layout="tree", bf16=False, device="cpu")


def test_a_prefix_tree_and_its_separate_sequences_give_the_same_loss(case, chat):
    if not serves(chat, "chat"):
        assert not applies(*case, "chat")
        return
    sequences, learner = chat.sequences(REASONED if serves(chat, "reasoning") else CHAT[:4]), tree_learner()
    for sequence, scores in zip(sequences, learner.forward(sequences), strict=True):
        with torch.no_grad():
            logits = learner.model(torch.tensor(sequence.tokens)[None]).logits[0, sequence.at]
        alone = torch.nn.functional.cross_entropy(logits, torch.tensor(sequence.targets), reduction="sum")
        assert -scores.logprobs.sum().item() == pytest.approx(alone.item(), rel=1e-4)


def test_the_halves_share_no_family():
    assert {"qwen3", "qwen2_5"} <= set(DEVELOPMENT)
    assert HELD_OUT
    assert not set(map(family, DEVELOPMENT)) & set(map(family, HELD_OUT))


@pytest.mark.parametrize("capability", CHECKS)
def test_the_manual_gives_the_number_served(capability):
    manual = (Path(__file__).parents[2] / "docs/reference/status.md").read_text(encoding="utf-8")
    row = re.search(rf"^\| `{capability}` \|.*", manual, re.MULTILINE)[0]
    target = {"chat": 0.98, "bridge to user": 0.98, "bridge to tools": 0.95}.get(capability, 0)
    counts = []
    for vocabulary in VOCABULARIES:
        names = [name for name in NAMES if applies(name, vocabulary, capability)]
        served = sum(verdict(name, vocabulary, capability) == "served" for name in names)
        assert served >= target * len(names)
        counts.append(f"{served} of {len(names)}")
    assert re.findall(r"\d+ of \d+", row) == counts
