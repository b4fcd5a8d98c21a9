"""Attention over the paged cache as one Triton kernel, for prefill and decoding. Its plain twin is `PlainBackend`."""

from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from burnish.kernels.attention import Attention, AttentionFactory, Scoring, Window
from burnish.kernels.paged_attention import paged_attention
from burnish.objectives.loss import upload
from burnish.sampling.engine.attention import DecodeAttention, cache_of, page_table
from burnish.sampling.engine.pages import PAGE_SIZE
from burnish.sampling.engine.scheduler import Prefill, ScheduledRequest


class TritonBackend:
    """The kernel finds the page table by an address on the device, so a graph serves tables of every width."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._table = torch.empty(0)
        self._table_address = torch.zeros(2, dtype=torch.int64, device=device)  # and its width

    def padded(self, num_tokens: int) -> int:
        return max(2, num_tokens)  # a size of 1 would be compiled as a case of its own

    def prefill(self, prefills: list[Prefill]) -> AttentionFactory:
        self._set_table([prefill.pages for prefill in prefills])
        indices = np.concatenate([np.arange(prefill.start, prefill.stop) for prefill in prefills])
        rows = np.repeat(np.arange(len(prefills)), [prefill.stop - prefill.start for prefill in prefills])
        padding = (0, self.padded(len(rows)) - len(rows))
        rows, indices = np.pad(rows, padding, "edge"), np.pad(indices, padding, constant_values=-1)
        return partial(_Paged, self._table_address, upload(rows, self._device), upload(indices, self._device), False)

    def decode(self, rows: list[ScheduledRequest]) -> DecodeAttention:
        self._set_table([row.pages for row in rows])
        return self._step

    def _step(self, indices: Tensor, window: Window) -> Attention:
        return _Paged(self._table_address, torch.arange(len(indices), device=self._device), indices, True, window)

    def _set_table(self, rows: list[list[int]]) -> None:
        self._table = upload(page_table(rows).astype(np.int32), self._device)
        self._table_address.copy_(upload(np.array([self._table.data_ptr(), self._table.shape[1]]), self._device))


class _Paged(Attention):
    def __init__(self, table_address: Tensor, rows: Tensor, indices: Tensor, decoding: bool, window: Window) -> None:
        self._places = table_address, rows, indices, window.first(indices)
        self._decoding = torch.tensor(decoding)  # as a tensor, so that one compiled layer serves both kinds of pass

    def __call__(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        layer = cache_of(module)
        new = [x[0].transpose(0, 1).to(layer.dtype).contiguous() for x in (query, key, value)]
        settings = scoring.sinks, scoring.scale, scoring.softcap or 0.0, PAGE_SIZE
        return paged_attention(*new, layer.addresses, *self._places, self._decoding, *settings)[None]
