"""Reads conversations for one template, and turns its renders into the ids and media that a model is served."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

from burnish.chat import probes
from burnish.chat.bridges import unused_sentinel
from burnish.chat.dialect import Renderer
from burnish.chat.grammar import Grammar, trained_turns
from burnish.chat.media import Expander, Served
from burnish.chat.messages import ROLES, Message, Tools, escape_all, pair_results, read_messages, read_tools
from burnish.chat.probes import ANSWER, CALL, RESULT, USER, between, sentinel, shared_start
from burnish.chat.validation import Roles, pass_over_unread
from burnish.chat.vocabulary import Vocabulary
from burnish.errors import InputError

_REMEMBERED_MODES = 256


class Encoder:
    def __init__(
        self, grammar: Grammar, vocabulary: Vocabulary, expander: Expander, stops: frozenset[int], is_processor: bool
    ) -> None:
        self.grammar, self.vocabulary, self.stops = grammar, vocabulary, stops
        self.terminators = frozenset(vocabulary.markers[marker] for marker in grammar.terminators)
        self.history_stops = frozenset(vocabulary.markers[stop] for stop in grammar.history_stops)
        self._expander, self._is_processor = expander, is_processor
        self._roles = Roles(grammar.render)
        self._prompt_ends: dict[str, set[str]] = {}

    def read(
        self, messages: Any, tools: Any, variables: Mapping[str, Any] | None, *, start: int | None = None, new: int = 0
    ) -> tuple[list[Message], Tools, dict[str, Any]]:
        """Turns are to be trained from message `start` on, if at all. The keys before message `new` are not checked."""
        grammar, escape = self.grammar, self.vocabulary.escape
        read = read_messages(messages, escape, grammar.render.template.keys)
        roles = {message.role for message in read}
        if not roles.issubset(ROLES):
            read = [self._roles.served(message, index) for index, message in enumerate(read)]
        if "tool" in roles:
            read = pair_results(read)
        if grammar.channel:
            read = [grammar.channel.lift(message, escape) for message in read]
        # A table gives every row every key, with None where the row set nothing.
        given = {key: escape_all(value, escape) for key, value in (variables or {}).items() if value is not None}
        schemas = read_tools(tools, escape)
        if any(message.visuals for message in read):
            self._expander.check(grammar.render.given(given), read, schemas)
        if any(m.unread or m.extra or m.name or m.call_id or m.reasoning for m in read):
            pass_over_unread(grammar.render.given(given), read, schemas, new, start)
        if start:
            read[:start] = [replace(message, trained=False) for message in read[:start]]
        return read, schemas, given

    def prompt(self, messages: list[Message], tools: Tools, variables: Mapping[str, Any]) -> Served:
        render = self.grammar.for_prompt(messages, bool(tools), variables)
        if messages[-1].role == "assistant":
            return self.encode(_prefill(render, messages, tools), messages)
        return self.encode(render(messages, tools, prompt=True), messages)

    def bridge(
        self, messages: list[Message], index: int, tools: Tools, variables: Mapping[str, Any], sampled: list[int]
    ) -> Served:
        bridge = self.grammar.for_bridge(messages, index, bool(tools), variables).bridge(messages, index, tools)
        serve = partial(self._expand, messages=messages[index + 1 :])
        return bridge.encode(self.vocabulary, serve, sampled, cut_off=not sampled or sampled[-1] not in self.stops)

    def encode(self, render: str, messages: list[Message], *, every_turn: bool = False) -> Served:
        return self.as_served(self._expand(render, messages, every_turn=every_turn))

    def as_served(self, served: Served) -> Served:
        """A tokenizer adds nothing to a render. A processor adds its tokenizer's BOS, unless the template did."""
        if not self._is_processor:
            return served
        ids = self.vocabulary.with_leading(served.ids)
        return Served(ids[: len(ids) - len(served.ids)]).then(served)

    def prompt_ends(self, render: Renderer) -> set[str]:
        """How the prompts of `render` end, after a question and after a result."""
        if (key := repr(render.variables)) not in self._prompt_ends:
            if len(self._prompt_ends) >= _REMEMBERED_MODES:
                self._prompt_ends.clear()
            tails = (
                between(render.probe(USER, prompt=True), sentinel("text", 0)),
                between(render.probe(USER, CALL, RESULT, prompt=True), sentinel("text", 2)),
            )
            self._prompt_ends[key] = {self._from_last_reserved(tail) for tail in tails if tail.strip()}
        return self._prompt_ends[key]

    @cached_property
    def header(self) -> str:
        """How an answer starts, both in a prompt and once it is history."""
        render, question = self.grammar.render, sentinel("text", 0)
        history = between(render.probe(USER, ANSWER, USER), question, sentinel("text", 1))
        return self._from_last_reserved(shared_start(between(render.probe(USER, prompt=True), question), history))

    def _from_last_reserved(self, text: str) -> str:
        """No message can spell what this returns, unless `text` has no reserved token at all."""
        starts = [match.start() for match in self.vocabulary.find_markers(text) if match[0] in self.vocabulary.reserved]
        return text[starts[-1] :] if starts else text

    def _expand(self, render: str, messages: list[Message], *, every_turn: bool = False) -> Served:
        """With `every_turn`, media on two sides of a trained turn are kept apart, as they are in an episode."""
        if not (visuals := [visual for message in messages for visual in message.visuals]):
            return Served(self.vocabulary.encode(render))
        counts = list(accumulate(len(message.visuals) for message in messages))
        apart = {counts[index] for index in trained_turns(messages)} if every_turn else ()
        return self._expander.expand(self.vocabulary, render, visuals, apart)


def _prefill(render: Renderer, messages: list[Message], tools: Tools) -> str:
    """The render up to the end of the last turn's text, as transformers' `continue_final_message` gives it."""
    *history, last = messages
    if last.calls:
        raise InputError("The prompt ends with a tool call, which cannot be continued. Add its result, or remove it.")
    mark = unused_sentinel(messages, tools, render.variables)
    text = render([*history, replace(last, content=f"{last.content}{mark} ")], tools)
    head, found, rest = text.rpartition(mark)
    if not found:
        raise InputError(
            f"The prompt ends with the assistant's turn, which the chat template drops: {probes.excerpt(text)}. "
            "Remove that turn."
        )
    # A template that trims the space after the mark would have trimmed the text's own.
    return head if rest.startswith(" ") else head.rstrip()
