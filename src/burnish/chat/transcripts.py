"""Encodes a whole render as one sequence, whether the template or the user has rendered it."""

import re
from bisect import bisect_right
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from burnish.chat import probes
from burnish.chat.dialect import Renderer
from burnish.chat.encoder import Encoder
from burnish.chat.media import ServedTokens
from burnish.chat.messages import Message, Tools, Untrained
from burnish.chat.probes import USER, between, sentinel
from burnish.chat.turns import require_uncut
from burnish.chat.vocabulary import VISUAL
from burnish.chat.weights import tokens_from_end, untrained_text
from burnish.errors import InputError
from burnish.sequence import Sequence


def transcribe(encoder: Encoder, messages: list[Message], tools: Tools, variables: Mapping[str, Any]) -> Sequence:
    """Encode a whole conversation, as `Chat.transcript` describes."""
    grammar = encoder.grammar
    render = grammar.for_transcript(messages, bool(tools), variables)
    ending = (grammar.call if messages[-1].calls else grammar.text) if messages[-1].role == "assistant" else None

    def write(messages: list[Message]) -> str:
        return ending.close(render(messages, tools)) if ending else render(messages, tools)

    text = write(messages)
    transcript = Transcript(encoder, text, encoder.encode(text, messages, every_turn=True))
    for index, message in enumerate(messages):
        if message.role == "assistant":
            require_uncut(render, grammar.channel, message, index, text)
    if not all(message.trained and not message.untrained for message in messages):
        if turns := [i for i, message in enumerate(messages) if message.role == "assistant" and not message.trained]:
            spans = transcript.all_turns(render, messages, turns, tools)
            for span in spans or [transcript.one_turn(render, messages, index, tools) for index in turns]:
                transcript.trained[transcript.after_prompt(render, span.start) : span.stop] = False
        weighed = list(map(_as_parts, messages))
        if any(message.untrained for message in weighed):
            for index, start, end in untrained_text(weighed, text, write):
                transcript.trained[transcript.text_span(messages[index], start, end)] = False
    return transcript.sequence(render)


class Transcript:
    """A render and its ids. Places in the two are matched by counting back from the next terminator.

    Counting back works with media too, since an answer has none.
    """

    def __init__(self, encoder: Encoder, text: str, served: ServedTokens) -> None:
        self._encoder, self._text = encoder, text
        self._ids, self._media, media_ids = served
        self.trained = np.ones(len(self._ids), dtype=bool)
        for shown in self._media:
            self.trained[shown.start : shown.stop] = [t not in media_ids for t in self._ids[shown.start : shown.stop]]

    def sequence(self, render: Renderer) -> Sequence:
        """Return the sequence. A trained answer whose first token would merge with its prompt is encoded apart."""
        vocabulary, ids, media = self._encoder.vocabulary, self._ids, self._media
        edits: list[tuple[int, int, list[int]]] = []
        for place in self._merged_prompt_ends(render):
            start, end, stop = self._around(place)
            head, rest = self._text[start:place], self._text[place:end]
            prompt, joint = vocabulary.encode(head), vocabulary.encode(head + rest)
            shared = probes.shared_length(prompt, joint)
            first = stop - (len(joint) - shared)
            is_text = ids[first:stop] == joint[shared:] and not any(m.start < stop and first < m.stop for m in media)
            if is_text and self.trained[stop - 1] and not (edits and first < edits[-1][1]):
                edits.append((first, stop, prompt[shared:] + vocabulary.encode_after(head, prompt, rest)))
        trained = self.trained
        for first, stop, new in reversed(edits):
            # The tokens at the far end are as they were, and those that changed follow the last one that they replace.
            same = probes.shared_length(new[::-1], ids[first:stop][::-1])
            changed = np.full(len(new) - same, trained[max(stop - same - 1, first)])
            ids, trained = ids[:first] + new + ids[stop:], np.r_[trained[:first], changed, trained[stop - same :]]
            media = tuple(m.moved(len(new) - (stop - first)) if m.start >= stop else m for m in media)
        return Sequence.from_mask(ids, trained, media)

    def one_turn(self, render: Renderer, messages: list[Message], index: int, tools: Tools) -> slice:
        """Find a turn's tokens, from where a render with another turn first differs through its terminator."""
        changed = [*messages[:index], _other_turn(messages[index], 0), *messages[index + 1 :]]
        other = self._encoder.encode(render(changed, tools), changed, every_turn=True).ids
        return self._through_terminator(probes.shared_length(self._ids, other), messages, index)

    def all_turns(
        self, render: Renderer, messages: list[Message], turns: list[int], tools: Tools
    ) -> list[slice] | None:
        """Return what `one_turn` gives for each of `turns` from a single render, or None if that fails."""
        changed = list(messages)
        for index in turns:
            changed[index] = _other_turn(messages[index], index)
        text = render(changed, tools)
        other = Transcript(self._encoder, text, self._encoder.encode(text, changed, every_turn=True))
        sentinels = list(re.finditer(rf"{probes.SALT}(\d+)[a-z]+\d+{probes.SALT}", text))
        places = {int(match[1]): match.start() for match in reversed(sentinels)}
        unclosed = len(self._stops) - len(other._stops)  # The last turn may have been closed here and not there.
        if places.keys() != set(turns) or unclosed not in (0, 1) or probes.SALT in self._text:
            return None
        spans = []
        for index in turns:
            number = bisect_right(other._ends, places[index])
            (start, stop), (other_start, other_stop) = self._segment(number), other._segment(number)
            start += probes.shared_length(self._ids[start:stop], other._ids[other_start:other_stop])
            spans.append(self._through_terminator(start, messages, index))
        return spans

    def after_prompt(self, render: Renderer, place: int) -> int:
        """Return where the turn that holds token `place` starts, which is right after its generation prompt."""
        encoder = self._encoder
        ends = [encoder.vocabulary.encode(text) for text in (encoder.header, *encoder.prompt_ends(render)) if text]
        for start in range(max(self._segment(bisect_right(self._stops, place))[0] - 1, 0), place):
            if found := [len(end) for end in ends if self._ids[start : start + len(end)] == end]:
                return min(start + max(found), place)
        return place

    def text_span(self, message: Message, start: int, end: int) -> slice:
        """Return the tokens of some characters of `message`, and its terminator if they end a message of weight 0."""
        left, right, stop = self._around(start)
        first, last = tokens_from_end(self._encoder.vocabulary, self._text[left:right], start - left, end - left)
        if not message.trained and (message.visuals or last == 1) and self._ends_question:
            last = 0
        return slice(
            self._segment(bisect_right(self._ends, start))[0] if message.visuals else stop - first, stop - last
        )

    def _merged_prompt_ends(self, render: Renderer) -> list[int]:
        """Return the places where a prompt ends inside a token."""
        text, places = self._text, set()
        for prompt_end in self._encoder.prompt_ends(render):
            place = 0
            while (start := text.find(prompt_end, place)) >= 0:
                if self._encoder.vocabulary.merges(text, start, place := start + len(prompt_end)):
                    places.add(place)
        return sorted(places)

    def _through_terminator(self, start: int, messages: list[Message], index: int) -> slice:
        ids, ends, text = self._ids, set(self._encoder.stops), self._encoder.grammar.text
        if not messages[index].calls and index < len(messages) - 1 and text and text.history:
            ends.add(self._encoder.vocabulary.markers[text.history])
        return slice(start, next((i + 1 for i in range(start, len(ids)) if ids[i] in ends), len(ids)))

    def _around(self, place: int) -> tuple[int, int, int]:
        """Return the text from the terminator before `place` through the next, and where that ends in the ids."""
        number = bisect_right(self._ends, place)
        start = self._terminators[number - 1].start() if number else 0
        return start, self._ends[number] if number < len(self._ends) else len(self._text), self._segment(number)[1]

    def _segment(self, number: int) -> tuple[int, int]:
        """Return the ids that follow that many terminators, through the next."""
        start = self._stops[number - 1] if number else 0
        return start, self._stops[number] if number < len(self._stops) else len(self._ids)

    @cached_property
    def _ends_question(self) -> bool:
        """Whether a user's message has a terminator of its own."""
        grammar = self._encoder.grammar
        tail = between(grammar.render.probe(USER), sentinel("text", 0))
        return grammar.terminator.match(tail.lstrip()) is not None

    @cached_property
    def _terminators(self) -> list[re.Match[str]]:
        return list(self._encoder.grammar.terminator.finditer(self._text))

    @cached_property
    def _ends(self) -> list[int]:
        return [match.end() for match in self._terminators]

    @cached_property
    def _stops(self) -> list[int]:
        """The place after each terminator in the ids. A BOS that a processor adds may be one, and is not counted."""
        stops = [place + 1 for place, token in enumerate(self._ids) if token in self._encoder.terminators]
        return stops[max(len(stops) - len(self._ends), 0) :]


class RenderedText:
    """Encodes plain text that the user has rendered with the chat template already."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder, grammar = encoder, encoder.grammar
        prompt, question = grammar.render.probe(USER, prompt=True), sentinel("text", 0)
        header = encoder.header.strip()
        # Words such as "Assistant:" and a lone eos are at home in any text.
        is_distinctive = header not in grammar.terminators and not re.fullmatch(r"[\w\s:#*]*", header)
        self._signs = {*grammar.role_markers, *[header] * is_distinctive}
        prompts = (
            between(grammar.render.with_variables(mode).probe(USER, prompt=True), question)
            for mode in grammar.render.modes()
        )
        self._generation_prompts = {grammar.terminator.split(tail)[-1].strip() for tail in (*prompts, header)}
        bos = encoder.vocabulary.tokenizer.bos_token
        self._bos, self._starts_with_bos = bos or "", False
        with suppress(InputError):
            first = encoder.as_served(ServedTokens(encoder.vocabulary.encode(prompt))).ids[:1]
            self._starts_with_bos = first == [encoder.vocabulary.markers.get(bos)] and bos not in header

    def matches(self, text: str) -> bool:
        return any(sign in text for sign in self._signs)

    def prompt(self, text: str) -> list[int]:
        return self._encoder.vocabulary.encode(self._opened(text))

    def text(self, text: str) -> Sequence:
        text = self._closed(self._opened(text))
        served = ServedTokens(self._encoder.vocabulary.encode(text))
        return Transcript(self._encoder, text, served).sequence(self._encoder.grammar.render)

    def continuation(self, prompt: str, completion: str) -> Sequence:
        vocabulary = self._encoder.vocabulary
        if not prompt:
            return self.text(completion)
        head = self._opened(prompt)
        ids = vocabulary.encode(head)
        return Sequence.from_completion(
            ids, vocabulary.encode_after(head, ids, self._closed(vocabulary.verbatim(completion)))
        )

    def _opened(self, text: str) -> str:
        """Start `text` with one BOS if a served prompt has one, whatever the tokenizer would add to plain text."""
        while self._bos and text.startswith(self._bos * 2):
            text = text.removeprefix(self._bos)
        lacks_bos = self._starts_with_bos and not text.lstrip().startswith(self._bos)
        return self._encoder.vocabulary.verbatim(self._bos * lacks_bos + text)

    def _closed(self, text: str) -> str:
        """End `text` with the last turn's stop. A generation prompt, an eos or a space after it is never sampled."""
        grammar = self._encoder.grammar
        rest, end = text.rstrip(), None
        if (last := grammar.terminator.split(rest)[-1]).strip() in self._generation_prompts:
            rest = rest.removesuffix(last)
        while stop := next((stop for stop in grammar.terminators if rest.endswith(stop)), None):
            rest, end = rest.removesuffix(stop).rstrip(), len(rest)
        if end is not None:
            text = text[:end]
            if grammar.text and (history := grammar.text.history) and history not in grammar.stops:
                return text.removesuffix(history) + grammar.text.stop if text.endswith(history) else text
            return text
        if grammar.text is None:
            return text + grammar.render.template.special_tokens["eos_token"]
        return grammar.text.close(text) if grammar.text.unwritten else text + grammar.text.stop


def _other_turn(message: Message, number: int) -> Message:
    """Make a turn of the same shape from sentinels with that number. Calls keep their ids, which results refer to."""
    calls = tuple(
        replace(call, name=sentinel("name", number, n), arguments={"a": sentinel("value", number, n)})
        for n, call in enumerate(message.calls)
    )
    content = sentinel("text", number) if message.content or not calls else ""
    reasoning = sentinel("thought", number) if message.reasoning else ""
    return Message("assistant", content, reasoning, calls, trained=False)


def _as_parts(message: Message) -> Message:
    """Express weight 0 on any message but the assistant's as untrained spans of its text."""
    if message.trained or message.role == "assistant":
        return message
    spans = re.finditer(f"(?:{VISUAL})|((?:(?!{VISUAL}).)+)", message.content, re.DOTALL)
    return replace(message, untrained=tuple(Untrained("content", *span.span()) for span in spans if span[1]))
