"""The tensors that hold each layer's keys and values, in pages."""

import numpy as np
import torch
from torch import Tensor

from burnish.model.checks import AttentionSpec
from burnish.objectives.loss import upload
from burnish.sampling.engine.pages import PAGE_SIZE

ATTRIBUTE = "_burnish_cache"  # where an attention layer finds its cache; a lookup by layer would compile once for each


class LayerCache:
    """`keys` and `values` are [pages, KV heads, PAGE_SIZE, head size].

    Kernels find them through `addresses`, which never moves. CUDA graphs therefore stay valid when the cache grows, or
    is freed for training and allocated again.
    """

    def __init__(self, site: AttentionSpec, device: torch.device) -> None:
        self.keys, self.values = (
            torch.empty(0, site.heads, PAGE_SIZE, size, dtype=site.dtype, device=device)
            for size in (site.key_size, site.value_size)
        )
        self.dtype = site.dtype
        self.addresses = torch.zeros(2, dtype=torch.int64, device=device)

    def resize(self, num_pages: int) -> None:
        self.keys = _resized(self.keys, num_pages)
        self.values = _resized(self.values, num_pages)
        self.addresses.copy_(upload(np.array([self.keys.data_ptr(), self.values.data_ptr()]), self.addresses.device))


def _resized(old: Tensor, num_pages: int) -> Tensor:
    # torch's allocator would give up its unused blocks too, but only after a failure that it reports to the user.
    if old.is_cuda and torch.cuda.mem_get_info(old.device)[0] < 2 * num_pages * old.stride(0) * old.itemsize:
        torch.cuda.empty_cache()
    # Zeros, since plain attention gives an unwritten slot the weight 0, and 0 * NaN is NaN.
    new = old.new_zeros(num_pages, *old.shape[1:])
    new[: len(old)] = old[:num_pages]
    return new


class KVCache:
    def __init__(self, sites: list[AttentionSpec], device: torch.device) -> None:
        self.layers = {site.module: LayerCache(site, device) for site in sites}
        self.device = device
        self.page_bytes = PAGE_SIZE * sum(s.heads * (s.key_size + s.value_size) * s.dtype.itemsize for s in sites)
        self.num_pages = 0  # without the null page

    @property
    def nbytes(self) -> int:
        return self.num_pages * self.page_bytes

    def grow(self, num_pages: int) -> None:
        """One tensor at a time, so that the old cache and the new one never exist side by side."""
        self.num_pages = num_pages
        for layer in self.layers.values():
            layer.resize(num_pages + 1)

    def free(self) -> None:
        self.num_pages = 0
        for layer in self.layers.values():
            layer.keys, layer.values = layer.keys[:0].clone(), layer.values[:0].clone()

    def copy_pages(self, copies: dict[int, int]) -> None:
        """{target: source}. All sources are read before any target is written."""
        if not copies:
            return
        targets, sources = upload(np.array([list(copies), list(copies.values())]), self.device)
        for layer in self.layers.values():
            for stored in (layer.keys, layer.values):
                stored.index_copy_(0, targets, stored.index_select(0, sources))
