"""Probes a template for its dialect, reasoning block and stops, and checks which conversations it can serve."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import Any, TypeVar

from burnish.chat import probes
from burnish.chat.bridges import Bridger
from burnish.chat.checks import Warn, check_bridge, check_context, check_transcript, check_turn
from burnish.chat.dialect import Renderer, find_dialect
from burnish.chat.messages import STRIDE, Message, window
from burnish.chat.probes import ANSWER, CALL, RESULT, SYSTEM, THOUGHT, USER, Shape, between, sentinel, shared_start
from burnish.chat.template import THINKING
from burnish.chat.thinking import ReasoningBlock, find_mode, find_reasoning_block, given_reasoning_block
from burnish.chat.turns import Turn, TurnCutter, TurnEnding, can_stop_on, find_call_ending, find_text_ending
from burnish.chat.vocabulary import Vocabulary, longest_of
from burnish.errors import InputError
from burnish.runtime.logs import warn_once

T = TypeVar("T")

# A conversation that uses each capability. Tools go first: a wrong guess at their stop must not cut other turns short.
_TURNS = {
    "tools": (USER, CALL, RESULT, ANSWER),
    "chat": (USER, ANSWER, USER, ANSWER),
    "reasoning": (USER, THOUGHT, USER, THOUGHT),
    "parallel calls": (USER, CALL._replace(calls=2), RESULT, RESULT, ANSWER),
}
_BRIDGES = {"bridge to user": (USER, ANSWER, USER), "bridge to tools": (USER, CALL, RESULT)}
TURN_CAPABILITIES = ("chat", "reasoning", "tools", "parallel calls", *_BRIDGES)
_REMEMBERED_SHAPES = 4096
_WITHOUT_STRUCTURE = ("pad_token", "unk_token", "mask_token", "sep_token", "cls_token")


class Grammar:
    """What probing has found out about a template. It raises only if even a plain exchange cannot be rendered.

    `refusals` says why one of the capabilities failed its check. The same check is run on each shape of conversation
    when it first comes up, so a fault is raised only at those who meet it. The user's `stops` and `reasoning_markers`
    take the place of what probing would find, and pass those checks too.
    """

    def __init__(
        self,
        render: Renderer,
        vocabulary: Vocabulary,
        eos_ids: Collection[int],
        stops: Collection[str] = (),
        reasoning_markers: tuple[str, str] | None = None,
    ) -> None:
        self.render = find_dialect(render)
        self.channel = (
            given_reasoning_block(self.render, *reasoning_markers)
            if reasoning_markers
            else find_reasoning_block(self.render)
        )
        self.text: TurnEnding | None = None
        self.call: TurnEnding | None = None
        self.stops: set[str] = set()
        self.refusals: dict[str, str] = {}
        self._eos = {marker for marker, token in vocabulary.markers.items() if token in eos_ids}
        self._given_stops = set(stops)
        self._checked: dict[Any, Any] = {}
        try:
            self.text = find_text_ending(self.render, vocabulary, self._eos, stops)
        except InputError as error:
            self.refusals = dict.fromkeys(TURN_CAPABILITIES, str(error))
        else:
            self.call = find_call_ending(self.render, vocabulary, self._eos, stops, self.text)
            self._find_stops()
            self._check_capabilities()
        block = self.channel.opening + self.channel.closing if self.channel else ""
        roles = {
            m for m in _role_markers(self.render, vocabulary, self.stops) if not (m in block or THINKING.search(m))
        }
        self.role_markers = roles - self._eos - {self.render.template.special_tokens.get("bos_token")}
        # What the text of a message must never turn into.
        self.structural = self.stops | self._eos | roles | _frame_markers(self.render, vocabulary, self.channel)
        self.terminator = re.compile(longest_of(self.terminators))

    @property
    def terminators(self) -> set[str]:
        """Every marker that can end a turn: the stops, the forms that they take in history, and eos."""
        history = {ending.history for ending in (self.text, self.call) if ending and ending.history}
        return self.stops | self._eos | history

    @property
    def history_stops(self) -> set[str]:
        """The stops that stand in for another once a turn is history."""
        return self.stops & {ending.history for ending in (self.text, self.call) if ending}

    def for_prompt(self, messages: list[Message], has_tools: bool, variables: Mapping[str, Any]) -> Renderer:
        """Return the renderer for a prompt of this shape, with the variables left as a server would leave them."""
        return self._checked_once(self._check_prompt, messages, has_tools, variables)

    def for_transcript(self, messages: list[Message], has_tools: bool, variables: Mapping[str, Any]) -> Renderer:
        """Return the renderer for a whole conversation of this shape."""
        return self._checked_once(self._check_transcript, messages, has_tools, variables)

    def for_turns(self, messages: list[Message], has_tools: bool, variables: Mapping[str, Any]) -> TurnCutter:
        """Return the cutter for the trained turns of a conversation of this shape."""
        return self._checked_once(self._check_turns, messages, has_tools, variables)

    def for_bridge(self, messages: list[Message], index: int, has_tools: bool, variables: Mapping[str, Any]) -> Bridger:
        """Return the bridger from the turn at `index` to the end of a conversation of this shape."""
        return self._checked_once(self._check_bridge, messages, has_tools, variables, index)

    def cutter(self, render: Renderer) -> TurnCutter:
        """Return a cutter that has not been checked on any conversation."""
        stop = re.compile(longest_of(self.stops | self._eos))
        return TurnCutter(render, self.channel, self._require_text_ending(), self.call, stop)

    def describe(self) -> dict[str, str]:
        facts = {"messages": self.render.dialect.describe(tools=self.call is not None)}
        if channel := self.channel:
            source = " (given)" if channel.given else " (the closer is assumed)" if channel.assumed else ""
            facts["reasoning markers"] = f"{channel.opening.strip()!r} and {channel.closer!r}{source}"
        if mode := find_mode(self.render, self.channel):
            facts["thinking mode"] = (
                ", ".join(f"{k}={v}" for k, v in mode.items()) + " for conversations with reasoning"
            )
        for name, ending in (("an answer ends with", self.text), ("a call ends with", self.call)):
            if ending:
                facts[name] = ending.stop + (f" ({ending.history} in history)" if ending.history else "")
        if dates := self.render.template.dates():
            facts["date"] = ", ".join(dates)
        return facts

    def _require_text_ending(self) -> TurnEnding:
        if self.text is None:
            raise InputError(self.refusals["chat"])
        return self.text

    def _checked_once(
        self, check: Callable[..., T], messages: list[Message], tools: bool, variables: Mapping[str, Any], *more: int
    ) -> T:
        """Run `check` on a probe shaped like `messages`, or recall its result. Its warnings are given each time."""
        shapes = tuple(map(probes.shape_of, messages))
        key = (check.__name__, shapes, tools, repr(variables), more)
        if (known := self._checked.get(key)) is None:
            if len(self._checked) >= _REMEMBERED_SHAPES:
                self._checked.clear()
            warnings: list[str] = []
            render, probe = self.render.with_variables(variables), self._probe_conversation(shapes)
            result = check(render, probe, probes.tools() if tools else None, warnings.append, *more)
            if self.render.dialect.folds(messages):
                warnings.append(
                    "The chat template has no system role, so that text goes before the first user message."
                )
            known = self._checked[key] = result, tuple(dict.fromkeys(warnings))
        for warning in known[1]:
            warn_once(warning)
        return known[0]

    def _probe_conversation(self, shapes: tuple[Shape, ...]) -> list[Message]:
        probe = probes.conversation(shapes)
        for index, shape in enumerate(shapes):
            if shape.inline and self.channel:
                inline = self.channel.opening + probe[index].reasoning + self.channel.closing
                probe[index] = replace(probe[index], inline=inline)
        return probe

    def _check_prompt(self, render: Renderer, probe: list[Message], tools: Any, warn: Warn) -> Renderer:
        check_context(render, render(probe, tools, prompt=True), probe, tools, warn)
        if self.text is None:
            warn(f"Sampling will stop only on eos. {self.refusals['chat']}")
        return render

    def _check_transcript(self, render: Renderer, probe: list[Message], tools: Any, warn: Warn) -> Renderer:
        self._require_text_ending()
        render = self._in_thinking_mode(render, probe, warn)
        check_transcript(render, probe, tools, warn)
        return render

    def _check_turns(self, render: Renderer, probe: list[Message], tools: Any, warn: Warn) -> TurnCutter:
        cutter = self.cutter(self._in_thinking_mode(render, probe, warn))
        for index, turn in _checked_turns(cutter, probe, tools, warn):
            if turn.spliced:
                warn(
                    "The chat template writes some turns differently from the prompt that precedes them. Those are "
                    "trained after their real prompt, in the form that the template gives a first answer."
                )
            if not self.channel or not self.channel.is_open(turn.prompt):
                continue
            if self.channel.assumed:
                warn(f"The chat template never closes its reasoning block. Assuming {self.channel.closer!r}.")
            if not probe[index].reasoning:
                warn(
                    "The chat template opens a reasoning block, and some answers have no reasoning. They are trained "
                    "with an empty block, which teaches the model to skip thinking."
                )
        return cutter

    def _check_bridge(self, render: Renderer, probe: list[Message], tools: Any, warn: Warn, index: int) -> Bridger:
        bridger = Bridger(render, self._require_text_ending(), self.call, re.compile(longest_of(self.terminators)))
        check_bridge(bridger, probe, index, tools)
        return bridger

    def _in_thinking_mode(self, render: Renderer, probe: list[Message], warn: Warn) -> Renderer:
        """Return `render` with the thinking mode that this conversation needs."""
        if not any(probe[index].reasoning for index in trained_turns(probe)):
            return render
        mode = find_mode(render, self.channel)
        for name, value in mode.items():
            warn(mode_notice(name, value))
        return render.with_variables(mode)

    def _find_stops(self) -> None:
        endings = [ending for ending in (self.text, self.call) if ending]
        stops = {ending.stop for ending in endings} | self._given_stops
        self.stops = stops | {e.history for e in endings if e.history and can_stop_on(e.history, self.render, stops)}

    def _check_capabilities(self) -> None:
        for name, shapes in (_TURNS | _BRIDGES).items():
            probe, tools = probes.conversation(shapes), probes.tools() if RESULT in shapes else None
            try:
                if name in _BRIDGES:
                    self._check_bridge(self.render, probe, tools, _ignore, 1)
                else:
                    self._check_turns(self.render, probe, tools, _ignore)
            except InputError as error:
                self.refusals[name] = str(error)
                if name == "tools" and self.call and self.text and self.call.stop != self.text.stop:
                    self._drop_call_stop_if_wrong(probe)

    def _drop_call_stop_if_wrong(self, probe: list[Message]) -> None:
        try:
            check_turn(self.cutter(self.render), probe, 1, None, _ignore)
        except InputError:
            self.call = None
            self._find_stops()


def trained_turns(messages: list[Message]) -> list[int]:
    return [index for index, message in enumerate(messages) if message.role == "assistant" and message.trained]


def mode_notice(name: str, value: bool) -> str:
    return f"Conversations with reasoning are rendered with {name}={value}, which becomes the saved template's default."


def _checked_turns(cutter: TurnCutter, probe: list[Message], tools: Any, warn: Warn) -> Iterator[tuple[int, Turn]]:
    """Check the first turns and the last after all their history, and each other turn after the one before."""
    turns = trained_turns(probe)
    for number, index in enumerate(turns):
        turn = None
        if STRIDE <= number < len(turns) - 1:
            near, shift = window(probe, turns[number - 1], index + 1)
            with suppress(InputError):  # A fault counts only if the whole conversation has it too.
                turn = check_turn(cutter, near, index - shift, tools, warn)
        yield index, turn or check_turn(cutter, probe, index, tools, warn)


def _role_markers(render: Renderer, vocabulary: Vocabulary, stops: Collection[str]) -> set[str]:
    """Return the markers that part one message from the next. They may include those of an empty reasoning block."""

    def markers(text: str) -> list[str]:
        return [match[0] for match in vocabulary.find_markers(text)]

    first, third = sentinel("text", 0), sentinel("text", 2)
    exchange = between(render.probe(USER, ANSWER, USER, prompt=True), first, third)
    # A preamble may quote other markers, and a result may be framed by tags that users write too.
    system = markers(render.probe(SYSTEM, USER).partition(first)[0])[-1:]
    result = markers(between(render.probe(USER, CALL, RESULT, prompt=True), sentinel("value", 1), third))
    tool = [header for stop, header in pairwise(result) if stop in stops][:1]
    return {*markers(exchange), *system, *tool}


def _frame_markers(render: Renderer, vocabulary: Vocabulary, channel: ReasoningBlock | None) -> set[str]:
    """Return the special tokens that the template can write, except those that a model writes within its own turn.

    Those that the tokenizer names, such as its BOS and its image token, are among them.
    """

    def special(text: str) -> set[str]:
        return {match[0] for match in vocabulary.find_markers(text)} & vocabulary.control.keys()

    question, answer = sentinel("text", 0), sentinel("text", 1)
    template, prompt = render.template, render.probe(USER, prompt=True)
    called, answered = render.probe(USER, CALL), render.probe(USER, CALL, RESULT, ANSWER)
    call, calls = between(called, question), between(render.probe(USER, CALL._replace(calls=2)), question)
    result = between(answered, sentinel("value", 1))
    result = result[len(shared_start(result, between(called, sentinel("value", 1)))) :]
    frames = special(result + render.probe(SYSTEM, USER, ANSWER, USER) + render.probe(USER, ANSWER, RESULT))
    mentioned = special("".join(template.sources.values()) + prompt + answered)
    # Reasoning may be framed just as a user's message is, and then its markers part turns too.
    around_question = special(between(render.probe(USER, ANSWER, USER), answer))
    block = special(channel.opening + channel.closing) - around_question if channel else set()
    named = {str(token) for name, token in template.special_tokens.items() if name not in _WITHOUT_STRUCTURE}
    return (frames | (mentioned - special(call + calls))) - block | (named & vocabulary.markers.keys())


def _ignore(warning: str) -> None:
    """Drop a warning, since nobody is warned about a conversation that is only a probe."""
