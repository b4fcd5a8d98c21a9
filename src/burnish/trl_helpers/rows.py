"""TRL's helpers that test or reshape one row. Trainers need none of them, since they read every such shape."""

from collections.abc import Mapping
from typing import Any

from burnish.data.schema.canonical import shared_prompt_length
from burnish.errors import InputError

_CONVERSATIONS = ("prompt", "chosen", "rejected", "completion", "messages")
_CHATML_KEYS = {"from": "role", "value": "content"}


def is_conversational(example: Mapping[str, Any]) -> bool:
    """Return whether the row holds messages with roles. Of several columns, the prompt decides."""
    return next((_starts_with(example[name], "role") for name in _CONVERSATIONS if name in example), False)


def is_conversational_from_value(example: Mapping[str, Any]) -> bool:
    """Return whether the row has ShareGPT's `conversations`, whose messages have `from` and `value`."""
    return _starts_with(example.get("conversations"), *_CHATML_KEYS)


def maybe_convert_to_chatml(example: dict[str, Any]) -> dict[str, Any]:
    """Rename `conversations` to `messages`, and in each message `from` to `role` and `value` to `content`.

    The row is changed in place, which is how `Dataset.map` comes to drop the old column. Speakers keep their names.
    """
    if "conversations" in example:
        example["messages"] = example.pop("conversations")
    for name in _CONVERSATIONS:
        if isinstance(example.get(name), list):
            example[name] = [_with_chatml_keys(item) if isinstance(item, Mapping) else item for item in example[name]]
    return example


def extract_prompt(example: Mapping[str, Any]) -> dict[str, Any]:
    """Return the start that `chosen` and `rejected` share as `prompt`, with the rest of each."""
    chosen, rejected = example.get("chosen"), example.get("rejected")
    if not isinstance(chosen, str | list) or not isinstance(rejected, type(chosen)):
        raise InputError("extract_prompt needs `chosen` and `rejected`, both strings or both lists of messages.")
    length = shared_prompt_length(chosen, rejected)
    return {"prompt": chosen[:length], "chosen": chosen[length:], "rejected": rejected[length:]}


def maybe_extract_prompt(example: dict[str, Any]) -> dict[str, Any]:
    """Call `extract_prompt` on a pair, unless it has a prompt of the same kind as its answers."""
    if "chosen" not in example or "rejected" not in example:
        return example
    if "prompt" in example and _starts_with(example["prompt"], "role") == _starts_with(example["chosen"], "role"):
        return example
    return extract_prompt(example)


def prepare_multimodal_messages(
    messages: list[dict[str, Any]], images: list[Any] | None = None
) -> list[dict[str, Any]]:
    """Copy the messages with each text as a list of parts, and with `images` in the image parts that hold none.

    The first user message that is a string gets an image part for each image, before its text.
    """
    images, prepared = images or [], []
    to_add = len(images)
    for message in map(dict, messages):
        if isinstance(content := message.get("content"), str):
            message["content"] = [{"type": "text", "text": content}]
            if message["role"] == "user":
                message["content"][:0], to_add = [{"type": "image"} for _ in range(to_add)], 0
        elif content is not None:
            message["content"] = list(map(dict, content))
        prepared.append(message)
    parts = (part for message in prepared for part in message.get("content") or ())
    slots = [part for part in parts if part.get("type") == "image" and "image" not in part]
    if len(slots) != len(images):
        raise InputError(f"The messages have places for {len(slots)} images, not {len(images)}. Make the two agree.")
    for slot, image in zip(slots, images, strict=True):
        slot["image"] = image
    return prepared


def _starts_with(value: Any, *keys: str) -> bool:
    """Return whether this is a list whose first item is a message with these keys."""
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, Mapping) and all(key in first for key in keys)


def _with_chatml_keys(message: Mapping[str, Any]) -> dict[str, Any]:
    return {_CHATML_KEYS.get(key, key): value for key, value in message.items()}
