"""Reads conversations for one template, and turns its renders into the ids and media that a model is served."""

from collections.abc import Iterator, Mapping, Set
from dataclasses import replace
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

from burnish.chat import probes, unread
from burnish.chat.bridges import unused_sentinel
from burnish.chat.dialect import Renderer, knows_role
from burnish.chat.grammar import Grammar, trained_turns
from burnish.chat.media import MediaExpander, ServedTokens
from burnish.chat.messages import (
    MESSAGE,
    REASONING_KEYS,
    ROLES,
    UNNAMED,
    Message,
    Tools,
    Unread,
    escape_all,
    pair_results,
    read_messages,
    read_tools,
)
from burnish.chat.probes import ANSWER, CALL, RESULT, USER, between, sentinel, shared_start
from burnish.chat.vocabulary import Vocabulary
from burnish.errors import InputError

_REMEMBERED_MODES = 256


class Encoder:
    """Encodes the prompts and bridges of one template. `sequences` and `transcripts` build on it."""

    def __init__(self, grammar: Grammar, vocabulary: Vocabulary, expander: MediaExpander, stops: Set[int]) -> None:
        self.grammar, self.vocabulary, self.stops = grammar, vocabulary, stops
        self.terminators = frozenset(vocabulary.markers[marker] for marker in grammar.terminators)
        self.history_stops = frozenset(vocabulary.markers[stop] for stop in grammar.history_stops)
        self._expander = expander
        self._known_roles = dict.fromkeys(ROLES, True)
        self._prompt_ends: dict[str, set[str]] = {}

    def read(
        self, messages: Any, tools: Any, variables: Mapping[str, Any] | None, *, start: int | None = None, new: int = 0
    ) -> tuple[list[Message], Tools, dict[str, Any]]:
        """Check and escape a conversation, its tools and its variables.

        Turns are to be trained from message `start` on, if at all. The keys before message `new` are not checked.
        """
        grammar, escape = self.grammar, self.vocabulary.escape
        read = read_messages(messages, escape, grammar.render.template.keys)
        roles = {message.role for message in read}
        if not roles.issubset(ROLES):
            read = [self._with_known_role(message, index) for index, message in enumerate(read)]
        if "tool" in roles:
            read = pair_results(read)
        if grammar.channel:
            read = [grammar.channel.extract_reasoning(message, escape) for message in read]
        # A table gives every row every key, with None where the row set nothing.
        given = {key: escape_all(value, escape) for key, value in (variables or {}).items() if value is not None}
        schemas = read_tools(tools, escape)
        if any(message.visuals for message in read):
            self._expander.check(grammar.render.with_variables(given), read, schemas)
        if any(m.unread or m.extra or m.name or m.call_id or m.reasoning for m in read):
            _check_unread_keys(grammar.render.with_variables(given), read, schemas, new, start)
        if start:
            read[:start] = [replace(message, trained=False) for message in read[:start]]
        return read, schemas, given

    def prompt(self, messages: list[Message], tools: Tools, variables: Mapping[str, Any]) -> ServedTokens:
        render = self.grammar.for_prompt(messages, bool(tools), variables)
        if messages[-1].role == "assistant":
            return self.encode(_prefill(render, messages, tools), messages)
        return self.encode(render(messages, tools, prompt=True), messages)

    def bridge(
        self, messages: list[Message], index: int, tools: Tools, variables: Mapping[str, Any], sampled: list[int]
    ) -> ServedTokens:
        bridge = self.grammar.for_bridge(messages, index, bool(tools), variables).bridge(messages, index, tools)
        serve = partial(self._expand, messages=messages[index + 1 :])
        return bridge.encode(self.vocabulary, serve, sampled, cut_off=not sampled or sampled[-1] not in self.stops)

    def encode(self, render: str, messages: list[Message], *, every_turn: bool = False) -> ServedTokens:
        return self.as_served(self._expand(render, messages, every_turn=every_turn))

    def as_served(self, served: ServedTokens) -> ServedTokens:
        """Add the BOS that a processor would add, unless the template wrote it. A tokenizer adds nothing."""
        if self._expander.processor is None:
            return served
        ids = self.vocabulary.with_leading(served.ids)
        return ServedTokens(ids[: len(ids) - len(served.ids)]).then(served)

    def prompt_ends(self, render: Renderer) -> set[str]:
        """Return how the prompts of `render` end, after a question and after a result."""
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

    def _with_known_role(self, message: Message, index: int) -> Message:
        if (role := message.role) not in self._known_roles:
            self._known_roles[role] = knows_role(self.grammar.render, role)
        if self._known_roles[role]:
            return message
        if role == "developer":
            return replace(message, role="system")
        raise InputError(
            f"Message {index} has the role {role!r:.60}, which the chat template does not know. "
            f"Use one of {', '.join(ROLES)}, or set chat_template_path to a template that knows it."
        )

    def _from_last_reserved(self, text: str) -> str:
        """Return `text` from its last reserved token on, which no message can spell. Without one, return it all."""
        starts = [match.start() for match in self.vocabulary.find_markers(text) if match[0] in self.vocabulary.reserved]
        return text[starts[-1] :] if starts else text

    def _expand(self, render: str, messages: list[Message], *, every_turn: bool = False) -> ServedTokens:
        """Encode a render with its media. `every_turn` keeps those on two sides of a trained turn apart."""
        if not (visuals := [visual for message in messages for visual in message.visuals]):
            return ServedTokens(self.vocabulary.encode(render))
        counts = list(accumulate(len(message.visuals) for message in messages))
        apart = {counts[index] for index in trained_turns(messages)} if every_turn else ()
        return self._expander.expand(self.vocabulary, render, visuals, apart)


def _prefill(render: Renderer, messages: list[Message], tools: Tools) -> str:
    """Return the render up to the end of the last turn's text, as transformers' `continue_final_message` gives it."""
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


def _check_unread_keys(render: Renderer, messages: list[Message], tools: Tools, first: int, start: int | None) -> None:
    """Name or refuse the unread keys from message `first` on. Turns are trained from `start` on, if it is given."""
    shown: dict[tuple[str, str], bool] = {}
    calls = {(call.name, call.id) for message in messages for call in message.calls}
    for index, message in enumerate(messages[first:], first):
        left = list(message.unread)
        for key, value in _for_template(message, calls):
            if (message.role, key) not in shown:
                shown[message.role, key] = _has_effect(render, messages, tools, message.role, key)
            if not shown[message.role, key]:
                left.append(Unread(key, value, MESSAGE))
        is_trained = start is not None and index >= start and message.trained
        if message.reasoning and not (is_trained or message.inline or render.dialect.reasoning):
            left.append(Unread(REASONING_KEYS[0], message.reasoning, MESSAGE))
        for key, value, within in left:
            if key == "invalid_tool_calls" and not is_trained:  # `Chat.parse` writes this key itself.
                unread.leave_out(f"{within}.{key}")
                continue
            try:
                unread.check_key(key, value, within)
            except InputError as error:
                raise InputError(f"Message {index}: {error}") from None


def _for_template(message: Message, calls: set[tuple[str, str]]) -> Iterator[tuple[str, Any]]:
    """Yield the keys that only a template could read. A result's name and id are read if they match its call."""
    yield from message.extra.items()
    if message.role != "tool" or (message.name, message.call_id) not in calls:
        name = None if (message.role, message.name) == ("tool", UNNAMED) else message.name
        yield from ((key, value) for key, value in (("name", name), ("tool_call_id", message.call_id)) if value)


def _has_effect(render: Renderer, messages: list[Message], tools: Tools, role: str, key: str) -> bool:
    """Return whether the render changes once the messages of `role` lose `key`."""
    if key not in render.template.keys:
        return False
    bare = [_without(message, key) if message.role == role else message for message in messages]
    prompt = messages[-1].role != "assistant"
    try:
        return render(bare, tools, prompt=prompt) != render(messages, tools, prompt=prompt)
    except InputError:  # Either the template needs the key, or the conversation is about to be refused.
        return True


def _without(message: Message, key: str) -> Message:
    return replace(
        message,
        name=None if key == "name" else message.name,
        call_id=None if key == "tool_call_id" else message.call_id,
        extra={name: value for name, value in message.extra.items() if name != key},
    )
