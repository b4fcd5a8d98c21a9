"""Finds the bridge: what a template writes between a sampled turn and the next one.

Sampled turns are rendered as stand-ins. What the model wrote therefore never enters the template, and it does not
matter how the template would have rewritten it.
"""

import re
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import takewhile

from burnish.chat import probes
from burnish.chat.dialect import Renderer
from burnish.chat.media import ServedTokens
from burnish.chat.messages import UNNAMED, Call, Message, Tools, call_id, pair_results
from burnish.chat.probes import excerpt, sentinel
from burnish.chat.turns import TurnEnding
from burnish.chat.vocabulary import Vocabulary
from burnish.errors import InputError


@dataclass(frozen=True)
class Bridge:
    """The text that a template writes between a sampled turn and the next generation prompt."""

    closing: str  # what an answer has between its text and its terminator
    terminator: str
    stops: frozenset[str]  # the markers that a model may write for that terminator
    text: str  # all that follows the terminator, through the generation prompt

    def encode(
        self, vocabulary: Vocabulary, serve: Callable[[str], ServedTokens], sampled: list[int], *, cut_off: bool
    ) -> ServedTokens:
        """Return the ids to append to a turn that ends with `sampled`, starting with what it lacks of its ending."""
        terminator = vocabulary.markers[self.terminator]
        # Encoded behind its terminator, the text gets no leading space that a fresh render would not have.
        served = serve(self.terminator + self.text)
        if terminator not in served.ids:
            raise InputError(f"The tokenizer does not encode {self.terminator!r} as one token at the end of a turn.")
        served = served.after(served.ids.index(terminator))
        if not cut_off:
            return served.after(1) if sampled[-1] in map(vocabulary.markers.get, self.stops) else served
        closing = vocabulary.encode_after(self.terminator, vocabulary.encode(self.terminator), self.closing)
        written = max(n for n in range(len(closing) + 1) if n == 0 or sampled[-n:] == closing[:n])
        return ServedTokens(closing[written:]).then(served)


@dataclass(frozen=True)
class Bridger:
    """Finds the bridges of one template."""

    render: Renderer
    text: TurnEnding
    call: TurnEnding | None
    terminator: re.Pattern[str]  # matches any stop, and any form that one takes in history

    def bridge(self, messages: list[Message], index: int, tools: Tools) -> Bridge:
        """Return the bridge from the assistant's turn at `index` to the turn that follows all `messages`."""
        mark = unused_sentinel(messages, tools, self.render.variables)
        turns = [
            _stand_in(messages, i, mark if i == index else sentinel("text", i)) if m.role == "assistant" else m
            for i, m in enumerate(messages[: index + 1])
        ]
        render = self.render(pair_results(turns + messages[index + 1 :]), tools, prompt=True)
        tail, calls = probes.between(render, mark), turns[index].calls
        found = self.terminator.search(tail)
        if render.count(mark) != 1 or not found or (calls and self.call is None):
            fault = "drops" if mark not in render else "does not close"
            what = f"tool call {len(calls)} of" if calls else "the turn of"
            raise InputError(
                f"The chat template {fault} {what} message {index} once it is history, so nothing can be appended. "
                f"With that turn last it writes {excerpt(self.render(turns, tools))}, and with the new messages "
                f"{excerpt(render)}. Set chat_template_path to another template."
            )
        stops = {found[0], *(end.stop for end in (self.text, self.call) if end and end.history == found[0])}
        return Bridge("" if calls else tail[: found.start()], found[0], frozenset(stops), tail[found.end() :])


def _stand_in(messages: list[Message], index: int, mark: str) -> Message:
    """Return a turn that ends with `mark`. It keeps the names and ids of its calls, which a result may repeat.

    A result with no call, such as the complaint about a malformed one, is given a call: templates may insist on it.
    """
    named = [(call.name, call.id) for call in messages[index].calls]
    results = list(takewhile(lambda message: message.role == "tool", messages[index + 1 :]))
    for n, result in enumerate(results[len(named) :], len(named)):
        named.append((result.name or UNNAMED, result.call_id or call_id(index, n)))
    values = [sentinel("value", index, n) for n in range(len(named) - 1)] + [mark]
    calls = tuple(Call(name, {"a": value}, id) for (name, id), value in zip(named, values, strict=False))
    return Message("assistant", "" if calls else mark, calls=calls)


def unused_sentinel(messages: list[Message], tools: Tools, variables: Mapping[str, object]) -> str:
    """Return a sentinel that the conversation does not hold. Real text could spell any fixed one."""
    typed, mark = repr((messages, tools, variables)), sentinel("turn", 0)
    while mark in typed:
        mark = sentinel("turn", secrets.randbits(48))
    return mark
