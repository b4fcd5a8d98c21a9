"""Turns what tools and environments return into the content of a message: text, or a list of parts with images."""

from collections.abc import Mapping
from os import PathLike
from typing import Any

from PIL import Image

from burnish.rollouts.user_functions import copied
from burnish.runtime.logs import warn_once
from burnish.runtime.redaction import HIDDEN, without_known

Content = str | list[dict[str, Any]]


def as_content(value: Any) -> Content | None:
    """Return `value` as content, or None unless it is text, an image or a list of parts."""
    if isinstance(value, str):
        return _readable(value)
    if isinstance(value, Image.Image):
        return [{"type": "image", "image": value.copy()}]
    if not (isinstance(value, list) and value and all(map(_is_part, value))):
        return None
    return [_text(_readable(part["text"])) if part["type"] == "text" else copied(dict(part)) for part in value]


def shortened(content: Content, limit: int) -> Content | None:
    """Cut the text to `limit` characters and say so, keeping all images. Return None if it is short enough."""
    texts = [content] if isinstance(content, str) else [part["text"] for part in content if part["type"] == "text"]
    if (excess := sum(map(len, texts)) - limit) <= 0:
        return None
    note = f"\n[{excess} more characters were cut]"
    if isinstance(content, str):
        return content[:limit] + note
    kept = []
    for part in content:
        if part["type"] != "text":
            kept.append(part)
        elif limit > 0:
            kept.append(_text(part["text"][:limit]))
            limit -= len(part["text"])
    return [*kept, _text(note)]


def joined(*contents: Content) -> Content:
    if all(isinstance(content, str) for content in contents):
        return "".join(map(str, contents))
    return [part for c in contents if c for part in ([_text(c)] if isinstance(c, str) else c)]


def _is_part(part: Any) -> bool:
    """Return whether this is a content part. A mere path or URL is not, since nothing is fetched for a tool."""
    if not isinstance(part, Mapping) or part.get("type") not in ("text", "image", "video"):
        return False
    value = part.get(part["type"])
    if part["type"] == "text":
        return isinstance(value, str)
    return value.startswith("data:") if isinstance(value, str) else not isinstance(value, PathLike | Mapping | None)


def _text(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def _readable(text: str) -> str:
    """Remove the run's credentials, and lone surrogates, which file names can hold and no tokenizer takes."""
    if (safe := without_known(text)) != text:
        warn_once(
            f"A tool or an environment returned the value of a secret option or variable. The model reads {HIDDEN} "
            "in its place. If it is meant for the model, give it under a name that is not a credential's."
        )
    return safe.encode(errors="replace").decode()
