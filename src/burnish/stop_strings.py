"""Texts that end a completion, asked about in token ids."""

from collections.abc import Sequence
from typing import Any

from burnish.errors import InputError

_BROKEN = "\ufffd"  # how a part of a character is decoded
_MAX_CHARACTER_BYTES = 4


class StopStrings:
    """Ends a completion with the token that completes one of `strings`, even if that token goes on past the string.

    `tokenizer` is a tokenizer, a processor or a `Chat`. Only the completion is searched, with its special tokens spelt
    out, and nothing is ever encoded: a string is found in whichever tokens the model wrote it.
    """

    def __init__(self, strings: str | Sequence[str], tokenizer: Any) -> None:
        self.strings = checked_strings(strings)
        holder = getattr(tokenizer, "processing_class", tokenizer)
        self._tokenizer = getattr(holder, "tokenizer", holder)
        if not hasattr(self._tokenizer, "convert_ids_to_tokens"):
            raise InputError(f"StopStrings needs a tokenizer, a processor or a Chat, not a {type(tokenizer).__name__}.")
        # Some tokenizers drop the space that starts a text, so tokens are decoded behind another.
        self._anchor = self._tokenizer.encode("a", add_special_tokens=False)
        self._anchor_length = len(self._tokenizer.decode(self._anchor))
        self._window = max((len(text.encode()) for text in self.strings), default=0)  # a token is at least one byte
        self._last_characters = {_BROKEN, *(text[-1] for text in self.strings)}
        self._may_end: dict[int, bool] = {}

    def __repr__(self) -> str:
        return f"StopStrings({list(self.strings)!r})"

    def __len__(self) -> int:
        return len(self.strings)

    def ends(self, tokens: list[int]) -> bool:
        """Whether the last token completes a string, given that no earlier one did. Most tokens cost one look-up."""
        last = tokens[-1]
        if last not in self._may_end:
            self._may_end[last] = not self._last_characters.isdisjoint(self._decode([last]))
        if not self._may_end[last]:
            return False
        # A window that starts inside a character can spoil every byte token after it, so it is then widened.
        for window in range(self._window, self._window + _MAX_CHARACTER_BYTES):
            tail = self._decode(tokens[-window:])
            if any(text in tail for text in self.strings):
                return True
            if not tail.startswith(_BROKEN):
                break
        return False

    def _decode(self, tokens: list[int]) -> str:
        text = self._tokenizer.decode([*self._anchor, *tokens], clean_up_tokenization_spaces=False)
        return text[self._anchor_length :]


def checked_strings(strings: object, name: str = "stop_strings") -> tuple[str, ...]:
    """One string or a list of them, as a tuple. `name` is what the user called them."""
    listed = [strings] if isinstance(strings, str) else strings
    if not isinstance(listed, list | tuple) or not all(isinstance(text, str) and text for text in listed):
        raise InputError(f"{name} must be a string or a list of strings, none of them empty, not {strings!r}.")
    if any(_BROKEN in text or text.encode(errors="replace").decode() != text for text in listed):
        raise InputError(f"{name} holds a broken character: {strings!r}. Give whole characters.")
    return tuple(listed)
