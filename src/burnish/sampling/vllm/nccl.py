"""The sending end of an NCCL communicator. vLLM's workers join by a bare id, which no torch process group does."""

import ctypes
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor

from burnish.errors import InputError, first_line

# ncclDataType_t and ncclRedOp_t, as in nccl.h
DTYPES = {torch.int8: 0, torch.uint8: 1, torch.int32: 2, torch.int64: 4}
DTYPES |= {torch.float16: 6, torch.float32: 7, torch.float64: 8, torch.bfloat16: 9}
_SUM = 0


class NcclError(Exception):
    pass


class _Id(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


class Sender:
    """Rank 0 of `size`. `join` and `send` block until the others do the same, or another thread calls `abort`."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._size, self._device, self._id = size, device, _Id()
        self._handle: ctypes.c_void_p | None = None
        self._is_aborted = False
        _call("ncclGetUniqueId", ctypes.byref(self._id))

    @property
    def id(self) -> bytes:
        return bytes(self._id)

    def join(self) -> None:
        with self._queue() as stream:
            handle = ctypes.c_void_p()
            _call("ncclCommInitRank", ctypes.byref(handle), self._size, self._id, 0)
            self._handle = handle
            if self._is_aborted:  # while there was nothing yet to abort
                self.abort()
            one = torch.zeros(1, dtype=torch.float32, device=self._device)
            self._collective("ncclAllReduce", one, _SUM, stream)  # vLLM's workers warm up with this, and wait for it

    def send(self, tensors: Iterable[Tensor]) -> None:
        """A broadcast for each, with one at a time on the device."""
        with self._queue() as stream:
            for tensor in tensors:
                self._collective("ncclBroadcast", tensor.to(self._device).contiguous(), 0, stream)

    def abort(self) -> None:
        """A broadcast whose receiver has died would otherwise hold the device for ever."""
        self._is_aborted = True
        handle, self._handle = self._handle, None
        if handle is not None:
            library().ncclCommAbort(handle)

    def _collective(self, name: str, tensor: Tensor, root_or_op: int, stream: int) -> None:
        if (handle := self._handle) is None:
            raise NcclError("the transfer was given up")
        place = ctypes.c_void_p(tensor.data_ptr())
        count, dtype = ctypes.c_size_t(tensor.numel()), DTYPES[tensor.dtype]
        _call(name, place, place, count, dtype, root_or_op, handle, ctypes.c_void_p(stream))

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        """Not the training thread's, which may be at work while a server that has returned is sent the weights."""
        return torch.cuda.Stream(self._device)

    @contextmanager
    def _queue(self) -> Iterator[int]:
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            yield self._stream.cuda_stream
            self._stream.synchronize()


@cache
def library() -> Any:
    """The copy that torch has loaded, unless the variable that vLLM reads names another."""
    name = os.environ.get("VLLM_NCCL_SO_PATH") or ("librccl.so.1" if torch.version.hip else "libnccl.so.2")
    try:
        loaded = ctypes.CDLL(name)
    except OSError as error:
        raise InputError(
            f'vllm_weight_transfer="nccl" cannot load NCCL ({first_line(error)}). Set VLLM_NCCL_SO_PATH to the '
            'library, or use vllm_weight_transfer="folder".'
        ) from None
    loaded.ncclGetErrorString.restype = ctypes.c_char_p
    return loaded


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(library(), name)(*arguments):
        raise NcclError(f"{name}: {library().ncclGetErrorString(status).decode()}")
