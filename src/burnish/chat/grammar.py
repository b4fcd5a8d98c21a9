"""All that probing has learnt of one template, and which conversations it can be trusted with."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

from burnish.chat import probes
from burnish.chat.bridges import Bridger
from burnish.chat.checks import Warn, check_bridge, check_prompt, check_transcript, check_turn
from burnish.chat.dialect import Renderer, find_dialect
from burnish.chat.markers import frame_markers, role_markers
from burnish.chat.messages import STRIDE, Message, window
from burnish.chat.probes import ANSWER, CALL, RESULT, THOUGHT, USER, Shape
from burnish.chat.template import THINKING
from burnish.chat.thinking import find_channel, find_mode, given_channel
from burnish.chat.turns import Cutter, Ending, Turn, can_stop_on, find_call_ending, find_text_ending
from burnish.chat.vocabulary import Vocabulary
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


class Grammar:
    """Probes a template once. It raises only if the template cannot render even a plain exchange.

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
            given_channel(self.render, *reasoning_markers) if reasoning_markers else find_channel(self.render)
        )
        self.text: Ending | None = None
        self.call: Ending | None = None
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
        roles = {m for m in role_markers(self.render, vocabulary, self.stops) if not (m in block or THINKING.search(m))}
        self.role_markers = roles - self._eos - {self.render.template.special_tokens.get("bos_token")}
        # What the text of a message must never turn into.
        self.structural = self.stops | self._eos | roles | frame_markers(self.render, vocabulary, self.channel)
        history = {ending.history for ending in (self.text, self.call) if ending and ending.history}
        self.terminators = self.stops | self._eos | history
        self.terminator = _any_of(self.terminators)

    @property
    def history_stops(self) -> set[str]:
        """The stops that stand in for another once a turn is history."""
        return self.stops & {ending.history for ending in (self.text, self.call) if ending}

    def for_prompt(self, messages: list[Message], has_tools: bool, variables: Mapping[str, Any]) -> Renderer:
        """The renderer for a prompt of this shape, with the variables left as a server would leave them."""
        return self._once(self._check_prompt, messages, has_tools, variables)

    def for_transcript(self, messages: list[Message], has_tools: bool, variables: Mapping[str, Any]) -> Renderer:
        """The renderer for a whole conversation of this shape."""
        return self._once(self._check_transcript, messages, has_tools, variables)

    def for_turns(self, messages: list[Message], has_tools: bool, variables: Mapping[str, Any]) -> Cutter:
        """The cutter for the trained turns of a conversation of this shape."""
        return self._once(self._check_turns, messages, has_tools, variables)

    def for_bridge(self, messages: list[Message], index: int, has_tools: bool, variables: Mapping[str, Any]) -> Bridger:
        """The bridger from the turn at `index` to the end of a conversation of this shape."""
        return self._once(self._check_bridge, messages, has_tools, variables, index)

    def cutter(self, render: Renderer) -> Cutter:
        """A cutter that has not been checked on any conversation."""
        if self.text is None:
            raise InputError(self.refusals["chat"])
        return Cutter(render, self.channel, self.text, self.call, _any_of(self.stops | self._eos))

    def _once(
        self, check: Callable[..., T], messages: list[Message], tools: bool, variables: Mapping[str, Any], *more: int
    ) -> T:
        """Run `check` on the twin of `messages`, or recall it. Its warnings are raised for every such conversation."""
        shapes = tuple(map(probes.shape_of, messages))
        key = (check.__name__, shapes, tools, repr(variables), more)
        if (known := self._checked.get(key)) is None:
            if len(self._checked) >= _REMEMBERED_SHAPES:
                self._checked.clear()
            warnings: list[str] = []
            render, twin = self.render.given(variables), self._twin(shapes)
            result = check(render, twin, probes.tools() if tools else None, warnings.append, *more)
            if self.render.dialect.folds(messages):
                warnings.append(
                    "The chat template has no system role, so that text goes before the first user message."
                )
            known = self._checked[key] = result, tuple(dict.fromkeys(warnings))
        for warning in known[1]:
            warn_once(warning)
        return known[0]

    def _twin(self, shapes: tuple[Shape, ...]) -> list[Message]:
        twin = probes.conversation(shapes)
        for index, shape in enumerate(shapes):
            if shape.inline and self.channel:
                inline = self.channel.opening + twin[index].reasoning + self.channel.closing
                twin[index] = replace(twin[index], inline=inline)
        return twin

    def _check_prompt(self, render: Renderer, twin: list[Message], tools: Any, warn: Warn) -> Renderer:
        check_prompt(render, twin, tools, warn)
        if self.text is None:
            warn(f"Sampling will stop only on eos. {self.refusals['chat']}")
        return render

    def _check_transcript(self, render: Renderer, twin: list[Message], tools: Any, warn: Warn) -> Renderer:
        if self.text is None:
            raise InputError(self.refusals["chat"])
        render = self._thinking(render, twin, warn)
        check_transcript(render, twin, tools, warn)
        return render

    def _check_turns(self, render: Renderer, twin: list[Message], tools: Any, warn: Warn) -> Cutter:
        cutter = self.cutter(self._thinking(render, twin, warn))
        for index, turn in _checked_turns(cutter, twin, tools, warn):
            if turn.spliced:
                warn(
                    "The chat template writes some turns differently from the prompt that precedes them. Those are "
                    "trained after their real prompt, in the form that the template gives a first answer."
                )
            if not self.channel or not self.channel.is_open(turn.prompt):
                continue
            if self.channel.assumed:
                warn(f"The chat template never closes its reasoning block. Assuming {self.channel.closer!r}.")
            if not twin[index].reasoning:
                warn(
                    "The chat template opens a reasoning block, and some answers have no reasoning. They are trained "
                    "with an empty block, which teaches the model to skip thinking."
                )
        return cutter

    def _check_bridge(self, render: Renderer, twin: list[Message], tools: Any, warn: Warn, index: int) -> Bridger:
        if self.text is None:
            raise InputError(self.refusals["chat"])
        history = {ending.history for ending in (self.text, self.call) if ending and ending.history}
        bridger = Bridger(render, self.text, self.call, _any_of(self.stops | self._eos | history))
        check_bridge(bridger, twin, index, tools)
        return bridger

    def _thinking(self, render: Renderer, twin: list[Message], warn: Warn) -> Renderer:
        """`render` in the mode that this conversation needs."""
        if not any(twin[index].reasoning for index in trained_turns(twin)):
            return render
        mode = find_mode(render, self.channel)
        for name, value in mode.items():
            warn(mode_notice(name, value))
        return render.given(mode)

    def _find_stops(self) -> None:
        endings = [ending for ending in (self.text, self.call) if ending]
        stops = {ending.stop for ending in endings} | self._given_stops
        self.stops = stops | {e.history for e in endings if e.history and can_stop_on(e.history, self.render, stops)}

    def _check_capabilities(self) -> None:
        for name, shapes in (_TURNS | _BRIDGES).items():
            twin, tools = probes.conversation(shapes), probes.tools() if RESULT in shapes else None
            try:
                if name in _BRIDGES:
                    self._check_bridge(self.render, twin, tools, _ignore, 1)
                else:
                    self._check_turns(self.render, twin, tools, _ignore)
            except InputError as error:
                self.refusals[name] = str(error)
                if name == "tools" and self.call and self.text and self.call.stop != self.text.stop:
                    self._keep_call_stop_if_sound(twin)

    def _keep_call_stop_if_sound(self, twin: list[Message]) -> None:
        try:
            check_turn(self.cutter(self.render), twin, 1, None, _ignore)
        except InputError:
            self.call = None
            self._find_stops()


def _checked_turns(cutter: Cutter, twin: list[Message], tools: Any, warn: Warn) -> Iterator[tuple[int, Turn]]:
    """The first turns and the last are checked after all their history, and the others after the turn before."""
    turns = trained_turns(twin)
    for number, index in enumerate(turns):
        turn = None
        if STRIDE <= number < len(turns) - 1:
            near, shift = window(twin, turns[number - 1], index + 1)
            with suppress(InputError):  # A fault counts only if the whole conversation has it too.
                turn = check_turn(cutter, near, index - shift, tools, warn)
        yield index, turn or check_turn(cutter, twin, index, tools, warn)


def mode_notice(name: str, value: bool) -> str:
    return f"Conversations with reasoning are rendered with {name}={value}, which becomes the saved template's default."


def _any_of(markers: Collection[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(markers, key=len, reverse=True))) or "(?!)")


def _ignore(warning: str) -> None:
    """Nobody is warned about a conversation that is only a probe."""


def trained_turns(messages: list[Message]) -> list[int]:
    return [index for index, message in enumerate(messages) if message.role == "assistant" and message.trained]
