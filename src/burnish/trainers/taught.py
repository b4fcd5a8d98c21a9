"""What a run's rows teach about prompts and stops, which the saved model must then do unasked."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from burnish.chat import Chat
from burnish.data import Examples, Rows
from burnish.data.readers.rows import Row
from burnish.errors import InputError

_LOOKED_AT = 64  # sequences, spread over the data
_COLUMN = "chat_template_kwargs"


def taught_stops(chat: Chat, examples: Examples) -> set[int]:
    """The template's stops if the rows are conversations, and eos if they are plain text."""
    count = len(examples.owners)
    seen = {token for i in range(0, count, count // _LOOKED_AT + 1) for token in _tokens(examples, i)}
    stops = seen & chat.stop_tokens
    return stops | chat.turn_stops if stops & chat.turn_stops else stops | {chat.eos_token_id}


def taught_variables(chat: Chat, rows: Rows, examples: Examples) -> dict[str, Any]:
    """The template's variables that the options did not set: those that reasoning needed, or that every row has."""
    shared: dict[str, Any] = {}
    for index, row in enumerate(() if rows.is_stream else _readable(rows)):
        own = row.get(_COLUMN)
        own = own if isinstance(own, dict) else {}
        shared = {k: v for k, v in own.items() if v is not None and (not index or shared.get(k) == v)}
        if not shared:
            break
    return chat.thinking_mode_in(message for _, message in examples.notices) | shared


def _readable(rows: Rows) -> Iterator[Row]:
    """In order, since reading a file by number would first copy all of it."""
    for chunk in rows.chunks(1):
        with suppress(InputError):  # the row was dropped
            yield from chunk


def _tokens(examples: Examples, index: int) -> list[int]:
    """As they are stored, so that no image is opened."""
    return list(examples._sequence(examples._table[index].tolist()).tokens.tolist())
