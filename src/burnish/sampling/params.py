"""What to sample. Nothing is inherited from a model's generation config."""

import math
from dataclasses import dataclass

from burnish.errors import InputError
from burnish.stop_strings import StopStrings


@dataclass(frozen=True)
class SamplingParams:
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
