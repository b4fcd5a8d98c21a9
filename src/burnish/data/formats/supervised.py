"""Encodes rows for supervised fine-tuning, and decides which tokens of each are trained."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import ClassVar

import numpy as np

from burnish.chat import Chat
from burnish.data.formats.base import Encoded, Format
from burnish.data.formats.tokenized import from_labels, tokenized_documents
from burnish.data.readers.rows import Row, Rows
from burnish.data.report import DroppedRowError, Finding
from burnish.data.schema.columns import Columns, Messages, column, fold
from burnish.data.schema.marks import VERDICTS
from burnish.data.schema.recognition import recognise
from burnish.data.schema.row_schemas import RowSchema, Use
from burnish.errors import InputError, UserCodeError
from burnish.sequence import Sequence

_SURVEYED_ROWS = 1000


@dataclass(frozen=True)
class SupervisedFormat(Format):
    """Supervised rows. Each sequence is cut by itself, and a row is kept while one has a token to train."""

    completion_only_loss: bool | None = None  # None: on for rows that have a completion
    assistant_only_loss: bool = False
    text_field: str = "text"
    formatting_func: Callable[[Row], str] | None = None
    prepared: bool = False  # whether the user says that the rows are tokenized
    passes_columns: bool = False  # whether a collator is given the rows' other columns

    use: ClassVar[Use] = Use.SUPERVISED

    @property
    def runs_user_code(self) -> bool:
        return self.formatting_func is not None

    def schema(self, rows: Rows, chat: Chat) -> RowSchema:
        if self.prepared and column(rows.first(), "input_ids") is None:
            raise InputError(
                "skip_prepare_dataset needs rows with `input_ids`, or a data_collator that makes them. "
                "Leave it out to have them tokenized."
            )
        if self.formatting_func is None:
            schema = recognise(rows, self.use, chat, text_field=self.text_field)
            return replace(
                schema, drops_false=not _has_classes(rows), tools=self.tools, passes_columns=self.passes_columns
            )
        if column(rows.first(), "input_ids") is not None:
            raise InputError("formatting_func cannot apply to rows with `input_ids`. Remove one of the two.")
        return RowSchema((), partial(_formatted, self.formatting_func), "formatting_func", tools=self.tools)

    def encode(self, row: Row, schema: RowSchema, chat: Chat) -> Encoded:
        values = schema.read(row)
        encoded = self._encode(_joined(values["segments"], chat) if "segments" in values else values, chat)
        return replace(encoded, columns=tuple(row)) if self.passes_columns else encoded

    def _encode(self, values: Row, chat: Chat) -> Encoded:
        encoded = self.cut_each(whole := tuple(self._read(values, chat)))
        if encoded.findings and encoded.sequences and self._trains_prompt(values):
            is_kept = _cut_keeps_an_answer(self, values, whole[0], chat)
            return encoded if is_kept else Encoded((), (Finding.PROMPT_ALONE,))
        return encoded

    def _trains_prompt(self, values: Row) -> bool:
        return not self.assistant_only_loss and ("completion" not in values or self.completion_only_loss is False)

    def _read(self, values: Row, chat: Chat) -> list[Sequence]:
        completion_only, assistant_only = self.completion_only_loss, self.assistant_only_loss
        if "input_ids" in values:
            documents = tokenized_documents(values, chat.vocab_size, completion_only, assistant_only)
            return [from_labels(*document) for document in documents]
        if "completion" in values:
            return self._prompt_and_completion(values, chat)
        if completion_only:
            raise InputError(
                "completion_only_loss=True needs `prompt` and `completion`, and no formatting_func. "
                "Leave it unset; for `messages`, assistant_only_loss=True trains the answers alone."
            )
        if "messages" in values:
            return _conversation(values["messages"], values["options"], chat, 0 if assistant_only else None)
        self._refuse_assistant_only()
        return [chat.text(values["text"])]

    def _prompt_and_completion(self, values: Row, chat: Chat) -> list[Sequence]:
        prompt, completion = values["prompt"], values["completion"]
        completion_only = self.completion_only_loss is not False
        if isinstance(prompt, list):
            start = len(prompt) if completion_only else 0 if self.assistant_only_loss else None
            return _conversation(prompt + completion, values["options"], chat, start)
        self._refuse_assistant_only()
        sequence = chat.continuation(prompt, completion)
        return [sequence if completion_only else Sequence.from_mask(sequence.tokens, np.ones_like(sequence.tokens))]

    def _refuse_assistant_only(self) -> None:
        if self.assistant_only_loss:
            raise InputError("assistant_only_loss=True needs messages, and this row is plain text. Leave it unset.")


def _cut_keeps_an_answer(format: Format, values: Row, whole: Sequence, chat: Chat) -> bool:
    """Return whether cutting `whole`, the row's one sequence, leaves part of an answer. Plain text is all answer."""
    assert format.max_length is not None
    if "completion" in values and isinstance(values["prompt"], str):
        return bool(len(format.cut(chat.continuation(values["prompt"], values["completion"])).at))
    if "completion" in values:
        messages, start = values["prompt"] + values["completion"], len(values["prompt"])
    else:
        messages, start = values.get("messages", []), 0
    turns = enumerate(messages[start:], start)
    if not (answers := [n for n, message in turns if message["role"] == "assistant" and message.get("weight") != 0]):
        return True
    if format.truncation_mode == "keep_start":
        history = messages[: answers[0]]
        return not history or len(chat.prompt(history, **values["options"]).tokens) < format.max_length
    num_after = len(whole.tokens) - len(chat.transcript(messages[: answers[-1] + 1], **values["options"]).tokens)
    return num_after < format.max_length - 1  # the first token that is kept is no target


def _has_classes(rows: Rows) -> bool:
    if column(rows.first(), "label") is None:
        return False
    surveyed = [rows.first()] if rows.is_stream else islice(rows, _SURVEYED_ROWS)
    labels = (column(row, "label") for row in surveyed)
    return any(label is not None and fold(label) not in ("", *VERDICTS) for label in labels)


def _joined(segments: list[tuple[str, bool]], chat: Chat) -> Row:
    """Tokenize segments as Axolotl does: each by itself, with nothing added."""
    pieces = [(chat.vocabulary.encode(text), label) for text, label in segments]
    mask = [int(label) for ids, label in pieces for _ in ids]
    return {"input_ids": [token for ids, _ in pieces for token in ids], "loss_mask": mask}


def _conversation(messages: Messages, options: Row, chat: Chat, start: int | None) -> list[Sequence]:
    """Train the assistant's turns from message `start` on, or with None the whole transcript."""
    answers = [message for message in messages[start:] if message["role"] == "assistant"]
    if not answers:
        where = "the completion" if start else "the conversation"
        raise InputError(f"{where} has no assistant turn to train. Add one, or remove the row.")
    if start is not None:
        return chat.sequences(messages, start=start, **options)
    if all(answer.get("weight") == 0 for answer in answers):  # the questions alone would be left
        raise DroppedRowError(Finding.NO_TARGET)
    return [chat.transcript(messages, **options)]


def _formatted(formatting_func: Callable[[Row], str], columns: Columns, *_: object) -> Row:
    try:
        text = formatting_func(dict(columns.row))
    except Exception as error:
        raise UserCodeError(f"formatting_func raised {type(error).__name__}: {error}") from error
    if not isinstance(text, str):
        raise InputError(f"formatting_func must turn one row into one string, not {type(text).__name__}.")
    return {"text": text}
