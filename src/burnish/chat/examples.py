"""Renders a dataset row with TRL's columns as text, with the template just as transformers applies it.

Trainers never go through text: it cannot tell a control token from a message that spells one.
"""

from collections.abc import Callable, Mapping
from typing import Any

from burnish.chat.dialect import shows
from burnish.chat.probes import sentinel, shared_length
from burnish.errors import InputError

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
