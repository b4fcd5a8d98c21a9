"""The sizes at which each kind of device works well, and the part of its memory that a sampler may take."""

import math
from dataclasses import dataclass

FEWEST_TOKENS = 256  # in a micro-batch, a chunk of the head or a prefill: fewer would save little, and be slow
PREFIXES = 8  # a micro-batch may grow to this many times its common prefix
GENERATE_ROWS = 64  # in a batch of the model's own `generate`

_CACHE_SHARE = 0.85  # of the free memory; the rest is for activations and graphs
_CPU_CACHE_SHARE = 0.5  # of the spare memory, since the host gets no second try when it runs out
_MERGED_SHARE = 0.1  # of the spare memory. The merged copy stays during training, since graphs hold its addresses


@dataclass(frozen=True)
class EngineLimits:
    """How much work the sampling engine takes on at once."""

    max_rows: int  # requests in a decoding step
    steps_per_launch: int = 1  # decoding steps that run without the host looking at their tokens
    lookahead: bool = False  # whether the next steps are launched before the last are read, so the device never idles
    prefill_tokens: int = 8192  # in one forward pass


@dataclass(frozen=True)
class DeviceLimits:
    enough_tokens: int  # for matrix products to reach full speed; a larger micro-batch would only take memory
    efficient_tokens: int  # a smaller micro-batch would cost more time than recomputing does
    logits: tuple[int, ...]  # in a chunk of the head, the fastest first
    mlp_tile: int  # tokens
    usable_share: float  # of the memory that activations could have, which leaves a margin for the allocator
    engine: EngineLimits
    fewest_head_rows: int = 1  # each chunk reads the whole head, so fewer would be slow
    idle_cache: float = math.inf  # the bytes that a sampler may keep during training, however many are free

    def head_rows(self, vocab_size: int) -> list[int]:
        """Return the rows that a chunk of the head may have, the fastest first."""
        return [max(self.fewest_head_rows, logits // max(vocab_size, 1)) for logits in self.logits]


DEVICES = {
    "cpu": DeviceLimits(
        enough_tokens=1024,
        efficient_tokens=FEWEST_TOKENS,
        logits=(2**23,),
        mlp_tile=1024,
        usable_share=0.6,
        engine=EngineLimits(max_rows=128, prefill_tokens=2048),
        fewest_head_rows=96,
        idle_cache=2**26,
    ),
    "cuda": DeviceLimits(
        8192, 2048, (2**28, 2**27, 2**26), 4096, 0.75, EngineLimits(max_rows=256, steps_per_launch=8, lookahead=True)
    ),
}


def head_rows(vocab_size: int, device_type: str) -> int:
    """Return the rows in a chunk of the head where memory is no object."""
    return DEVICES[device_type].head_rows(vocab_size)[0]


def largest_cache(free: float) -> float:
    """Return the most that the KV cache may take, which on a CPU only a single long request gets."""
    return _CACHE_SHARE * free


def usual_cache(largest: float, spare: float, device_type: str) -> float:
    return _CPU_CACHE_SHARE * spare if device_type == "cpu" else largest


def can_merge_adapters(merged_weights: int, spare: float) -> bool:
    return merged_weights <= _MERGED_SHARE * spare
