"""What a piece of code asked of the card."""

import ctypes
from contextlib import contextmanager
from dataclasses import dataclass, fields

import torch
from torch._dynamo.utils import counters

MIB, GIB = 2**20, 2**30


@dataclass
class Counts:
    launches: int = 0  # of any kernel or matrix product; a replay adds none
    triton_launches: int = 0  # of compiled code and Triton's kernels
    waits: int = 0  # of the host for the device
    captures: int = 0
    replays: int = 0
    copied: int = 0  # bytes within the device, by plain copies and not by kernels
    pinned: int = 0  # bytes of the host's memory that were pinned, less those that were given back
    allocated: int = 0  # bytes that torch's allocator handed out, freed or not
    compiles: int = 0  # graphs that torch.compile traced


def totals():
    """Since the process began."""
    driver = ctypes.CDLL("libcuda.so.1")
    of_torch = {
        "allocated": torch.cuda.memory_stats().get("allocated_bytes.all.allocated", 0),
        "compiles": counters["stats"]["unique_graphs"],
    }
    names = [field.name for field in fields(Counts) if field.name not in of_torch]
    return Counts(**{name: ctypes.c_long.in_dll(driver, f"null_{name}").value for name in names}, **of_torch)


@contextmanager
def counting():
    """Yields `Counts` that are filled in when the block ends."""
    counts, before = Counts(), totals()
    yield counts
    for name, total in vars(totals()).items():
        setattr(counts, name, total - getattr(before, name))


def peak_gib():
    return torch.cuda.max_memory_allocated() / GIB
