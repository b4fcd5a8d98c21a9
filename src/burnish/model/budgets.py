"""Decides every memory budget, by arithmetic on sizes. All sizes are in bytes unless they are named otherwise.

A policy's *spare* memory is what is left for activations and the sampler, once its training state is accounted for.
"""

import math
from dataclasses import dataclass

import torch

FEWEST_TOKENS = 256  # in a micro-batch, a chunk of the head or a prefill: fewer would save little, and be slow
GENERATE_ROWS = 64  # in a batch of the model's own `generate`

_TRAINED_BYTES = 24  # for each trained number: a master, a working copy, their gradients, two moments and a reference
_STATE_BYTES = 18  # the part of that which is not yet allocated when the model has been loaded
_WHOLE_MODEL_SHARE = 0.6  # of the free memory
_ACTIVATION_SHARE = 0.6  # of the spare memory; the rest is for the head, the sampler and fragmentation
_DEFERRED_SHARE = 0.25  # of the spare memory
_ENOUGH_TOKENS = {"cpu": 1024, "cuda": 8192}  # for matrix products to reach full speed; more would only take memory
_CHUNK_LOGITS = {"cpu": 2**24, "cuda": 2**28}
_CACHE_SHARE = 0.85  # of the free memory; the rest is for activations and graphs
_CPU_CACHE_SHARE = 0.5  # of the spare memory, since the host gets no second try when it runs out
_KEPT_CACHE_SHARE = 0.3  # of the spare memory
_MERGED_SHARE = 0.1  # of the spare memory. The merged copy stays during training, since graphs hold its addresses


@dataclass(frozen=True)
class EngineLimits:
    """How much work the sampling engine takes on at once."""

    max_rows: int  # requests in a decoding step
    steps_per_launch: int = 1  # decoding steps that run without the host looking at their tokens
    lookahead: bool = False  # whether the next steps are launched before the last are read, so the device never idles
    prefill_tokens: int = 8192  # in one forward pass


LIMITS = {"cpu": EngineLimits(max_rows=128), "cuda": EngineLimits(max_rows=256, steps_per_launch=8, lookahead=True)}


def needs_sharding(num_trained: int, num_frozen: int, dtype: torch.dtype, free: float) -> bool:
    return num_trained * _TRAINED_BYTES + num_frozen * dtype.itemsize > _WHOLE_MODEL_SHARE * free


def least_bytes(parameter: torch.Tensor, *, trained: bool) -> int:
    """Count a frozen weight as it is, and a trained one as a master with its gradient and two moments."""
    return 16 * parameter.numel() if trained else parameter.nbytes


def spare_memory(free: int, num_trained: int) -> int:
    return free - _STATE_BYTES * num_trained


def can_defer_reduction(gradients: int, spare: int) -> bool:
    """Tell whether a sharded model may keep its gradients whole, so as to reduce them only once in a step."""
    return gradients < _DEFERRED_SHARE * spare


def activation_tokens(spare: int, per_token: float) -> int:
    """Return how many tokens' activations fit, as a power of two: a little less memory must not reorder any sum."""
    return 2 ** int(math.log2(max(_ACTIVATION_SHARE * spare / per_token, 1)))


def micro_batch_tokens(capacity: int, device: torch.device, *, checkpointing: bool) -> tuple[int, int]:
    """Return the usual size of a micro-batch, and the size for sequences that share a long prefix."""
    enough = _ENOUGH_TOKENS[device.type]
    usual = enough if checkpointing else min(max(capacity, FEWEST_TOKENS), enough)
    return usual, min(capacity, 4 * usual)


def head_rows(vocab_size: int, device: torch.device) -> int:
    return max(1, _CHUNK_LOGITS[device.type] // vocab_size)


def largest_cache(free: int) -> float:
    """Return the most that the KV cache may take, which on a CPU only a single long request gets."""
    return _CACHE_SHARE * free


def usual_cache(largest: float, spare: int, device: torch.device) -> float:
    return _CPU_CACHE_SHARE * spare if device.type == "cpu" else largest


def can_keep_cache_in_training(cache: int, spare: int) -> bool:
    return cache <= max(0, _KEPT_CACHE_SHARE * spare)


def can_merge_adapters(merged_weights: int, spare: int) -> bool:
    return merged_weights <= _MERGED_SHARE * spare
