"""Chooses the device and the precision, measures free memory, and takes back what samplers hold before training."""

import ctypes
import mmap
import os
import platform
import threading
from functools import cache
from pathlib import Path
from typing import Protocol
from weakref import WeakSet

import psutil
import torch

from burnish.errors import InputError, require_one_precision
from burnish.runtime.logs import warn_once


def choose_device(asked: str | torch.device | None) -> torch.device:
    device = torch.device(asked or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cpu":
        if asked is None and (unused := torch.accelerator.current_accelerator(check_available=True)):
            warn_once(
                f"burnish does not compute on this machine's {unused.type} device, only on CUDA or the CPU. It uses "
                "the CPU, which may be much slower. Set use_cpu=True to hide this notice."
            )
        return device
    if device.type != "cuda" or not torch.cuda.is_available():
        raise InputError(f"Cannot train on {device}: use 'cpu', or 'cuda' on a machine with an NVIDIA GPU.")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def choose_dtype(device: torch.device, bf16: bool | None, fp16: bool | None = None) -> torch.dtype:
    """Choose the dtype to compute in. Unasked, that is bf16 where it is fast, and on any other GPU fp16.

    `bf16=False` alone means fp32, on any hardware.
    """
    require_one_precision(bf16, fp16)
    if fp16:
        if device.type == "cpu":
            warn_once("Most CPUs are many times slower in fp16 than in fp32. Leave fp16 unset unless you are testing.")
        return torch.float16
    if device.type == "cuda":
        fast = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        fast = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    if bf16 and not fast:
        warn_once("This hardware only emulates bf16, which is very slow. Leave bf16 unset for a faster precision.")
    if fast if bf16 is None else bf16:
        return torch.bfloat16
    return torch.float16 if device.type == "cuda" and bf16 is None and fp16 is None else torch.float32


def precision_name(dtype: torch.dtype) -> str:
    return {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}[dtype]


@cache
def keep_freed_memory() -> None:
    """Have glibc reuse large blocks, and back them with huge pages. The process keeps its peak memory until it exits.

    By default glibc hands each block back to the kernel, and a step pays a page fault for every 4 KiB of activations.
    """
    # oneDNN keeps a kernel for each shape of a bf16 product, by default 1,024 of them. A pass needs far fewer, and
    # the next has other shapes. Both of its caches read their size at the first such product.
    for name in ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"):
        os.environ.setdefault(name, "256")
    if platform.libc_ver()[0] != "glibc":
        return
    libc, trim_threshold, mmap_max = ctypes.CDLL(None), -1, -4
    libc.mallopt(trim_threshold, -1)
    libc.mallopt(mmap_max, 0)
    # Grow the heap once, without touching it, so that the advice covers all that is allocated later.
    size = free_memory(torch.device("cpu")) // 2
    libc.malloc.restype = ctypes.c_void_p
    if start := libc.malloc(ctypes.c_size_t(size)):
        libc.madvise(ctypes.c_void_p(start - start % mmap.PAGESIZE), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(start))


def free_memory(device: torch.device) -> int:
    """Return the bytes that this process could still allocate on the device."""
    if device.type == "cpu":
        return max(0, min(psutil.virtual_memory().available, host_memory() - psutil.Process().memory_info().rss))
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return min(free + torch.cuda.memory_reserved(device), allowed) - torch.cuda.memory_allocated(device)


def host_memory() -> int:
    """Return the bytes that the host has, or that a container has been given of them."""
    total, container = psutil.virtual_memory().total, Path("/sys/fs/cgroup/memory.max")
    limit = container.read_text().strip() if container.exists() else "max"
    return int(total if limit == "max" else min(total, int(limit)))


class MemoryHolder(Protocol):
    def release_for_training(self) -> None:
        """Free whatever would be in the way of a training step."""


class _Holders(threading.local):
    """The holders of each thread, since only the thread that runs one knows that it is not in the middle of a pass."""

    def __init__(self) -> None:
        self.all = WeakSet[MemoryHolder]()


_holders = _Holders()


def register_holder(holder: MemoryHolder) -> None:
    _holders.all.add(holder)


def reclaim_memory(*, besides: MemoryHolder | None = None) -> None:
    for holder in list(_holders.all):
        if holder is not besides:
            holder.release_for_training()
