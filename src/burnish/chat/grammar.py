"""All that probing has learnt of one template, and which conversations it can be trusted with."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from burnish.chat import probes
from burnish.chat.checks import check_prompt, check_transcript, check_turn
from burnish.chat.dialect import Renderer, find_dialect
from burnish.chat.messages import Message
from burnish.chat.probes import ANSWER, CALL, RESULT, THOUGHT, USER, Shape
from burnish.chat.stops import Ending, can_stop_on, find_call_ending, find_text_ending, text_between_turns
from burnish.chat.thinking import find_channel, find_mode
from burnish.chat.turns import Cutter
from burnish.chat.vocabulary import Vocabulary
from burnish.errors import InputError
from burnish.notices import warn_once

T = TypeVar("T")

_CAPABILITIES = {
    "chat": (USER, ANSWER, USER, ANSWER),
    "tools": (USER, CALL, RESULT, ANSWER),
    "reasoning": (USER, THOUGHT, USER, THOUGHT),
}
_REMEMBERED_SHAPES = 4096


class Grammar:
    """Probes a template once. It raises only if the template cannot render even a plain exchange.

    `refusals` says why a capability (chat, tools or reasoning) failed its check. The same check is run on each shape
    of conversation when it first comes up, so a fault is raised only at those who meet it.
    """

    def __init__(self, render: Renderer, vocabulary: Vocabulary, eos_ids: Collection[int]) -> None:
        self.render = find_dialect(render)
        self.channel = find_channel(self.render)
        self.text: Ending | None = None
        self.call: Ending | None = None
        self.stops: set[str] = set()
        self.refusals: dict[str, str] = {}
        self._eos = {marker for marker, token in vocabulary.markers.items() if token in eos_ids}
        self._checked: dict[Any, Any] = {}
        try:
            self.text = find_text_ending(self.render, vocabulary, self._eos)
        except InputError as error:
            self.refusals = dict.fromkeys(_CAPABILITIES, str(error))
        else:
            self.call = find_call_ending(self.render, vocabulary, self._eos, self.text)
            self._find_stops()
            self._check_capabilities()
        roles = {marker[0] for marker in vocabulary.find_markers(text_between_turns(self.render))}
        self.structural = self.stops | self._eos | roles  # what message text must never turn into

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

    def _once(self, check: Callable[..., T], messages: list[Message], tools: bool, variables: Mapping[str, Any]) -> T:
        shapes = tuple(map(probes.shape_of, messages))
        key = (check.__name__, shapes, tools, repr(variables))
        if key not in self._checked:
            if len(self._checked) >= _REMEMBERED_SHAPES:
                self._checked.clear()
            self._checked[key] = check(
                self.render.given(variables), self._twin(shapes), probes.tools() if tools else None
            )
            if self.render.dialect.folds(messages):
                warn_once("The chat template has no system role, so that text goes before the first user message.")
        return self._checked[key]

    def _twin(self, shapes: tuple[Shape, ...]) -> list[Message]:
        twin = probes.conversation(shapes)
        for index, shape in enumerate(shapes):
            if shape.inline and self.channel:
                inline = self.channel.opening + twin[index].reasoning + self.channel.closing
                twin[index] = replace(twin[index], inline=inline)
        return twin

    def _check_prompt(self, render: Renderer, twin: list[Message], tools: Any) -> Renderer:
        check_prompt(render, twin, tools)
        if self.text is None:
            warn_once(f"Sampling will stop only on eos. {self.refusals['chat']}")
        return render

    def _check_transcript(self, render: Renderer, twin: list[Message], tools: Any) -> Renderer:
        if self.text is None:
            raise InputError(self.refusals["chat"])
        render = self._thinking(render, twin)
        check_transcript(render, twin, tools)
        return render

    def _check_turns(self, render: Renderer, twin: list[Message], tools: Any) -> Cutter:
        cutter = self._cutter(self._thinking(render, twin))
        for index in trained_turns(twin):
            turn = check_turn(cutter, twin, index, tools)
            if turn.spliced:
                warn_once(
                    "The chat template writes some turns differently from the prompt that precedes them. Those are "
                    "trained after their real prompt, in the form that the template gives a first answer."
                )
            if not self.channel or not self.channel.is_open(turn.prompt):
                continue
            if self.channel.assumed:
                warn_once(f"The chat template never closes its reasoning block. Assuming {self.channel.closer!r}.")
            if not twin[index].reasoning:
                warn_once(
                    "The chat template opens a reasoning block, and some answers have no reasoning. They are trained "
                    "with an empty block, which teaches the model to skip thinking."
                )
        return cutter

    def _thinking(self, render: Renderer, twin: list[Message]) -> Renderer:
        """`render` in the mode that this conversation needs."""
        if not any(twin[index].reasoning for index in trained_turns(twin)):
            return render
        mode = find_mode(render, self.channel)
        for name, value in mode.items():
            warn_once(f"Conversations with reasoning are rendered with {name}={value}. Serve the model the same way.")
        return render.given(mode)

    def _cutter(self, render: Renderer) -> Cutter:
        if self.text is None:
            raise InputError(self.refusals["chat"])
        stop = re.compile("|".join(map(re.escape, sorted(self.stops | self._eos, key=len, reverse=True))))
        return Cutter(render, self.channel, self.text, self.call, stop)

    def _find_stops(self) -> None:
        endings = [ending for ending in (self.text, self.call) if ending]
        stops = {ending.stop for ending in endings}
        self.stops = stops | {e.history for e in endings if e.history and can_stop_on(e.history, self.render, stops)}

    def _check_capabilities(self) -> None:
        # Tools go first: a wrong guess at their stop must not stay to cut other turns short.
        for name in ("tools", "chat", "reasoning"):
            twin = probes.conversation(_CAPABILITIES[name])
            mode = find_mode(self.render, self.channel) if name == "reasoning" else {}
            cutter, tools = self._cutter(self.render.given(mode)), probes.tools() if name == "tools" else None
            try:
                for index in trained_turns(twin):
                    check_turn(cutter, twin, index, tools)
            except InputError as error:
                self.refusals[name] = str(error)
                if name == "tools" and self.call and self.text and self.call.stop != self.text.stop:
                    self._keep_call_stop_if_sound(cutter, twin)

    def _keep_call_stop_if_sound(self, cutter: Cutter, twin: list[Message]) -> None:
        try:
            check_turn(cutter, twin, 1, None)
        except InputError:
            self.call = None
            self._find_stops()


def trained_turns(messages: list[Message]) -> list[int]:
    return [index for index, message in enumerate(messages) if message.role == "assistant" and message.trained]
