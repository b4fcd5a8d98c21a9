"""Keeps tensors in the host's memory, which the GPU's kernels then read and write over the bus.

Such a tensor is still on `cuda` to torch, and any operation takes it. CUDA gives pinned memory the same address on the
host and on the GPU. It is asked of the driver, since torch's allocator would round each tensor up to a power of two.
On a CPU a tensor moves too, to ordinary memory, so that all but the pinning can be tested there.
"""

import ctypes
import os
import weakref
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from burnish.errors import InputError
from burnish.model.hardware import free_memory

_CPU = torch.device("cpu")
_PORTABLE_AND_MAPPED = 3  # flags of cuMemHostAlloc
_REMEDY = "Train with LoRA or an 8-bit optimizer, or on a machine with more memory."


class _HostBlock:
    """Bytes of the host's memory. torch and numpy hold this object for as long as any tensor uses them."""

    def __init__(self, size: int, device: torch.device) -> None:
        if device.type == "cuda":
            self.address = _pin(size, device)
            weakref.finalize(self, _unpin, self.address, device, os.getpid()).atexit = False
        else:
            self._memory = torch.empty(size, dtype=torch.uint8)
            self.address = self._memory.data_ptr()
        self._interface = {"shape": (size,), "typestr": "|u1", "data": (self.address, False), "version": 3}
        _blocks[self.address] = self

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return self._interface

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return self._interface

    def view(self, like: Tensor, device: torch.device) -> Tensor:
        """Return these bytes as a tensor on `device` that is laid out as `like` is."""
        memory = torch.as_tensor(self, device=device) if device.type == "cuda" else torch.from_numpy(np.asarray(self))
        layout = like.storage_offset(), like.shape, like.stride()
        return torch.empty(0, dtype=like.dtype, device=device).set_(memory.untyped_storage(), *layout)


_blocks = weakref.WeakValueDictionary[int, _HostBlock]()  # by address
_unused: list[tuple[int, torch.device]] = []  # pinned blocks that have yet to be freed


def copy_to_host(tensor: Tensor, device: torch.device) -> Tensor:
    """Return a copy on `device` whose memory is the host's. The tensor must not be empty."""
    if device.type == "cuda" and not _kernels_reach_host(device):
        raise InputError(f"Kernels on {device} cannot use the host's memory, so nothing can be offloaded. {_REMEDY}")
    return _empty_like(tensor, device).copy_(tensor.detach())


def move_to_host(tensor: Tensor) -> None:
    """Change where this tensor keeps its numbers, for all who hold it. Views of it keep the old memory."""
    if tensor.numel() and not is_on_host(tensor):
        tensor.data = copy_to_host(tensor, tensor.device)


def is_on_host(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return is_plain and tensor.untyped_storage().data_ptr() in _blocks


def view_on_cpu(tensor: Tensor) -> Tensor:
    """Return a tensor that was moved as a CPU tensor with the same memory, and any other as it is."""
    if not is_on_host(tensor):
        return tensor
    if tensor.is_cuda:
        torch.cuda.synchronize(tensor.device)  # kernels may still be writing to it
    return _blocks[tensor.untyped_storage().data_ptr()].view(tensor, _CPU)


def _empty_like(tensor: Tensor, device: torch.device) -> Tensor:
    """Keep the order of its dimensions, since fused kernels want equal strides."""
    return _HostBlock(tensor.nbytes, device).view(torch.empty_like(tensor, device="meta"), device)


@cache
def _kernels_reach_host(device: torch.device) -> bool:
    """Try a copy to such memory, a kernel that reads and writes it, and a copy from it."""
    values = torch.arange(4096.0, device=device)
    doubled = _empty_like(values, device).copy_(values).mul_(2)
    return all(torch.equal(each, torch.arange(4096.0) * 2) for each in (doubled.cpu(), view_on_cpu(doubled)))


@cache
def _driver() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise InputError(f"Offloading needs NVIDIA's driver for Linux, which did not load. {_REMEDY}") from error


def _pin(size: int, device: torch.device) -> int:
    _free_unused()
    address = ctypes.c_void_p()
    with torch.cuda.device(device):
        torch.cuda.synchronize()  # gives this thread the context that the driver needs
        # Pinned pages cannot be swapped, so Linux may end the process before the driver refuses.
        fits = size <= free_memory(_CPU)
        if not fits or _driver().cuMemHostAlloc(ctypes.byref(address), ctypes.c_size_t(size), _PORTABLE_AND_MAPPED):
            raise InputError(
                f"The host cannot pin another {size / 2**30:.2f} GiB for the weights and optimizer state that do not "
                f"fit on the GPU. It has {free_memory(_CPU) / 2**30:.1f} GiB free. {_REMEDY}"
            )
    return address.value or 0


def _unpin(address: int, device: torch.device, owner: int) -> None:
    if os.getpid() == owner:  # a fork cannot use CUDA
        _unused.append((address, device))
        _free_unused()


def _free_unused() -> None:
    """Wait for the kernels that may still use each block, unless a graph is being captured, which that would spoil."""
    while _unused and not torch.cuda.is_current_stream_capturing():
        address, device = _unused.pop()
        with torch.cuda.device(device):
            torch.cuda.synchronize()
            _driver().cuMemFreeHost(ctypes.c_void_p(address))
