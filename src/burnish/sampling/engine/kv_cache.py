"""The tensors that hold each layer's keys and values in pages, and how many pages there may be."""

from dataclasses import replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from burnish.model.checks import AttentionSpec
from burnish.model.hardware import free_memory
from burnish.model.memory.limits import FEWEST_TOKENS, EngineLimits, largest_cache, usual_cache
from burnish.model.policy import Policy
from burnish.objectives.loss import upload
from burnish.sampling.engine.pages import PAGE_SIZE, pages_for
from burnish.sampling.request import Request, out_of_memory

ATTRIBUTE = "_burnish_cache"  # where an attention layer finds its cache; a lookup by layer would compile once for each
Stage = Literal["cache", "prefill", "decode"]


class LayerCache:
    """Holds one layer's `keys` and `values`, each [pages, KV heads, PAGE_SIZE, head size].

    Kernels find them through `addresses`, which never moves. CUDA graphs therefore stay valid when the cache grows, or
    is freed for training and allocated again.
    """

    def __init__(self, spec: AttentionSpec, device: torch.device) -> None:
        self.keys, self.values = (
            torch.empty(0, spec.heads, PAGE_SIZE, size, dtype=spec.dtype, device=device)
            for size in (spec.key_size, spec.value_size)
        )
        self.dtype = spec.dtype
        self.addresses = torch.zeros(2, dtype=torch.int64, device=device)

    def resize(self, num_pages: int) -> None:
        self.keys = _resized(self.keys, num_pages)
        self.values = _resized(self.values, num_pages)
        self.addresses.copy_(upload(np.array([self.keys.data_ptr(), self.values.data_ptr()]), self.addresses.device))


class KVCache:
    def __init__(self, specs: list[AttentionSpec], device: torch.device) -> None:
        self.layers = {spec.module: LayerCache(spec, device) for spec in specs}
        self.device = device
        self.page_bytes = PAGE_SIZE * sum(s.heads * (s.key_size + s.value_size) * s.dtype.itemsize for s in specs)
        self.num_pages = 0  # without the null page

    @property
    def nbytes(self) -> int:
        return self.num_pages * self.page_bytes

    def grow(self, num_pages: int) -> None:
        """Grow one tensor at a time, so that the old cache and the new one never exist side by side."""
        self.num_pages = num_pages
        for layer in self.layers.values():
            layer.resize(num_pages + 1)

    def free(self) -> None:
        self.num_pages = 0
        for layer in self.layers.values():
            layer.keys, layer.values = layer.keys[:0].clone(), layer.values[:0].clone()

    def copy_pages(self, copies: dict[int, int]) -> None:
        """Make copies that are given as {target: source}. All sources are read before any target is written."""
        if not copies:
            return
        targets, sources = upload(np.array([list(copies), list(copies.values())]), self.device)
        for layer in self.layers.values():
            for stored in (layer.keys, layer.values):
                stored.index_copy_(0, targets, stored.index_select(0, sources))


class CacheBudget:
    """Turns the memory budgets into counts of pages, and lowers the engine's limits when memory runs out."""

    def __init__(self, policy: Policy, cache: KVCache, limits: EngineLimits) -> None:
        self._policy, self._cache, self._full_limits = policy, cache, limits
        self.reset()

    def reset(self) -> None:
        """Forget that memory has run out."""
        self.limits = self._full_limits
        self._ceiling: int | None = None  # pages

    @property
    def hinders_training(self) -> bool:
        return self._cache.nbytes > self._policy.idle_memory

    def page_limit(self) -> int:
        """Return the most pages that all requests together may hold."""
        return self._capped(self._usual_limit())

    def most_pages(self) -> int:
        """Return the most pages that a request may hold when it is alone."""
        return max(self._pages_in(self._free_bytes()), self._usual_limit())

    def limit_for(self, num_pages: int) -> int:
        """Return a limit for a lone request that needs this many, with room to grow so that copies are rare."""
        return max(num_pages, self._capped(max(self._usual_limit(), min(num_pages * 3 // 2, self.most_pages()))))

    def shrink(self, stage: Stage, page_limit: int) -> None:
        """Lower the limits after memory ran out in this stage. Any stage gains from a smaller cache."""
        self._ceiling = (self._cache.num_pages if stage == "cache" else page_limit) * 3 // 4
        if stage == "decode":
            self.limits = replace(self.limits, max_rows=max(1, self.limits.max_rows // 2))
        elif stage == "prefill" and self.limits.prefill_tokens > FEWEST_TOKENS:
            self.limits = replace(self.limits, prefill_tokens=self.limits.prefill_tokens // 2)

    def is_exhausted(self, stage: Stage, num_pages: int) -> bool:
        """Whether nothing is left to give up for a request that is alone, and holds this many pages."""
        is_tight = self._ceiling is not None and self._ceiling <= num_pages
        return is_tight and (stage != "prefill" or self.limits.prefill_tokens <= FEWEST_TOKENS)

    def refusal(self, request: Request, length: int, *, ran_out: bool = False) -> str:
        """Say why this many tokens of a request do not fit: by arithmetic, or because the device `ran_out`."""
        page_bytes, most = self._cache.page_bytes, self.most_pages()
        needed = f"Their keys and values take {_size(pages_for(length) * page_bytes)}"
        if ran_out:
            return out_of_memory(request, length, f"{needed}, which leaves too little to run the model")
        room = f"there is room for {_size(most * page_bytes)}, or {most * PAGE_SIZE:,} tokens"
        return out_of_memory(request, length, f"{needed}, and {room}")

    def _usual_limit(self) -> int:
        return self._pages_in(usual_cache(self._free_bytes(), self._policy.spare_memory, self._policy.device.type))

    def _capped(self, num_pages: int) -> int:
        return num_pages if self._ceiling is None else min(num_pages, self._ceiling)

    def _free_bytes(self) -> float:
        return largest_cache(free_memory(self._policy.device) + self._cache.nbytes)

    def _pages_in(self, num_bytes: float) -> int:
        return max(0, int(num_bytes // self._cache.page_bytes))


def _resized(old: Tensor, num_pages: int) -> Tensor:
    # torch's allocator would give up its unused blocks too, but only after a failure that it reports to the user.
    if old.is_cuda and torch.cuda.mem_get_info(old.device)[0] < 2 * num_pages * old.stride(0) * old.itemsize:
        torch.cuda.empty_cache()
    # Zeros, since plain attention gives an unwritten slot the weight 0, and 0 * NaN is NaN.
    new = old.new_zeros(num_pages, *old.shape[1:])
    new[: len(old)] = old[:num_pages]
    return new


def _size(num_bytes: int) -> str:
    return f"{num_bytes / 2**30:.1f} GiB" if num_bytes >= 2**30 else f"{num_bytes / 2**20:.3g} MiB"
