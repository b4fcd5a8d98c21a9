"""How big and how deeply nested a row may be. Past these bounds, one row could exhaust the memory or the stack."""

from typing import Any

from burnish.chat.messages import MAX_DEPTH
from burnish.errors import InputError

MAX_CHARACTERS = 16_000_000
TOO_BIG = f"the row is longer than the limit of {MAX_CHARACTERS:,} characters. Split it or remove it."
TOO_DEEP = f"the row is nested too deeply: the limit is {MAX_DEPTH} levels. Flatten it or remove it."


def check_bounds(value: Any) -> None:
    """Refuse a value past either bound. Each item of a list or dict counts as a character, so cycles end too."""
    level, size = [value], 0
    for _ in range(MAX_DEPTH + 1):
        below: list[Any] = []
        for item in level:
            if isinstance(item, str):
                size += len(item)
            elif isinstance(item, dict | list | tuple):
                size += len(item)
                below += item.values() if isinstance(item, dict) else item
            if size > MAX_CHARACTERS:
                raise InputError(TOO_BIG)
        if not below:
            return
        level = below
    raise InputError(TOO_DEEP)
