"""Prompts that may already hold token ids, as TRL's PPO takes them."""

from dataclasses import dataclass
from functools import partial

from burnish.chat import Chat
from burnish.data.canonical import tokenized
from burnish.data.columns import Columns, fold
from burnish.data.formats import Encoded
from burnish.data.layouts import RowSchema
from burnish.data.prompts import PromptFormat
from burnish.data.rows import Row, Rows
from burnish.data.tokenized import tokenized_documents
from burnish.errors import InputError
from burnish.sequence import Sequence


@dataclass(frozen=True)
class TokenPromptFormat(PromptFormat):
    """`input_ids` are sampled from as they are, and rewards get their text. Other rows are read as any prompt is."""

    def layout(self, rows: Rows, chat: Chat) -> RowSchema:
        if "input_ids" in Columns(rows.first()):
            return RowSchema(("input_ids",), partial(_read, chat), offer=self.offer)
        return super().layout(rows, chat)

    def encode(self, row: Row, layout: RowSchema, chat: Chat) -> Encoded:
        if layout.columns != ("input_ids",):
            return super().encode(row, layout, chat)
        values = layout.read(row)
        names = tuple(name for name in values["columns"] if isinstance(name, str))
        return Encoded((values["sequence"],), columns=names)


def _read(chat: Chat, row: Columns, names: tuple[str, ...], as_chat: bool) -> Row:
    ids = tokenized(row, names, as_chat)
    (tokens, _), *others = tokenized_documents(ids, chat.vocab_size, completion_only=False, assistant_only=False)
    if others:
        raise InputError("`seq_lengths` or `position_ids` mark a packed row. Give each prompt its own row.")
    if not len(tokens):
        raise InputError("the prompt is empty. Fill it in or remove the row.")
    return {
        "sequence": Sequence.from_completion(tokens, []),
        "prompt": chat.decode(tokens, verbatim=True),
        "columns": {name: value for name, value in row.row.items() if fold(name) not in ("prompt", "completion")},
    }
