"""What every template must do with prefills, weights, rendered text and long conversations."""

from itertools import product

import pytest
from chat.corpus import NAMES, VOCABULARIES
from chat.oracle import CALLED, CHAT, REASONED, answer, call, chat_for, mode_for, result, tools_for, user

from burnish.chat.sequences import Turns
from burnish.chat.transcripts import Transcript


@pytest.fixture(scope="module", params=[(name, v) for name in NAMES for v in VOCABULARIES], ids="-".join)
def chat(request):
    return chat_for(*request.param)


def served(chat, /, **conversations):
    """A transcript can hold reasoning only if the template writes it."""
    refused = {*chat.refusals, *["reasoning"] * (chat._grammar.render.dialect.reasoning is None)}
    return [messages for capability, messages in conversations.items() if capability not in refused]


def arrays(sequences):
    return [(sequence.tokens.tolist(), sequence.at.tolist()) for sequence in sequences]


def test_a_transcript_starts_with_the_ids_of_each_prompt_whose_text_it_starts_with(chat):
    def spell(tokens):
        return chat.decode(tokens, verbatim=True)

    for messages, lead in product(served(chat, chat=CHAT, reasoning=REASONED, tools=CALLED), ("", "\n", "a")):
        options = {"tools": tools_for(messages), "template_kwargs": mode_for(chat, messages)}
        turns = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
        for index in turns:
            given = [*messages[:index], messages[index] | {"content": lead + messages[index]["content"]}]
            whole = chat.transcript(given, **options).tokens.tolist()
            *earlier, prompt = (chat.prompt(given[:i], **options).tokens.tolist() for i in turns if i <= index)
            if not spell(whole).startswith(spell(prompt)):
                continue
            # A prompt may spell an earlier one with other ids, so that no sequence can start with both.
            if any(spell(prompt).startswith(spell(ids)) and prompt[: len(ids)] != ids for ids in earlier):
                ends = [n for n in range(len(prompt), len(prompt) + 4) if spell(whole[:n]) == spell(prompt)]
                assert [whole[n - 1] for n in ends] == prompt[-1:]
            else:
                assert whole[: len(prompt)] == prompt


def test_a_prefill_is_rendered_as_transformers_continues_it(chat):
    render, tokenizer = chat._grammar.render, chat.processing_class
    for text in ("Step 1:", "Step 1: "):
        messages = [user("One?"), answer(text)]
        spelt = render.dialect.spell(chat._encoder.read(messages, None, None)[0])
        expected = tokenizer.apply_chat_template(spelt, continue_final_message=True)["input_ids"]
        assert chat.prompt(messages).tokens.tolist() == expected


def test_a_part_of_weight_0_is_all_that_is_left_out(chat):
    parts = [{"type": "text", "text": "Wrong.", "weight": 0}, {"type": "text", "text": "Right."}]
    for encode in (lambda messages: chat.sequences(messages)[-1], chat.transcript):
        plain, weighed = encode([*CHAT[:3], answer("Wrong.Right.")]), encode([*CHAT[:3], answer(parts)])
        assert weighed.tokens.tolist() == plain.tokens.tolist()
        assert chat.decode(plain.tokens[plain.trained & ~weighed.trained], verbatim=True).strip() == "Wrong."


def test_a_transcript_leaves_out_all_that_a_turn_of_weight_0_would_train(chat):
    for messages in served(chat, chat=CHAT[:2], reasoning=REASONED[:2], tools=CALLED[:2]):
        options = {"tools": tools_for(messages), "template_kwargs": mode_for(chat, messages)}
        whole = chat.transcript([messages[0], messages[1] | {"weight": 0}], **options)
        (turn,) = chat.sequences(messages, **options)
        if whole.tokens[: len(turn.tokens)].tolist() == turn.tokens.tolist():
            assert (whole.trained[: len(turn.tokens)] != turn.trained)[1:].all()


def test_rendered_text_is_the_transcript_through_one_stop(chat):
    text = chat.decode(chat.transcript(CHAT[:4]).tokens, verbatim=True)
    assert chat.is_rendered(text)
    tokens = chat.text(text).tokens.tolist()
    assert text.startswith(chat.decode(tokens, verbatim=True))
    turn = chat.decode(chat.sequences(CHAT[:4])[-1].tokens, verbatim=True)
    assert chat.decode(tokens, verbatim=True).rpartition("Second.")[2] == turn.rpartition("Second.")[2]


def long(reasoning, tools):
    messages = [user("Go.")]
    for n in range(16):
        if tools and n % 8 < 7:
            messages += [call(f"City {n}", reasoning=reasoning), result(f"Sky {n}")]
        else:
            messages += [answer(f"Answer {n}", reasoning), user(f"Question {n}")]
        messages[-2]["weight"] = int(n % 5 != 1)
    return messages[:-1]


def test_a_long_conversation_gets_the_ids_that_it_would_turn_by_turn(chat, monkeypatch):
    conversations = served(chat, chat=long(None, False), reasoning=long("Hmm", False), tools=long(None, True))

    def encoded():
        return [
            arrays(
                [
                    *chat.sequences(messages, tools=tools_for(messages)),
                    chat.transcript(messages, tools=tools_for(messages)),
                ]
            )
            for messages in conversations
        ]

    fast = encoded()
    monkeypatch.setattr(Turns, "chained", Turns.one_by_one)
    monkeypatch.setattr(Transcript, "all_turns", lambda *_: None)
    assert fast == encoded()
