"""Opens a row's images and videos, and puts them into the content parts of its messages."""

import re
from collections.abc import Iterator
from typing import Any

from burnish.chat.media import is_array
from burnish.chat.messages import KINDS, read_visual
from burnish.data.readers.media_files import MediaLoader
from burnish.data.readers.rows import Row
from burnish.data.schema.columns import Columns, Messages, fold, from_json, is_null
from burnish.data.schema.parts import parts_of
from burnish.errors import InputError
from burnish.runtime.logs import warn_once

MEDIA_COLUMNS = frozenset(name for kind in KINDS for name in (kind, f"{kind}s"))
_ANSWERS = ("completion", "chosen", "rejected")
Part = dict[str, Any]


def with_visuals(values: Row, columns: Columns, media_loader: MediaLoader) -> Row:
    """Return the canonical row `values` with each image or video opened, as {"type": kind, kind: value}."""
    name = "messages" if "messages" in values else "prompt"
    opened: dict[str, list[Any]] = {}
    if not MEDIA_COLUMNS.isdisjoint(columns):
        given = {kind: sources for kind in KINDS if (sources := _sources(columns, kind))}
        if given and not (isinstance(values.get(name), list) and values[name]):
            raise InputError(
                f"it has {min(given)}s, which need a conversation to stand in, and its text is plain or tokenized. "
                "Give `messages` or a `prompt` that is a list of messages, or remove that column."
            )
        opened = {kind: [media_loader.open(kind, source) for source in sources] for kind, sources in given.items()}
    if not isinstance(values.get(name), list):
        return values
    answers = [values[key] for key in _ANSWERS if key in values] + [side for side, _ in values.get("completions", ())]
    if not opened and not any(isinstance(m.get("content"), list | tuple) for s in (values[name], *answers) for m in s):
        return values

    prompt = _respelt(values[name], media_loader)
    answers = [_respelt(answer, media_loader) for answer in answers]
    for kind in KINDS:
        _fill(prompt, answers, kind, opened.get(kind, []))
    placed = values | {name: prompt} | dict(zip((key for key in _ANSWERS if key in values), answers, strict=False))
    if "completions" in values:
        placed["completions"] = [(new, label) for new, (_, label) in zip(answers, values["completions"], strict=True)]
    if "columns" in values:
        placed["columns"] = {key: _for_rewards(key, value, opened) for key, value in values["columns"].items()}
    return placed


def _sources(columns: Columns, kind: str) -> list[Any]:
    found = []
    for name in (kind, f"{kind}s"):
        value = columns.read(name)
        if isinstance(value, str) and (not value.strip() or (value[0], value[-1]) == ("[", "]")):
            value = from_json(value, name)
        is_list = isinstance(value, list | tuple)
        if is_list and name != "video" and not (name == "image" and is_array(value)):
            found.append([source for source in value if not is_null(source)])
        else:
            found.append([] if value is None or (is_list and not value) else [value])
    if all(found):
        raise InputError(f"it has both {kind!r} and '{kind}s'. Remove one of the columns.")
    return found[0] or found[1]


def _respelt(messages: Messages, media_loader: MediaLoader) -> Messages:
    """Copy the messages with each image or video opened, in one spelling. A part that names nothing is a slot."""

    def respelt(part: Any) -> Any:
        if (visual := read_visual(part)) is None:
            return part
        held = {} if visual.source is None else {visual.kind: media_loader.open(visual.kind, visual.source)}
        return {"type": visual.kind, **held}

    return [
        message | ({"content": list(map(respelt, c))} if isinstance(c := message.get("content"), list | tuple) else {})
        for message in messages
    ]


def _fill(prompt: Messages, answers: list[Messages], kind: str, opened: list[Any]) -> None:
    """Give a column's media to the slots, or else to the marks in the text, or else to the first user message."""
    sides = [prompt + answer for answer in answers] or [prompt]
    if opened and not any(any(_slots(side, kind)) for side in sides):
        for message in (message for messages in (prompt, *answers) for message in messages):
            _open_marks(message, kind)
    if opened and not any(any(_slots(side, kind)) for side in sides):
        if any(isinstance(part, dict) and part.get("type") == kind for message in prompt for part in parts_of(message)):
            warn_once(f"Some rows have {kind}s both in their messages and in a column. The column's are not shown.")
            return
        if (first := next((message for message in prompt if message["role"] == "user"), None)) is None:
            raise InputError(f"it has {kind}s, and no user message to show them in. Add one.")
        first["content"] = [*({"type": kind} for _ in opened), *parts_of(first)]
    for slots in [list(_slots(side, kind)) for side in sides]:
        if len(slots) != len(opened):
            raise InputError(
                f"its messages have places for {len(slots)} {kind}s, and its column '{kind}s' gives {len(opened)}. "
                "Make the two agree."
            )
        for slot, value in zip(slots, opened, strict=True):
            slot[kind] = value


def _slots(messages: Messages, kind: str) -> Iterator[Part]:
    parts = (part for message in messages for part in parts_of(message) if isinstance(part, dict))
    return (part for part in parts if part.get("type") == kind and kind not in part)


def _open_marks(message: Part, kind: str) -> None:
    """Turn the <image> that ShareGPT writes in its text into a slot."""
    mark, parts = f"<{kind}>", list[Any]()
    for part in parts_of(message):
        text = part.get("text") if isinstance(part, dict) else None
        if not isinstance(text, str) or mark not in text:
            parts.append(part)
            continue
        pieces = filter(None, re.split(f"({mark})", text))
        parts += [{"type": kind} if piece == mark else {"type": "text", "text": piece} for piece in pieces]
    if message["role"] != "assistant" and any(_slots([{"content": parts}], kind)):
        message["content"] = parts


def _for_rewards(name: Any, value: Any, opened: dict[str, list[Any]]) -> Any:
    """Decode a column of images for the reward functions, which expect them as `datasets` gives them."""
    if fold(name) not in ("image", "images") or "image" not in opened:
        return value
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        return opened["image"]
    return opened["image"][0] if isinstance(value, dict) else value
