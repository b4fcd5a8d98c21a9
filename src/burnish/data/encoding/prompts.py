"""Encodes a dataset's prompts, and keeps each beside the row that rewards are given."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from burnish.chat import Chat, unread
from burnish.data.encoding.encode import EncodeSettings, encode_rows
from burnish.data.formats.prompts import PromptFormat
from burnish.data.readers.rows import Row, Rows, TakenRows
from burnish.data.schema.columns import Messages, fold, reward_columns
from burnish.data.schema.recognition import FileSchemas
from burnish.data.schema.visuals import MEDIA_COLUMNS
from burnish.data.store.examples import Examples
from burnish.sequence import IntArray, Media, Prompt


@dataclass(frozen=True, eq=False)
class PromptRow:
    """A prompt as the user wrote it and as ids, with the columns that rewards receive."""

    label: str
    prompt: str | Messages
    tokens: IntArray
    columns: dict[str, Any]
    options: Row = field(default_factory=dict)  # for the chat template
    media: tuple[Media, ...] = ()

    @property
    def served(self) -> Prompt:
        """What the model is given."""
        return Prompt(self.tokens, self.media)


class Prompts:
    """A dataset's prompts. All but the tokens is read afresh, so it can be any object and edits to it never last."""

    def __init__(self, rows: Rows, schemas: FileSchemas, examples: Examples) -> None:
        self._rows, self._schemas, self.examples = rows, schemas, examples
        self.row_numbers = examples.row_numbers  # of each prompt, since rows may have been dropped
        self.columns = examples.columns  # every name that any row has; each PromptRow holds them all

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> PromptRow:
        number = int(self.row_numbers[index])
        row, label, sequence = self._rows[number], self._rows.label(number), self.examples[index][0]
        with self._rows.blame(number), unread.collecting():  # the report has the names
            values = self._schemas[self._rows.part_of(number)].read(row)
        columns = dict.fromkeys(self.columns) | values["columns"]
        return PromptRow(label, values["prompt"], sequence.tokens, columns, values["options"], sequence.media)

    def __iter__(self) -> Iterator[PromptRow]:
        return (self[index] for index in range(len(self)))


def encode_prompts(
    rows: Rows, chat: Chat, settings: EncodeSettings | None = None, format: PromptFormat | None = None
) -> Prompts:
    """Encode the prompt of every row.

    The rows of a stream stay in memory, and so do those that a transform might make differently a second time, since
    rewards would otherwise get the columns of another prompt. Images are too large to keep, and `MediaRows` refuses a
    row with them whose tokens change.
    """
    format, settings, taken = format or PromptFormat(), settings or EncodeSettings(), TakenRows()
    schemas = format.file_schemas(rows, chat, settings.media_loader)
    keeps = rows.is_stream or (rows.is_transformed and MEDIA_COLUMNS.isdisjoint(map(fold, rows.first())))
    examples = encode_rows(rows, chat, format, settings, on_chunk=taken.keep if keeps else None)
    return Prompts(taken if keeps else rows, schemas, examples)


def read_prompt(rows: Rows, index: int, schemas: FileSchemas, chat: Chat) -> PromptRow:
    """Return the prompt of a row that `AnsweredFormat` has read."""
    row = rows[index]
    with rows.blame(index), unread.collecting():
        values = schemas[rows.part_of(index)].read(row)
        prompt = values["messages"][:-1] if "messages" in values else values["prompt"]
        served = chat.prompt(prompt, **values["options"])
    return PromptRow(rows.label(index), prompt, served.tokens, reward_columns(row), values["options"], served.media)
