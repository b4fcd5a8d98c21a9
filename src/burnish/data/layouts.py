"""What a row's columns mean. Nothing here knows about files or tokens.

A layout is a set of columns, and a function that respells them as the columns that the encoders read. The first row
chooses the layout for the whole dataset, so a later row that lacks a column is an error and never something else.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from burnish.data.rows import Row, Rows
from burnish.errors import InputError

Messages = list[dict[str, Any]]


@dataclass(frozen=True)
class Layout:
    columns: tuple[str, ...]
    convert: Callable[[Row], Row] | None = None  # None where the columns are already those that an encoder reads

    @property
    def name(self) -> str:
        return " + ".join(self.columns)

    def read(self, row: Row) -> Row:
        """This layout's columns of `row`, in their canonical spelling."""
        for name in ("image", "images"):
            if (images := column(row, name)) is not None and (not isinstance(images, list) or images):
                raise InputError(f"the column {name!r} holds images, which are not supported yet. Remove it.")
        values = {name: column(row, name) for name in self.columns}
        for name, value in values.items():
            if value is None:
                raise InputError(f"{name!r} is missing or null. Every row needs the first row's layout, {self.name}.")
        return self.convert(values) if self.convert else values


def recognise(rows: Rows, layouts: Sequence[Layout], remedy: str = "Rename the columns.") -> Layout:
    """The first of `layouts` whose columns the first row has."""
    first = rows[0]
    for layout in layouts:
        if all(column(first, name) is not None for name in layout.columns):
            return layout
    found = ", ".join(f"{name} (null)" if value is None else str(name) for name, value in first.items())
    known = "; ".join(layout.name for layout in layouts)
    raise InputError(f"In {rows.label(0)}: found the columns [{found}]. The layouts known are: {known}. {remedy}")


def column(row: Mapping[str, Any], name: str) -> Any:
    """The value under `name` in any letter case, or None. The exact spelling comes first."""
    if row.get(name) is not None:
        return row[name]
    name = name.lower()
    return next((value for key, value in row.items() if str(key).lower() == name and value is not None), None)


def as_text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise InputError(f"{name!r} must be a string, not {type(value).__name__}.")
    return value


def as_messages(value: Any, name: str) -> Messages:
    """Messages with `role` and `content` under those names, and roles in lower case."""
    if not isinstance(value, list | tuple) or not value:
        raise InputError(f'{name!r} must be a list of one or more messages, each {{"role": ..., "content": ...}}.')
    messages = []
    for number, message in enumerate(value):
        keys = {str(key).lower(): item for key, item in message.items()} if isinstance(message, Mapping) else {}
        if not isinstance(keys.get("role"), str):
            raise InputError(f'message {number} of {name!r} has no role. Write {{"role": ..., "content": ...}}.')
        others = {key: item for key, item in message.items() if str(key).lower() not in ("role", "content")}
        content = {"content": keys["content"]} if "content" in keys else {}
        messages.append({"role": keys["role"].lower(), **content, **others})
    return messages


def as_text_or_messages(value: Any, name: str) -> str | Messages:
    if not isinstance(value, str | list | tuple):
        raise InputError(f"{name!r} must be a string or a list of messages, not {type(value).__name__}.")
    return value if isinstance(value, str) else as_messages(value, name)


def template_options(row: Row) -> dict[str, Any]:
    """A row's `tools` and `chat_template_kwargs`, as keywords of `Chat`'s methods."""
    return {
        "tools": _json_column(row, "tools", list) or None,
        "template_kwargs": _json_column(row, "chat_template_kwargs", dict) or None,
    }


def question_prompt(question: Any, *, as_chat: bool) -> str | Messages:
    """A question as a user's turn, or as a line of its own for a model without a chat template."""
    if not as_text(question, "question").strip():
        raise InputError("the question is empty. Fill it in or remove the row.")
    return [{"role": "user", "content": question}] if as_chat else question.removesuffix("\n") + "\n"


def answer_text(answer: Any) -> str:
    return str(answer) if isinstance(answer, int | float) else as_text(answer, "answer")


def _json_column(row: Row, name: str, kind: type) -> Any:
    value = column(row, name)
    if isinstance(value, str):
        try:
            value = json.loads(value) if value.strip() else None
        except json.JSONDecodeError as error:
            raise InputError(f"{name!r} is a string that is not JSON ({error.msg}).") from error
    if value is not None and not isinstance(value, kind):
        raise InputError(f"{name!r} must be a {kind.__name__}, or one as a JSON string, not {type(value).__name__}.")
    return value


COLUMN_NAMES = frozenset(("text", "messages", "prompt"))
