"""Fitting sequences into `max_length`."""

from dataclasses import dataclass, field

from burnish.errors import InputError
from burnish.sequence import Sequence


@dataclass(frozen=True)
class Limits:
    max_length: int | None = 1024
    truncation_mode: str = "keep_start"
    max_positions: int | None = field(default=None, kw_only=True)  # the model's hard context limit, if it has one

    def __post_init__(self) -> None:
        if self.max_length is not None and self.max_length < 2:
            raise InputError(f"max_length must be at least 2, or None for no limit, not {self.max_length}.")
        if self.truncation_mode not in ("keep_start", "keep_end"):
            raise InputError(f"truncation_mode must be 'keep_start' or 'keep_end', not {self.truncation_mode!r}.")

    def cut(self, sequence: Sequence) -> Sequence:
        """At most `max_length` tokens, and the targets among them that still follow a token."""
        length = min(len(sequence.tokens), self.max_length or len(sequence.tokens))
        if self.max_positions is not None and length > self.max_positions:
            raise InputError(
                f"its {len(sequence.tokens)} tokens exceed the model's {self.max_positions} positions. "
                f"Set max_length to {self.max_positions} or less."
            )
        if length == len(sequence.tokens):
            return sequence
        start = 0 if self.truncation_mode == "keep_start" else len(sequence.tokens) - length
        at = sequence.at - start
        kept = (at >= 0) & (at < length - 1)
        return Sequence(sequence.tokens[start : start + length], at[kept], sequence.targets[kept])
