"""Keeps the inputs of recomputed layers in the host's memory, from the forward pass until the backward pass.

On a GPU the copies run on a stream of their own: an input leaves while its layer computes, and comes back while the
layer above runs its backward pass. Device memory is allocated on the computing stream alone, and is freed only after
that stream has been told to wait for the copy, so it can be used again at once.
"""

import weakref
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor

# torch rounds each pinned allocation up to a power of two. Equal pieces waste little, and serve every length.
PIECE_BYTES = 2**24


class OffloadedInputs:
    """The layers' inputs in one forward pass."""

    def __init__(self) -> None:
        self._latest: Callable[[], _HostCopy | None] = lambda: None

    def run(self, checkpointed: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a layer that keeps only its arguments, and move its hidden states, which come first, to the host."""
        if not args and "hidden_states" in kwargs:  # a checkpoint holds named arguments out of our reach
            args = (kwargs.pop("hidden_states"),)
        if not (torch.is_grad_enabled() and args and isinstance(args[0], Tensor)):
            return checkpointed(*args, **kwargs)
        hidden, version = args[0], args[0]._version
        copy = _HostCopy(hidden, self._latest)
        self._latest = weakref.ref(copy)
        # Autograd holds on to these hooks, so `pack` must not hold on to the tensor.
        waiting = {id(hidden): copy}

        def pack(tensor: Tensor) -> "Tensor | _HostCopy":
            return waiting.pop(id(tensor), None) or tensor.detach()

        try:
            with torch.autograd.graph.saved_tensors_hooks(pack, _unpack):
                output = checkpointed(*args, **kwargs)
        finally:
            copy.wait()
        if hidden._version != version:  # autograd would say so too, but does not look at what hooks have packed
            raise RuntimeError("A layer changed its input in place, so it cannot be recomputed from it.")
        return output


class _HostCopy:
    """One tensor's memory, in pieces on the host. `below` returns the copy that the backward pass will need next."""

    _copied: Any = None  # the event that ends a copy which the computing stream has not waited for

    def __init__(self, tensor: Tensor, below: Callable[[], "_HostCopy | None"]) -> None:
        self._below, self._device, self._dtype = below, tensor.device, tensor.dtype
        self._layout = tensor.size(), tensor.stride(), tensor.storage_offset()
        memory = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
        self._size, parts = len(memory), memory.split(PIECE_BYTES)
        self._pieces = [
            torch.empty(PIECE_BYTES, dtype=torch.uint8, device="cpu", pin_memory=tensor.is_cuda)[: len(part)]
            for part in parts
        ]
        self._fetched: Tensor | None = None
        self._start(self._pieces, list(parts))

    def take(self) -> Tensor:
        """Return the tensor, and begin to fetch the one below."""
        memory, self._fetched = self._fetch(), None
        self.wait()
        if below := self._below():
            below._fetch()
        return memory.view(self._dtype).as_strided(*self._layout)

    def wait(self) -> None:
        """Have the computing stream wait for the latest copy. The host does not."""
        if self._copied is not None:
            self._computing.wait_event(self._copied)
            self._copied = None

    def __del__(self) -> None:
        """A pass that ends early frees memory that may still be being written."""
        self.wait()

    def _fetch(self) -> Tensor:
        if self._fetched is None:
            self._fetched = torch.empty(self._size, dtype=torch.uint8, device=self._device)
            self._start(list(self._fetched.split(PIECE_BYTES)), self._pieces)
        return self._fetched

    def _start(self, targets: list[Tensor], sources: list[Tensor]) -> None:
        stream = _copying_stream(self._device) if self._device.type == "cuda" else None
        if stream is not None:  # earlier kernels may still write the source, or use the memory that the target took
            self._computing = torch.cuda.current_stream(self._device)
            stream.wait_stream(self._computing)
        with nullcontext() if stream is None else torch.cuda.stream(stream):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=stream is not None)
        self._copied = None if stream is None else stream.record_event()


def _unpack(packed: Tensor | _HostCopy) -> Tensor:
    return packed.take() if isinstance(packed, _HostCopy) else packed


@cache
def _copying_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)
