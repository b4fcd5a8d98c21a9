"""Rows for preference methods: a chosen and a rejected completion of one prompt."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from burnish.chat import Chat
from burnish.data.encoding import Encoded, encode_rows
from burnish.data.layouts import Layout, Messages, as_text_or_messages, recognise, template_options
from burnish.data.limits import Limits
from burnish.data.report import Finding, Report
from burnish.data.rows import Row, Rows
from burnish.data.store import Examples
from burnish.errors import InputError
from burnish.sequence import Sequence, Unit

_SIDES = ("chosen", "rejected")
_LAYOUTS = (Layout(("prompt", *_SIDES)), Layout(_SIDES))


@dataclass(frozen=True)
class PreferenceFormat(Limits):
    """Each side, with its prompt, is cut to `max_length`."""


def encode_preferences(rows: Rows, chat: Chat, format: PreferenceFormat) -> Examples:
    """A (chosen, rejected) pair for every row that has a token to score on both sides. The counts are logged."""
    layout = recognise(rows, _LAYOUTS)
    encode = partial(_encode, layout=layout, chat=chat, format=format)
    return encode_rows(rows, encode, Report(layout.name, format.max_length))


def _encode(row: Row, *, layout: Layout, chat: Chat, format: PreferenceFormat) -> Encoded:
    prompt, sides = _prompt_and_sides(layout.read(row))
    if isinstance(prompt, str):
        whole = _text_pair(prompt, sides, chat)
    else:
        whole = tuple(_one_sequence(name, prompt, side, row, chat) for name, side in zip(_SIDES, sides, strict=True))
    kept = tuple(map(format.cut, whole))
    if not all(len(sequence.at) for sequence in kept):
        return Encoded.compare(whole, ())
    encoded = Encoded.compare(whole, kept)
    if not _identical(kept):
        return encoded
    return Encoded(kept, (*encoded.findings, Finding.IDENTICAL if _identical(whole) else Finding.IDENTICAL_AFTER_CUT))


def _prompt_and_sides(values: Row) -> tuple[Any, list[Any]]:
    """All three as strings, or all three as messages."""
    values = {name: as_text_or_messages(value, name) for name, value in values.items()}
    prompt, sides = values.get("prompt"), [values[name] for name in _SIDES]
    if isinstance(prompt, str) and all(isinstance(side, list) for side in sides):
        # Many datasets keep a plain copy of the question beside two whole conversations.
        are_answers = all(side[0]["role"] == "assistant" for side in sides)
        prompt = [{"role": "user", "content": prompt}] if are_answers else None
    if len({type(value) for value in (prompt, *sides) if value is not None}) > 1:
        raise InputError("the prompt, `chosen` and `rejected` must all be strings, or all be lists of messages.")
    if prompt is None:
        length = _prompt_length(*sides)
        prompt, sides = sides[0][:length], [side[length:] for side in sides]
    if not prompt:
        raise InputError("the prompt is empty. Give a `prompt`, or start `chosen` and `rejected` with the same one.")
    return prompt, sides


def _prompt_length(chosen: str | Messages, rejected: str | Messages) -> int:
    """How many characters or messages the sides share, leaving each at least one of its own."""
    for index, (ours, theirs) in enumerate(zip(chosen, rejected, strict=False)):
        if ours != theirs:
            return index - 1 if index and chosen[index - 1] == " " else index  # a space starts the next word's token
    return max(min(len(chosen), len(rejected)) - 1, 0)


def _text_pair(prompt: str, sides: list[str], chat: Chat) -> Unit:
    """The prompt's last token may merge into one side alone. Both are then scored from there, to stay comparable."""
    sequences = [chat.continuation(prompt, side) for side in sides]
    start = min(sequence.at.min(initial=len(sequence.tokens)) for sequence in sequences) + 1
    return tuple(Sequence.from_mask(side.tokens, np.arange(len(side.tokens)) >= start) for side in sequences)


def _one_sequence(name: str, prompt: Messages, side: Messages, row: Row, chat: Chat) -> Sequence:
    sequences = chat.sequences(prompt + side, start=len(prompt), **template_options(row))
    if not sequences:
        raise InputError(f"{name!r} has no assistant turn to score after the prompt. Add one, or remove the row.")
    if len(sequences) > 1:
        raise InputError(
            f"the chat template rewrites earlier turns, so {name!r} makes {len(sequences)} sequences where a pair "
            "needs one. Give each side a single assistant turn."
        )
    return sequences[0]


def _identical(pair: Unit) -> bool:
    return np.array_equal(pair[0].tokens, pair[1].tokens)
