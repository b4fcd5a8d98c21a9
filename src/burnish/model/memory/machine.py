"""The memory that one process has to train in."""

import ctypes
import platform
import sys
from dataclasses import dataclass
from typing import Self

import psutil
import torch

from burnish.distributed.world import ALONE, World
from burnish.model.hardware import free_memory, host_memory

_CPU = torch.device("cpu")
_MALLINFO_FIELDS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"


@dataclass(frozen=True)
class Machine:
    """All sizes are in bytes."""

    device_type: str
    capacity: float  # what the process can have on its device in all
    used: float = 0  # of that, what it has now
    host: float = 0  # what is free on the host, for a GPU to offload to
    reclaimable: float = 0  # what a CPU could gain if other programs were swapped out

    @classmethod
    def present(cls, device: torch.device, world: World = ALONE) -> Self:
        """Measure what every rank can count on. The ranks of one host share its memory. All call this together."""
        host = free_memory(_CPU) / world.local_size
        if device.type == "cuda":
            used, free, reclaimable = torch.cuda.memory_allocated(device), float(free_memory(device)), 0.0
        else:
            used = min(resident := psutil.Process().memory_info().rss, _allocated_on_host())
            free, host = host + resident - used, 0.0
            reclaimable = max(0.0, (host_memory() + psutil.swap_memory().total) / world.local_size - used - free)
        ranks = world.gather((used, free, host, reclaimable))
        used, free = min((each[:2] for each in ranks), key=lambda sizes: sizes[1])
        return cls(device.type, used + free, used, min(each[2] for each in ranks), min(each[3] for each in ranks))


class _MallocInfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in _MALLINFO_FIELDS.split()]


def _allocated_on_host() -> int:
    """Return what glibc has handed out, with the mapped files. The heap that it keeps after a run is free again."""
    if platform.libc_ver()[0] != "glibc" or not (mallinfo := getattr(ctypes.CDLL(None), "mallinfo2", None)):
        return sys.maxsize
    mallinfo.restype = _MallocInfo
    return int((info := mallinfo()).uordblks + info.hblkhd + psutil.Process().memory_info().shared)
