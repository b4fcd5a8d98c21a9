"""Builds conversations of sentinels and compares their renders. They never hold a user's text.

A sentinel is a short run of letters and digits, which survives trimming and quoting, and says where a field went.
"""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from burnish.chat.messages import Call, Message, Tools, call_id

SALT = "zq"
TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
"""What a marker looks like, whether or not the vocabulary has a token for it."""


class Shape(NamedTuple):
    """All that is known of a message once its text is taken away."""

    role: str
    content: bool = True
    reasoning: bool = False
    calls: int = 0
    trained: bool = True
    inline: bool = False


SYSTEM, USER, ANSWER, RESULT = Shape("system"), Shape("user"), Shape("assistant"), Shape("tool")
THOUGHT = Shape("assistant", reasoning=True)
CALL = Shape("assistant", content=False, calls=1)


def shape_of(message: Message) -> Shape:
    content, reasoning = bool(message.content), bool(message.reasoning)
    return Shape(message.role, content, reasoning, len(message.calls), message.trained, bool(message.inline))


def sentinel(kind: str, message: int, call: int = 0) -> str:
    """Return the sentinel of one field, whose `kind` is text, thought, name, key, value or tool."""
    return f"{SALT}{message}{kind}{call}{SALT}"


def conversation(shapes: Iterable[Shape]) -> list[Message]:
    """Build messages of these shapes, with a different sentinel in every field."""
    messages, waiting = [], []
    for i, shape in enumerate(shapes):
        calls = tuple(
            Call(sentinel("name", i, n), {sentinel("key", i, n): sentinel("value", i, n)}, call_id(i, n))
            for n in range(shape.calls)
        )
        if shape.role == "assistant":
            waiting = list(calls)
        answered = waiting.pop(0) if shape.role == "tool" and waiting else None
        name, identity = (answered.name, answered.id) if answered else (None, None)
        content = sentinel("text", i) if shape.content else ""
        reasoning = sentinel("thought", i) if shape.reasoning else ""
        messages.append(Message(shape.role, content, reasoning, calls, name, identity, shape.trained))
    return messages


def tools() -> Tools:
    parameters = {"type": "object", "properties": {"a": {"type": "string", "description": "A."}}, "required": ["a"]}
    function = {"name": sentinel("tool", 0), "description": "A tool.", "parameters": parameters}
    return [{"type": "function", "function": function}]


def between(text: str, first: str, second: str | None = None) -> str:
    """Return what follows the last `first`, up to `second` or the end. Empty if `first` is absent."""
    _, found, rest = text.rpartition(first)
    return "" if not found else rest.partition(second)[0] if second else rest


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def shared_start(first: str, second: str) -> str:
    """Return the longest start that two renders share, short of cutting a tag in two."""
    end = shared_length(first, second)
    cut = [tag.start() for text in (first, second) for tag in TAG.finditer(text) if tag.start() < end < tag.end()]
    return first[: min(cut, default=end)]


def excerpt(render: str) -> str:
    """Return the end of a render, fit for an error message."""
    readable = re.sub(rf"{SALT}(\d+)([a-z]+)\d+{SALT}", r"{\2 \1}", render)
    return repr(readable if len(readable) <= 160 else "..." + readable[-160:])
