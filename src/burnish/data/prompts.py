"""Rows for online methods: a prompt to sample from, and the columns that rewards receive."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from burnish.chat import Chat
from burnish.data.columns import Messages
from burnish.data.encoding import Effort, encode_rows
from burnish.data.formats import Encoded, Format
from burnish.data.layouts import Layout, Use
from burnish.data.rows import Chunk, ListRows, Row, Rows
from burnish.data.store import Examples
from burnish.errors import InputError
from burnish.sequence import IntArray, Sequence

_NOTHING = np.zeros(0, dtype=np.int64)


@dataclass(frozen=True)
class PromptFormat(Format):
    """One sequence without targets. A prompt is never cut or dropped, so examples are numbered as their rows are."""

    max_length: int | None = field(default=None, init=False)

    use: ClassVar[Use] = Use.PROMPTS

    def encode(self, row: Row, layout: Layout, chat: Chat) -> Encoded:
        values = layout.read(row)
        prompt = values["prompt"]
        if not (prompt if isinstance(prompt, str) else any(m.get("content") or m.get("tool_calls") for m in prompt)):
            raise InputError("the prompt is empty. Fill it in or remove the row.")
        tokens = chat.prompt(prompt, **values["options"]).tokens
        names = tuple(name for name in values["columns"] if isinstance(name, str))
        return Encoded((Sequence(tokens, _NOTHING, _NOTHING),), columns=names)

    def check_length(self, length: int, max_positions: int) -> None:
        if length >= max_positions:  # one position is for a sampled token
            raise InputError(
                f"the prompt has {length} tokens, and the model has room for {max_positions - 1}. "
                "Shorten it or remove the row."
            )


@dataclass(frozen=True, eq=False)
class PromptRow:
    label: str
    prompt: str | Messages
    tokens: IntArray
    columns: dict[str, Any]


class Prompts:
    """Only tokens are stored. The rest is read afresh, so it can be any object, and a reward's edits never last."""

    def __init__(self, rows: Rows, layout: Layout, examples: Examples) -> None:
        self._rows, self._layout, self.examples = rows, layout, examples
        self.columns = examples.columns  # every name that any row has; each PromptRow holds them all

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> PromptRow:
        index = range(len(self))[index]
        values, [sequence] = self._layout.read(self._rows[index]), self.examples[index]
        columns = dict.fromkeys(self.columns) | values["columns"]
        return PromptRow(self._rows.label(index), values["prompt"], sequence.tokens, columns)

    def __iter__(self) -> Iterator[PromptRow]:
        return (self[index] for index in range(len(self)))


def encode_prompts(rows: Rows, chat: Chat, effort: Effort | None = None) -> Prompts:
    """A stream cannot be read by row number, so the rows that were taken from one stay in memory."""
    format, taken = PromptFormat(), list[Chunk]()
    layout = format.layout(rows, chat)
    examples = encode_rows(rows, chat, format, effort, on_chunk=taken.append if rows.is_stream else None)
    if rows.is_stream:
        rows = ListRows([row for chunk in taken for row in chunk])
    return Prompts(rows, layout, examples)
