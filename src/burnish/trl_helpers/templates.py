"""TRL's helpers for chat templates, for scripts.

Trainers use none of them, since rendered text cannot tell a control token from a message that spells one.
"""

import copy
import json
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, TypeVar

from burnish.chat import Chat
from burnish.chat.dialect import shows
from burnish.chat.loading import tokenizer_of
from burnish.chat.probes import sentinel, shared_length
from burnish.chat.saving import store_template, stored_template
from burnish.errors import InputError

T = TypeVar("T")
_COLUMN_SETS = (
    ("messages",),
    ("prompt",),
    ("prompt", "completion"),
    ("prompt", "completion", "label"),
    ("prompt", "chosen", "rejected"),
    ("chosen", "rejected"),
)
_COLUMNS = dict.fromkeys(column for columns in _COLUMN_SETS for column in columns)


def apply_chat_template(
    example: Mapping[str, Any],
    processing_class: Any,
    tools: list[dict[str, Any] | Callable[..., Any]] | None = None,
    **template_kwargs: Any,
) -> dict[str, Any]:
    """Return the row with each conversation as text. `messages` becomes `text`, and other columns keep their names.

    A prompt is cut to what it shares with every answer, so that prompt and answer always add up to the whole render.
    """
    found = [column for column in _COLUMNS if column in example]
    if set(found) not in map(set, _COLUMN_SETS):
        known = "; ".join(", ".join(columns) for columns in _COLUMN_SETS)
        raise InputError(f"The row has the columns {sorted(example)}, but needs exactly one of these sets: {known}.")
    conversations = {column: example[column] for column in found if column != "label"}
    for column, messages in conversations.items():
        if not _is_conversation(messages):
            raise InputError(f"`{column}` must be a list of one or more messages, each with a role.")
    variables = template_kwargs | (example.get("chat_template_kwargs") or {})

    def render(messages: list[Any], **options: bool) -> str:
        return processing_class.apply_chat_template(messages, tools=tools, tokenize=False, **options, **variables)

    if any(_has_only_text_parts(message) for messages in conversations.values() for message in messages):
        spell = dict if _renders_parts(render) else _join_parts
        conversations = {column: list(map(spell, messages)) for column, messages in conversations.items()}
    prompt = conversations.pop("prompt", [])
    wholes = {column: render([*prompt, *messages]) for column, messages in conversations.items()}
    if not prompt:
        return {"text" if column == "messages" else column: text for column, text in wholes.items()}
    role = prompt[-1]["role"]
    if role not in ("user", "tool", "assistant"):
        raise InputError(f"`prompt` must end with a user, tool or assistant message, not one with the role {role!r}.")
    head = render(prompt, add_generation_prompt=role != "assistant", continue_final_message=role == "assistant")
    head = head[: min((shared_length(head, whole) for whole in wholes.values()), default=len(head))]
    label = {"label": example["label"]} if "label" in example else {}
    return {"prompt": head} | {column: text[len(head) :] for column, text in wholes.items()} | label


def maybe_apply_chat_template(
    example: dict[str, Any],
    processing_class: Any,
    tools: list[dict[str, Any] | Callable[..., Any]] | None = None,
    **template_kwargs: Any,
) -> dict[str, Any]:
    """Call `apply_chat_template` if the row holds a conversation, and otherwise return the row as it is."""
    if any(_is_conversation(example.get(column)) for column in _COLUMNS):
        return apply_chat_template(example, processing_class, tools, **template_kwargs)
    return example


def parse_response(
    tokenizer: Any,
    ids: list[int],
    prefix: list[int],
    tools: list[dict[str, Any] | Callable[..., Any]] | None = None,
) -> dict[str, Any]:
    """Return the message that `ids` spell after the prompt `prefix`, as `Chat.parse` gives it."""
    template = stored_template(tokenizer) or tokenizer.chat_template
    tokenizer = tokenizer_of(tokenizer)
    settings = [template, len(tokenizer), tokenizer.eos_token, getattr(tokenizer, "response_template", None)]
    return _chat(tokenizer, json.dumps(settings)).parse(ids, tools=tools, prompt=prefix)


def add_response_schema(processing_class: T) -> T:
    """Have `parse_response` follow the template of this tokenizer or processor, or raise why it cannot."""
    _require(processing_class, "parsing")
    store_template(processing_class)
    return processing_class


def supports_tool_calling(processing_class: Any) -> bool:
    """Return whether the template shows a call's name and arguments, and its result."""
    return "tools" not in Chat(processing_class).refusals


def is_chat_template_prefix_preserving(processing_class: Any) -> bool:
    """Return whether a tool result, or without tools a user message, leaves the text before it unchanged."""
    chat = _require(processing_class, "chat")
    question = {"role": "user", "content": "What is the time?"}
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "clock", "arguments": {"zone": "UTC"}}}]}

    def preserves(turn: dict[str, Any], following: dict[str, Any]) -> bool:
        before, after = chat.transcript([question, turn]), chat.prompt([question, turn, following])
        return chat.decode(after.tokens, verbatim=True).startswith(chat.decode(before.tokens, verbatim=True))

    try:
        return preserves(call, {"role": "tool", "content": "12:00"})
    except InputError:
        return preserves({"role": "assistant", "content": "Noon."}, question)


def get_training_chat_template(
    processing_class: Any = None, tokenizer: Any = None, require_prefix_preservation: bool = True
) -> str | None:
    """Return None, since a template that `Chat` serves needs no patch. For any other, raise the refusal.

    Bridges never render a sampled turn again, so training does not depend on `require_prefix_preservation`.
    """
    if (processing_class is None) == (tokenizer is None):
        raise InputError("Give a tokenizer or processor, either as processing_class or as tokenizer.")
    _require(tokenizer if processing_class is None else processing_class, "chat")
    return None


def _require(processing_class: Any, capability: str) -> Chat:
    chat = Chat(processing_class)
    if refusal := chat.refusals.get(capability):
        raise InputError(refusal)
    return chat


@lru_cache(maxsize=4)
def _chat(tokenizer: Any, settings: str) -> Chat:
    """Return the `Chat` for a tokenizer and `settings`, built on a copy so that the tokenizer keeps its template."""
    return Chat(copy.copy(tokenizer), chat_template=json.loads(settings)[0])


def _renders_parts(render: Callable[[list[Any]], str]) -> bool:
    """Return whether the template takes a list of parts. Others raise, print it as Python does, or print nothing."""
    mark = sentinel("text", 0)
    try:
        return shows(render([{"role": "user", "content": [{"type": "text", "text": mark}]}]), mark)
    except Exception:  # A template is a program, and can fail in any way.
        return False


def _has_only_text_parts(message: Mapping[str, Any]) -> bool:
    parts = message.get("content")
    return isinstance(parts, list) and all(isinstance(part, Mapping) and part.get("type") == "text" for part in parts)


def _join_parts(message: Mapping[str, Any]) -> dict[str, Any]:
    if not _has_only_text_parts(message):
        return dict(message)
    return {**message, "content": "".join(part["text"] for part in message["content"])}


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(m, Mapping) and "role" in m for m in value)
