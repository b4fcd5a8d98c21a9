"""Rows for online methods: a prompt to sample from, the columns that rewards receive, and a teacher's prompt."""

import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, Self

from burnish.chat import Chat, unread
from burnish.chat.messages import read_messages, read_visual
from burnish.data.encoding.encode import EncodeSettings, encode_rows
from burnish.data.formats.base import Encoded, Format
from burnish.data.formats.file_schemas import FileSchemas
from burnish.data.formats.supervised import SupervisedFormat
from burnish.data.formats.tokenized import tokenized_documents
from burnish.data.readers.rows import Row, Rows, TakenRows
from burnish.data.schema.canonical import tokenized
from burnish.data.schema.columns import Columns, Messages, column, fold
from burnish.data.schema.conversations import as_text_or_messages
from burnish.data.schema.row_schemas import RowSchema, Use
from burnish.data.schema.tools import ToolSchemas
from burnish.data.schema.visuals import MEDIA_COLUMNS
from burnish.data.store.examples import Examples
from burnish.errors import InputError
from burnish.sequence import IntArray, Media, Prompt, Sequence


@dataclass(frozen=True)
class PromptFormat(Format):
    """One sequence without targets."""

    max_length: int | None = None
    truncation_mode: str = "keep_end"

    use: ClassVar[Use] = Use.PROMPTS

    def encode(self, row: Row, layout: RowSchema, chat: Chat) -> Encoded:
        values = layout.read(row)
        prompt = values["prompt"]
        said = prompt if isinstance(prompt, str) else any(m.get("content") or m.get("tool_calls") for m in prompt)
        if not (said or (self.offer and self.offer.extends_prompts)):
            raise InputError("the prompt is empty. Fill it in or remove the row.")
        names = tuple(name for name in values["columns"] if isinstance(name, str))
        whole = Sequence.from_completion(chat.prompt(prompt, **values["options"]), [])
        return replace(Encoded.compare((whole,), (self.cut(whole),)), columns=names)

    def offering(self, offer: ToolSchemas) -> Self:
        """No prompt is cut, since it would lose its start, and the tools with it."""
        return replace(self, offer=offer, max_length=None)

    def check_length(self, length: int, max_positions: int) -> None:
        if length >= max_positions:  # one position is for a sampled token
            raise InputError(
                f"the prompt has {length} tokens, and the model has room for {max_positions - 1}. "
                "Shorten it or remove the row."
            )


@dataclass(frozen=True, kw_only=True)
class ContextFormat(PromptFormat):
    """The student's prompt, then the teacher's: `template`, filled with the prompt and `privileged_context`."""

    template: str
    reserved: int | None  # tokens that a completion may have, which the teacher reads too

    def encode(self, row: Row, layout: RowSchema, chat: Chat) -> Encoded:
        encoded, values = super().encode(row, layout, chat), layout.read(row)
        if (context := privileged_context(row)) is None:
            raise InputError("'privileged_context' is missing or blank. Give what only the teacher is to see.")
        shown = reworded(chat, values["prompt"], values["options"], self.template, {"privileged_context": context})
        return replace(encoded, sequences=(*encoded.sequences, Sequence.from_completion(shown, [])))

    def check_length(self, length: int, max_positions: int) -> None:
        super().check_length(length, max_positions)
        if self.reserved is None or length + self.reserved > max_positions:
            raise InputError(
                f"the teacher's prompt has {length} tokens, and the model has {max_positions} positions. "
                f"Shorten it, or set max_completion_length to {max_positions - length} or less."
            )


@dataclass(frozen=True)
class AnsweredFormat(SupervisedFormat):
    """A prompt that could be sampled after, and as targets the dataset's answer to it: of `messages`, the last."""

    def layout(self, rows: Rows, chat: Chat) -> RowSchema:
        return replace(super().layout(rows, chat), offer=self.offer)

    def encode(self, row: Row, layout: RowSchema, chat: Chat) -> Encoded:
        values = layout.read(row)
        if "messages" in values:
            prompt, completion = values["messages"][:-1], values["messages"][-1:]
        elif "completion" in values:
            prompt, completion = values["prompt"], values["completion"]
        else:
            raise InputError(f"the layout {layout.name} has no prompt. Give `messages`, or `prompt` and `completion`.")
        if isinstance(prompt, str):
            return self.cut_each((chat.continuation(prompt, completion),))
        if not prompt or completion[0]["role"] != "assistant":
            raise InputError("it must be a prompt and then the assistant's answer. Add what is missing, or remove it.")
        return self.cut_each(tuple(chat.sequences(prompt + completion, start=len(prompt), **values["options"])))


def privileged_context(columns: Mapping[str, Any]) -> str | None:
    """That column as text, with a line for each message. None if it is missing or blank."""
    if not (value := column(columns, "privileged_context")):
        return None
    value = as_text_or_messages(value, "privileged_context")
    if not isinstance(value, str) and any(message.visuals for message in read_messages(value, str)):
        raise InputError("'privileged_context' has an image or a video, and can hold only text. Remove that.")
    text = value if isinstance(value, str) else "\n".join(map(_text, value))
    return text if text.strip() else None


def reworded(chat: Chat, prompt: str | Messages, options: Row, template: str, fields: Mapping[str, str]) -> Prompt:
    """A prompt whose text, or last user turn, is put into `template` as {prompt} beside `fields`."""
    if isinstance(prompt, str):
        return Prompt(chat.fill_template(template, prompt, fields))
    index = last_user_turn(prompt)
    turn = prompt[index] | {"content": _reworded_content(prompt[index], template, fields)}
    return chat.prompt([*prompt[:index], turn, *prompt[index + 1 :]], **options)


def _reworded_content(message: Mapping[str, Any], template: str, fields: Mapping[str, str]) -> str | list[Any]:
    """Images and videos keep their places in the text. They are shown once, even if the template has no {prompt}."""
    parts = message["content"] if isinstance(message.get("content"), list) else []
    if not (visuals := [part for part in parts if read_visual(part)]):
        return template.format(prompt=_text(message), **fields)
    mark = uuid.uuid4().hex
    before, found, after = template.format(prompt=mark, **fields).partition(mark)
    if not found:
        return [*visuals, {"type": "text", "text": before}]
    text = _text({"role": "user", "content": [part for part in parts if not read_visual(part)]})
    return [{"type": "text", "text": before}, *parts, {"type": "text", "text": after.replace(mark, text)}]


def last_user_turn(messages: Messages) -> int:
    if not (turns := [index for index, message in enumerate(messages) if message["role"] == "user"]):
        raise InputError("the prompt has no user turn, which is where the teacher is shown more. Add one.")
    return turns[-1]


def _text(message: Mapping[str, Any]) -> str:
    return read_messages([message], escape=str)[0].content


@dataclass(frozen=True, eq=False)
class PromptRow:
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
    """Only tokens are stored. The rest is read afresh, so it can be any object, and a reward's edits never last."""

    def __init__(self, rows: Rows, layouts: FileSchemas, examples: Examples) -> None:
        self._rows, self._layouts, self.examples = rows, layouts, examples
        self.row_numbers = examples.row_numbers  # of each prompt, since rows may have been dropped
        self.columns = examples.columns  # every name that any row has; each PromptRow holds them all

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> PromptRow:
        number = int(self.row_numbers[index])
        row, label, sequence = self._rows[number], self._rows.label(number), self.examples[index][0]
        with self._rows.blame(number), unread.collecting():  # the report has the names
            values = self._layouts.of_row(self._rows, number).read(row)
        columns = dict.fromkeys(self.columns) | values["columns"]
        return PromptRow(label, values["prompt"], sequence.tokens, columns, values["options"], sequence.media)

    def __iter__(self) -> Iterator[PromptRow]:
        return (self[index] for index in range(len(self)))


def unanswered(rows: Rows, index: int, layouts: FileSchemas, chat: Chat) -> PromptRow:
    """The prompt of a row that `AnsweredFormat` has read."""
    row = rows[index]
    with rows.blame(index), unread.collecting():
        values = layouts.of_row(rows, index).read(row)
        prompt = values["messages"][:-1] if "messages" in values else values["prompt"]
        served = chat.prompt(prompt, **values["options"])
    columns = {name: value for name, value in row.items() if fold(name) not in ("prompt", "completion")}
    return PromptRow(rows.label(index), prompt, served.tokens, columns, values["options"], served.media)


def encode_prompts(
    rows: Rows, chat: Chat, effort: EncodeSettings | None = None, format: PromptFormat | None = None
) -> Prompts:
    """The rows of a stream stay in memory, and so do those that a transform might make differently a second time.

    Rewards would otherwise get the columns of another prompt than the one that was encoded. Images are too large to
    keep, and `Originals` refuses a row with them whose tokens change.
    """
    format, effort, taken = format or PromptFormat(), effort or EncodeSettings(), TakenRows()
    layouts = FileSchemas(rows, chat, format, effort.finder)
    keeps = rows.is_stream or (rows.is_transformed and MEDIA_COLUMNS.isdisjoint(map(fold, rows.first())))
    examples = encode_rows(rows, chat, format, effort, on_chunk=taken.keep if keeps else None)
    return Prompts(taken if keeps else rows, layouts, examples)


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
