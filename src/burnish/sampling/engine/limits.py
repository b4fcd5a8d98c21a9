"""How much the engine takes on at once."""

from dataclasses import dataclass


@dataclass(frozen=True)
class EngineLimits:
    max_rows: int  # requests in a decoding step
    burst: int = 1  # steps that are launched together, without the host looking at their tokens
    lookahead: bool = False  # whether a burst is launched before the last one is read, so that the device never idles
    prefill_tokens: int = 8192  # in one forward pass


LIMITS = {"cpu": EngineLimits(max_rows=128), "cuda": EngineLimits(max_rows=256, burst=8, lookahead=True)}
