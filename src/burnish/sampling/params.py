"""The settings of sampling, and stop strings. Nothing is inherited from a model's generation config."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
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
    """Check one string or a list of them, and return a tuple. `name` is what the user called them."""
    listed = [strings] if isinstance(strings, str) else strings
    if not isinstance(listed, list | tuple) or not all(isinstance(text, str) and text for text in listed):
        raise InputError(f"{name} must be a string or a list of strings, none of them empty, not {strings!r}.")
    if any(_BROKEN in text or text.encode(errors="replace").decode() != text for text in listed):
        raise InputError(f"{name} holds a broken character: {strings!r}. Give whole characters.")
    return tuple(listed)


@dataclass(frozen=True)
class SamplingParams:
    """How a completion is drawn, and when it ends."""

    max_tokens: int | None = 512  # None: until the model's context is full
    temperature: float = 1.0  # 0 takes the likeliest token
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps all
    min_p: float | None = None
    repetition_penalty: float = 1.0
    stop_tokens: frozenset[int] = frozenset()
    seed: int | None = None  # None draws one from the sampler's own seed
    stop_strings: StopStrings | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "stop_tokens", frozenset(self.stop_tokens))
        if not isinstance(self.stop_strings, StopStrings | None):
            raise InputError(
                f"The sampler knows only token ids, so it cannot find stop_strings={self.stop_strings!r}. "
                "Give StopStrings(strings, tokenizer)."
            )
        rules = {
            "max_tokens": (self.max_tokens is None or self.max_tokens >= 1, "at least 1"),
            "temperature": (0 <= self.temperature < math.inf, "0 or more"),
            "top_p": (0 < self.top_p <= 1, "above 0 and at most 1"),
            "top_k": (self.top_k >= 0, "0 (no limit) or more"),
            "min_p": (0 <= (self.min_p or 0) <= 1, "from 0 to 1"),
            "repetition_penalty": (0 < self.repetition_penalty < math.inf, "above 0"),
            "seed": ((self.seed or 0) >= 0, "0 or more"),
        }
        for name, (holds, remedy) in rules.items():
            if not holds:
                raise InputError(f"{name}={getattr(self, name)} is out of range: make it {remedy}.")

    @property
    def filters(self) -> bool:
        """Whether some tokens are ruled out."""
        return bool(self.top_p < 1 or self.top_k or self.min_p or self.temperature == 0)

    @property
    def can_stop(self) -> bool:
        """Whether a completion can end before its limit."""
        return bool(self.stop_tokens or self.stop_strings)

    def stops_at_last(self, tokens: list[int]) -> bool:
        """Whether a completion stops at the last of these tokens. It is asked after each one."""
        return tokens[-1] in self.stop_tokens or (self.stop_strings is not None and self.stop_strings.ends(tokens))

    def stop_length(self, tokens: list[int]) -> int | None:
        """How many of these tokens a completion keeps, if it stops at one of them."""
        kept = []
        for token in tokens:
            kept.append(token)
            if self.stops_at_last(kept):
                return len(kept)
        return None
