"""Sends weights from the first rank's GPU to a server's, by vLLM's own transfer over NCCL."""

import asyncio
import base64
import ctypes
import os
import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import Tensor

from burnish.distributed.collectives import on_first
from burnish.distributed.world import World
from burnish.errors import InputError, first_line
from burnish.model.export import LayerWeights, stream_to_first_rank
from burnish.model.policy import Policy
from burnish.runtime.serialization import dtype_name
from burnish.sampling.vllm.client import Server, ServerError, WorkerError
from burnish.sampling.vllm.weight_sender import WeightSender, WeightUpdate

# ncclDataType_t and ncclRedOp_t, as in nccl.h
DTYPES = {torch.int8: 0, torch.uint8: 1, torch.int32: 2, torch.int64: 4}
DTYPES |= {torch.float16: 6, torch.float32: 7, torch.float64: 8, torch.bfloat16: 9}
_SUM = 0
_USE_A_FOLDER = 'Use vllm_weight_transfer="folder".'
_ABORT_SECONDS = 5


class NcclSender(WeightSender):
    """Sends weights over a communicator for each server, so that one that dies takes no other along.

    An update is a copy in the first rank's CPU memory, since a server may return while a step changes the weights.
    """

    def __init__(self, policy: Policy, world: World) -> None:
        _require_gpu(policy.device)
        on_first(world, lambda: bool(library()))
        super().__init__(policy, world)
        self._parts: dict[str, list[LayerWeights]] = {}
        self._communicators: dict[Server, Communicator] = {}

    def pack(self) -> WeightUpdate:
        label = self._next_label()

        def keep(parts: Iterator[LayerWeights]) -> None:
            self._parts[label] = kept = list(parts)
            if unexpected := {tensor.dtype for part in kept for tensor in part.values()} - DTYPES.keys():
                raise InputError(f"NCCL cannot carry the model's tensors of {unexpected.pop()}. {_USE_A_FOLDER}")

        stream_to_first_rank(self._policy, self._world, keep)
        return WeightUpdate(self._policy.version, None, label)

    async def install(self, server: Server, update: WeightUpdate) -> None:
        held = await server.require_weights_label()
        is_known = held.startswith(self._run)
        try:
            if held != update.label and not (is_known and server in self._communicators):
                await self._connect(server)
            async with server.paused():
                if held != update.label:
                    async with server.replacing_weights(update.label):
                        await self._send(server, self._parts[update.label], is_known)
        except BaseException as error:
            self._drop(server)
            if isinstance(error, NcclError):
                raise ServerError(f"its NCCL transfer failed ({error}; NCCL_DEBUG=WARN shows why)") from None
            raise

    def discard(self, update: WeightUpdate) -> None:
        self._parts.pop(update.label, None)

    def close(self) -> None:
        self._parts.clear()
        for aborting in [self._drop(server) for server in list(self._communicators)]:
            aborting.join(_ABORT_SECONDS)

    async def _connect(self, server: Server) -> None:
        self._drop(server)
        size = 1 + await _num_workers(server)
        try:
            await server.command("/shutdown_weight_transfer_engine")  # its end of any earlier communicator
        except ServerError as error:
            if "during a weight update" not in str(error):
                raise
            raise InputError(
                f"The server at {server.url} is within an update that was cut short. Restart it."
            ) from None
        self._communicators[server] = communicator = Communicator(size, self._policy.device)
        rendezvous = {
            "nccl_unique_id_b64": base64.b64encode(communicator.id).decode(),
            "rank_offset": 1,
            "world_size": size,
        }
        body = {"init_info": rendezvous | {"packed": False}}
        await _both(server.command("/init_weight_transfer_engine", body), communicator.join)

    async def _send(self, server: Server, parts: list[LayerWeights], is_known: bool) -> None:
        await server.command("/start_weight_update")
        for part in parts:
            contents = {
                "names": list(part),
                "dtype_names": [dtype_name(tensor.dtype) for tensor in part.values()],
                "shapes": [list(tensor.shape) for tensor in part.values()],
            }
            send = partial(self._communicators[server].send, part.values())
            try:
                await _both(server.command("/update_weights", {"update_info": contents}), send)
            except WorkerError as error:
                if is_known or "NCCL" in str(error):
                    raise
                raise server.load_failure(error) from None
        await server.command("/finish_weight_update", {})

    def _drop(self, server: Server) -> threading.Thread:
        """Abort a server's communicator in the background, since that waits for the device."""
        communicator = self._communicators.pop(server, None)
        (thread := threading.Thread(target=communicator.abort if communicator else None, daemon=True)).start()
        return thread


class NcclError(Exception):
    pass


class _Id(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


class Communicator:
    """Rank 0 of an NCCL group. `join` and `send` block until the others do so too, or another thread calls `abort`."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._size, self._device, self._id = size, device, _Id()
        self._handle: ctypes.c_void_p | None = None
        self._is_aborted = False
        _call("ncclGetUniqueId", ctypes.byref(self._id))
        self.id = bytes(self._id)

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
        """Broadcast each tensor, with only one at a time on the device."""
        with self._queue() as stream:
            for tensor in tensors:
                self._collective("ncclBroadcast", tensor.to(self._device).contiguous(), 0, stream)

    def abort(self) -> None:
        """Give up, since a broadcast whose receiver has died would otherwise hold the device for ever."""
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
        """A stream apart from training's, which may be at work while a server that has returned is sent the weights."""
        return torch.cuda.Stream(self._device)

    @contextmanager
    def _queue(self) -> Iterator[int]:
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            yield self._stream.cuda_stream
            self._stream.synchronize()


@cache
def library() -> Any:
    """Load the NCCL that torch uses, unless the variable that vLLM reads names another."""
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


def _require_gpu(device: torch.device) -> None:
    if device.type != "cuda":
        raise InputError(f'vllm_weight_transfer="nccl" sends from a GPU, and the model is on {device}. {_USE_A_FOLDER}')


async def _num_workers(server: Server) -> int:
    """Count a server's workers, and check its settings now: a wait for workers cannot be called off."""
    settings = await server.command("/server_info", method="GET", params={"config_format": "json"})
    size = await server.command("/get_world_size", method="GET")
    try:
        backend = (settings["vllm_config"]["weight_transfer_config"] or {}).get("backend")
        count = int(size["world_size"])
    except (LookupError, TypeError, ValueError, AttributeError):
        raise ServerError("its account of its settings is malformed") from None
    if backend != "nccl":
        raise InputError(
            f"The server at {server.url} takes no weights over NCCL. Start it with "
            """--weight-transfer-config '{"backend": "nccl"}'."""
        )
    return count


async def _both(request: Awaitable[Any], blocking: Callable[[], object]) -> None:
    """Run the two ends of a collective. Nobody waits for the thread, since its peer may never come."""
    outcome = Future[object]()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(blocking())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="burnish-nccl", daemon=True).start()
    ends = [asyncio.ensure_future(request), asyncio.wrap_future(outcome)]
    try:
        await asyncio.gather(*ends)
    finally:
        for end in ends:
            end.cancel()
