"""Keeps text from data or from a model as text, on its way to a terminal."""

import unicodedata

_HIDDEN = ("Cc", "Cf", "Cs", "Zl", "Zp")


def visible(text: str, keep: str = "") -> str:
    """Spell out whatever would steer a terminal or not show on it, such as escapes and changes of direction."""
    return "".join(
        ascii(char)[1:-1] if unicodedata.category(char) in _HIDDEN and char not in keep else char for char in text
    )
