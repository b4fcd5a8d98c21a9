"""Encodes rows for online methods: a prompt to sample from, and perhaps a teacher's prompt or an answer."""

import uuid
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Self

from burnish.chat import Chat
from burnish.chat.messages import read_messages, read_visual
from burnish.data.formats.base import Encoded, Format
from burnish.data.formats.supervised import SupervisedFormat
from burnish.data.formats.tokenized import tokenized_documents
from burnish.data.readers.rows import Row, Rows
from burnish.data.schema.canonical import tokenized
from burnish.data.schema.columns import Columns, Messages, column, reward_columns
from burnish.data.schema.conversations import as_text_or_messages
from burnish.data.schema.row_schemas import RowSchema, Use
from burnish.data.schema.tools import ToolSchemas
from burnish.errors import InputError
from burnish.sequence import Prompt, Sequence


@dataclass(frozen=True)
class PromptFormat(Format):
    """A prompt, as one sequence without targets."""

    max_length: int | None = None
    truncation_mode: str = "keep_end"

    use: ClassVar[Use] = Use.PROMPTS

    def encode(self, row: Row, schema: RowSchema, chat: Chat) -> Encoded:
        values = schema.read(row)
        prompt = values["prompt"]
        said = prompt if isinstance(prompt, str) else any(m.get("content") or m.get("tool_calls") for m in prompt)
        if not (said or (self.tools and self.tools.extends_prompts)):
            raise InputError("the prompt is empty. Fill it in or remove the row.")
        names = tuple(name for name in values["columns"] if isinstance(name, str))
        whole = Sequence.from_completion(chat.prompt(prompt, **values["options"]), [])
        return replace(Encoded.compare((whole,), (self.cut(whole),)), columns=names)

    def with_tools(self, tools: ToolSchemas) -> Self:
        """Add the tools and lift `max_length`, since a prompt that is cut would lose the tools at its start."""
        return replace(self, tools=tools, max_length=None)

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

    def encode(self, row: Row, schema: RowSchema, chat: Chat) -> Encoded:
        encoded, values = super().encode(row, schema, chat), schema.read(row)
        if (context := privileged_context(row)) is None:
            raise InputError("'privileged_context' is missing or blank. Give what only the teacher is to see.")
        shown = encode_reworded(
            chat, values["prompt"], values["options"], self.template, {"privileged_context": context}
        )
        return replace(encoded, sequences=(*encoded.sequences, Sequence.from_completion(shown, [])))

    def check_length(self, length: int, max_positions: int) -> None:
        super().check_length(length, max_positions)
        if self.reserved is None or length + self.reserved > max_positions:
            raise InputError(
                f"the teacher's prompt has {length} tokens, and the model has {max_positions} positions. "
                f"Shorten it, or set max_completion_length to {max_positions - length} or less."
            )


@dataclass(frozen=True)
class TokenPromptFormat(PromptFormat):
    """Prompts that may be `input_ids`, which are sampled from as they are while rewards get their text."""

    def schema(self, rows: Rows, chat: Chat) -> RowSchema:
        if "input_ids" in Columns(rows.first()):
            return RowSchema(("input_ids",), partial(_read_token_prompt, chat), tools=self.tools)
        return super().schema(rows, chat)

    def encode(self, row: Row, schema: RowSchema, chat: Chat) -> Encoded:
        if schema.columns != ("input_ids",):
            return super().encode(row, schema, chat)
        values = schema.read(row)
        names = tuple(name for name in values["columns"] if isinstance(name, str))
        return Encoded((values["sequence"],), columns=names)


@dataclass(frozen=True)
class AnsweredFormat(SupervisedFormat):
    """A prompt that could be sampled after, and as targets the dataset's answer to it: of `messages`, the last."""

    def encode(self, row: Row, schema: RowSchema, chat: Chat) -> Encoded:
        values = schema.read(row)
        if "messages" in values:
            prompt, completion = values["messages"][:-1], values["messages"][-1:]
        elif "completion" in values:
            prompt, completion = values["prompt"], values["completion"]
        else:
            raise InputError(f"the layout {schema.name} has no prompt. Give `messages`, or `prompt` and `completion`.")
        if isinstance(prompt, str):
            return self.cut_each((chat.continuation(prompt, completion),))
        if not prompt or completion[0]["role"] != "assistant":
            raise InputError("it must be a prompt and then the assistant's answer. Add what is missing, or remove it.")
        return self.cut_each(tuple(chat.sequences(prompt + completion, start=len(prompt), **values["options"])))


def privileged_context(columns: Mapping[str, Any]) -> str | None:
    """Return that column as text, with a line for each message, or None if it is missing or blank."""
    if not (value := column(columns, "privileged_context")):
        return None
    value = as_text_or_messages(value, "privileged_context")
    if not isinstance(value, str) and any(message.visuals for message in read_messages(value, str)):
        raise InputError("'privileged_context' has an image or a video, and can hold only text. Remove that.")
    text = value if isinstance(value, str) else "\n".join(map(_text, value))
    return text if text.strip() else None


def encode_reworded(
    chat: Chat, prompt: str | Messages, options: Row, template: str, fields: Mapping[str, str]
) -> Prompt:
    """Encode a prompt with its text, or last user turn, put into `template` as {prompt} beside `fields`."""
    if isinstance(prompt, str):
        return Prompt(chat.fill_template(template, prompt, fields))
    index = last_user_turn(prompt)
    turn = prompt[index] | {"content": _reworded_content(prompt[index], template, fields)}
    return chat.prompt([*prompt[:index], turn, *prompt[index + 1 :]], **options)


def last_user_turn(messages: Messages) -> int:
    if not (turns := [index for index, message in enumerate(messages) if message["role"] == "user"]):
        raise InputError("the prompt has no user turn, which is where the teacher is shown more. Add one.")
    return turns[-1]


def _reworded_content(message: Mapping[str, Any], template: str, fields: Mapping[str, str]) -> str | list[Any]:
    """Fill `template`. Images and videos keep their places, and are shown once even if it has no {prompt}."""
    parts = message["content"] if isinstance(message.get("content"), list) else []
    if not (visuals := [part for part in parts if read_visual(part)]):
        return template.format(prompt=_text(message), **fields)
    mark = uuid.uuid4().hex
    before, found, after = template.format(prompt=mark, **fields).partition(mark)
    if not found:
        return [*visuals, {"type": "text", "text": before}]
    text = _text({"role": "user", "content": [part for part in parts if not read_visual(part)]})
    return [{"type": "text", "text": before}, *parts, {"type": "text", "text": after.replace(mark, text)}]


def _text(message: Mapping[str, Any]) -> str:
    return read_messages([message], escape=str)[0].content


def _read_token_prompt(chat: Chat, row: Columns, names: tuple[str, ...], as_chat: bool) -> Row:
    ids = tokenized(row, names, as_chat)
    (tokens, _), *others = tokenized_documents(ids, chat.vocab_size, completion_only=False, assistant_only=False)
    if others:
        raise InputError("`seq_lengths` or `position_ids` mark a packed row. Give each prompt its own row.")
    if not len(tokens):
        raise InputError("the prompt is empty. Fill it in or remove the row.")
    return {
        "sequence": Sequence.from_completion(tokens, []),
        "prompt": chat.decode(tokens, verbatim=True),
        "columns": reward_columns(row.row),
    }
