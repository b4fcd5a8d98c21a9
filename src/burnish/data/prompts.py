"""Rows for online methods: a prompt to sample from, and the columns that rewards receive."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from burnish.chat import Chat
from burnish.data.layouts import (
    Layout,
    Messages,
    answer_text,
    as_text_or_messages,
    column,
    question_prompt,
    recognise,
    template_options,
)
from burnish.data.rows import Row, Rows
from burnish.data.store import Ragged
from burnish.errors import InputError
from burnish.sequence import IntArray


@dataclass(frozen=True, eq=False)
class PromptRow:
    label: str
    prompt: str | Messages
    tokens: IntArray
    columns: dict[str, Any]


class Prompts:
    """Encoded prompts. Only tokens are held: the rest is read afresh, so a reward's edits never last."""

    def __init__(self, rows: Rows, layout: Layout, tokens: Ragged, columns: tuple[str, ...]) -> None:
        self._rows, self._layout, self._tokens = rows, layout, tokens
        self.columns = columns  # every name that any row has; each PromptRow holds them all

    def __len__(self) -> int:
        return len(self._tokens)

    def __getitem__(self, index: int) -> PromptRow:
        index = range(len(self))[index]
        prompt, columns = _split(self._rows[index], self._layout)
        return PromptRow(self._rows.label(index), prompt, self._tokens[index], dict.fromkeys(self.columns) | columns)

    def __iter__(self) -> Iterator[PromptRow]:
        return (self[index] for index in range(len(self)))


def encode_prompts(rows: Rows, chat: Chat, *, max_tokens: int | None = None) -> Prompts:
    """Encode every row's prompt. A prompt is never cut: one of more than `max_tokens` is an error."""
    question = Layout(("question",), partial(_question, as_chat=chat.has_template))
    layout = recognise(rows, [Layout(("prompt",)), question])
    tokens = Ragged("i")
    names: dict[str, None] = {}
    for index, row in enumerate(rows):
        with rows.blame(index):
            prompt, columns = _split(row, layout)
            tokens.append(_encode(prompt, row, chat, max_tokens))
        names |= dict.fromkeys(columns)
    return Prompts(rows, layout, tokens, tuple(names))


def _question(values: Row, *, as_chat: bool) -> Row:
    return {"prompt": question_prompt(values["question"], as_chat=as_chat)}


def _split(row: Row, layout: Layout) -> tuple[str | Messages, Row]:
    """A row's prompt, and its columns for rewards."""
    prompt = as_text_or_messages(layout.read(row)["prompt"], "prompt")
    columns = {name: value for name, value in row.items() if str(name).lower() not in ("prompt", "completion")}
    if "question" in layout.columns:
        solution, answer = column(row, "solution"), column(row, "answer")
        if solution is None and isinstance(answer, str | int | float):
            solution = answer_text(answer).rpartition("####")[2].strip()
        if solution is not None or answer is not None:
            columns["solution"] = answer if solution is None else solution
    return prompt, columns


def _encode(prompt: str | Messages, row: Row, chat: Chat, max_tokens: int | None) -> IntArray:
    if isinstance(prompt, str):
        is_empty, options = not prompt, {}
    else:
        is_empty = not any(message.get("content") or message.get("tool_calls") for message in prompt)
        options = template_options(row)
    if is_empty or not len(tokens := chat.prompt(prompt, **options).tokens):
        raise InputError("the prompt is empty. Fill it in or remove the row.")
    if max_tokens is not None and len(tokens) > max_tokens:
        raise InputError(
            f"the prompt has {len(tokens)} tokens, and the model has room for {max_tokens}. "
            "Shorten it or remove the row."
        )
    return tokens
