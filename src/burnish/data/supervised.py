"""Rows for supervised fine-tuning: which layouts there are, and which tokens of each are trained."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from burnish.chat import Chat
from burnish.data.encoding import Encoded, encode_rows
from burnish.data.layouts import (
    Layout,
    answer_text,
    as_messages,
    as_text,
    as_text_or_messages,
    column,
    question_prompt,
    recognise,
    template_options,
)
from burnish.data.limits import Limits
from burnish.data.report import Report
from burnish.data.rows import Row, Rows
from burnish.data.store import Examples
from burnish.data.tokenized import tokenized_sequence
from burnish.errors import InputError
from burnish.sequence import Sequence


@dataclass(frozen=True)
class SupervisedFormat(Limits):
    completion_only_loss: bool | None = None  # None: on for rows that have a completion
    assistant_only_loss: bool = False
    text_field: str = "text"
    formatting_func: Callable[[Row], str] | None = None


def encode_supervised(rows: Rows, chat: Chat, format: SupervisedFormat) -> Examples:
    """The sequences of every row that has a token to train. What was cut or dropped is logged."""
    layout = _layout(rows, chat, format)
    report = Report(layout.name or "formatting_func", format.max_length)
    return encode_rows(rows, partial(_encode, layout=layout, chat=chat, format=format), report)


def _layout(rows: Rows, chat: Chat, format: SupervisedFormat) -> Layout:
    if format.formatting_func is not None:
        if column(rows[0], "input_ids") is not None:
            raise InputError("formatting_func cannot apply to rows with `input_ids`. Remove one of the two.")
        return Layout(())
    if format.text_field != "text":
        named = Layout((format.text_field,), _named_text)
        return recognise(rows, [named], "Set dataset_text_field to one of the columns found.")
    layouts = [
        Layout(("input_ids",)),
        Layout(("prompt", "completion")),
        Layout(("messages",)),
        Layout(("text",)),
        Layout(("question", "answer"), partial(_question_and_answer, as_chat=chat.has_template)),
    ]
    return recognise(rows, layouts, "Rename the columns, or set dataset_text_field or formatting_func.")


def _named_text(values: Row) -> Row:
    [(name, value)] = values.items()
    return {"text" if isinstance(as_text_or_messages(value, name), str) else "messages": value}


def _question_and_answer(values: Row, *, as_chat: bool) -> Row:
    answer = answer_text(values["answer"])
    return {
        "prompt": question_prompt(values["question"], as_chat=as_chat),
        "completion": [{"role": "assistant", "content": answer}] if as_chat else answer,
    }


def _encode(row: Row, *, layout: Layout, chat: Chat, format: SupervisedFormat) -> Encoded:
    whole = tuple(_sequences(row, layout.read(row), chat, format))
    return Encoded.compare(whole, tuple(sequence for sequence in map(format.cut, whole) if len(sequence.at)))


def _sequences(row: Row, values: Row, chat: Chat, format: SupervisedFormat) -> list[Sequence]:
    completion_only, assistant_only = format.completion_only_loss, format.assistant_only_loss
    if "input_ids" in values:
        size = chat.vocab_size
        return [tokenized_sequence(row, size, completion_only=completion_only, assistant_only=assistant_only)]
    if "completion" in values:
        return _prompt_and_completion(row, values, chat, format)
    if completion_only:
        raise InputError(
            "completion_only_loss=True needs `prompt` and `completion`, and no formatting_func. "
            "Leave it unset; for `messages`, assistant_only_loss=True trains the answers alone."
        )
    if "messages" in values:
        return _conversation(row, as_messages(values["messages"], "messages"), chat, 0 if assistant_only else None)
    _refuse_assistant_only(format)
    if format.formatting_func is not None:
        return [chat.text(_formatted(row, format.formatting_func))]
    return [chat.text(as_text(values["text"], "text"))]


def _prompt_and_completion(row: Row, values: Row, chat: Chat, format: SupervisedFormat) -> list[Sequence]:
    prompt, completion = (as_text_or_messages(values[name], name) for name in ("prompt", "completion"))
    completion_only = format.completion_only_loss is not False
    if isinstance(prompt, list) and isinstance(completion, list):
        start = len(prompt) if completion_only else 0 if format.assistant_only_loss else None
        return _conversation(row, prompt + completion, chat, start)
    if not (isinstance(prompt, str) and isinstance(completion, str)):
        raise InputError("`prompt` and `completion` must both be strings, or both be lists of messages.")
    _refuse_assistant_only(format)
    sequence = chat.continuation(prompt, completion)
    return [sequence if completion_only else Sequence.from_mask(sequence.tokens, np.ones_like(sequence.tokens))]


def _conversation(row: Row, messages: list[dict[str, Any]], chat: Chat, start: int | None) -> list[Sequence]:
    """Train the assistant's turns from message `start` on, or with None the whole transcript."""
    if start is None:
        return [chat.transcript(messages, **template_options(row))]
    if not any(message["role"] == "assistant" for message in messages[start:]):
        where = "the completion" if start else "the conversation"
        raise InputError(f"{where} has no assistant turn to train. Add one, or remove the row.")
    return chat.sequences(messages, start=start, **template_options(row))


def _formatted(row: Row, formatting_func: Callable[[Row], str]) -> str:
    try:
        text = formatting_func(row)
    except Exception as error:
        raise InputError(f"formatting_func raised {type(error).__name__}: {error}") from error
    if not isinstance(text, str):
        raise InputError(f"formatting_func must turn one row into one string, not {type(text).__name__}.")
    return text


def _refuse_assistant_only(format: SupervisedFormat) -> None:
    if format.assistant_only_loss:
        raise InputError("assistant_only_loss=True needs messages, and this row is plain text. Leave it unset.")
