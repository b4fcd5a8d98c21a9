"""Connects the training thread to a pool of servers, and sends them new weights in the way that suits the model."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from burnish.distributed.collectives import on_first, together
from burnish.distributed.world import world
from burnish.errors import InputError
from burnish.model.load import base_model, has_adapter
from burnish.model.merging import adapted_modules
from burnish.model.policy import Policy
from burnish.model.saving import embeddings
from burnish.runtime.logs import log
from burnish.runtime.threads import waited
from burnish.sampling.vllm.adapters import obstacle
from burnish.sampling.vllm.checking import Probe
from burnish.sampling.vllm.folders import AdapterSender, FullModelSender
from burnish.sampling.vllm.nccl import NcclSender
from burnish.sampling.vllm.pool import Release, ServerPool
from burnish.sampling.vllm.weight_sender import WeightSender

T = TypeVar("T")


@dataclass(eq=False)
class Connection:
    """Runs a `ServerPool` on a thread of its own, from the first `update` on. Several samplers may share one."""

    policy: Policy
    addresses: list[str] = field(repr=False)
    timeout: float
    make_sender: Callable[[], WeightSender]
    make_probe: Callable[[], Probe]
    context: int = 0  # as for a `ServerPool`
    _session: "_Session | None" = None
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def update(self) -> None:
        """Send the present weights, which all later requests get, or newer ones. All ranks call this together."""
        ranks, state = world(), (self.policy.version, self.policy.weights.changes)
        if self._session is None:
            sender = self.make_sender()
            pool = ServerPool(self.addresses, sender, rank=ranks.rank, timeout=self.timeout, context=self.context)
            self._session = _Session(pool, sender)
        session = self._session
        if session.sent == state:
            return
        release = Release(session.num_releases, session.sender.pack(), self.make_probe())
        session.num_releases += 1
        with together(ranks):
            self._run(lambda pool: pool.announce(release))
        holding = on_first(ranks, lambda: self._run(lambda pool: pool.install(release)))
        if not ranks.is_first:
            self._run(lambda pool: pool.follow(release, holding))
        needed = set[int]().union(*ranks.gather(self._run(ServerPool.needed)))
        for update in self._run(partial(ServerPool.retire, needed=needed)):
            session.sender.discard(update)
        session.sent = state

    def submit(self, call: Callable[[ServerPool], Coroutine[Any, Any, T]]) -> Future[T]:
        """Start a call on the pool's thread. Any thread may do so."""
        with self._lock:
            if self._session is None:
                raise InputError("The servers have not been given the weights. Call the sampler's update() first.")
            return asyncio.run_coroutine_threadsafe(call(self._session.pool), self._session.loop)

    def close(self) -> None:
        """Cancel what is under way, and leave nothing behind. It needs no other rank."""
        with self._lock:
            session, self._session = self._session, None
        if session is not None:
            session.close()

    def _run(self, call: Callable[[ServerPool], Coroutine[Any, Any, T]]) -> T:
        return waited(self.submit(call))


class _Session:
    def __init__(self, pool: ServerPool, sender: WeightSender) -> None:
        self.pool, self.sender = pool, sender
        self.num_releases = 0
        self.sent: object = None
        self.loop, self._is_over = asyncio.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(target=self._serve, name="burnish-vllm", daemon=True)
        self._thread.start()

    def close(self) -> None:
        try:
            self.loop.call_soon_threadsafe(self._is_over.set)
            self._thread.join()
        finally:
            self.sender.close()

    def _serve(self) -> None:
        async def live() -> None:
            await self._is_over.wait()
            await self.pool.close()

        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            runner.run(live())


def choose_sender(policy: Policy, *, folder: Path, transfer: str) -> WeightSender:
    """Choose how the weights reach the servers, or say why they cannot. All ranks call this together."""
    if transfer not in ("folder", "merged", "nccl"):
        raise InputError(f'weight_transfer={transfer!r} is unknown: make it "folder", "merged" or "nccl".')
    model = policy.unsharded_model
    if has_adapter(model):
        reason = obstacle(model) if transfer == "folder" else f"vllm_weight_transfer is {transfer!r}"
        if reason is None:
            return AdapterSender(policy, folder, world())
        _require_mergeable(model, reason)
        log.info(f"The vLLM servers get the whole model, with the adapter merged in, because {reason}.")
    return NcclSender(policy, world()) if transfer == "nccl" else FullModelSender(policy, folder, world())


def _require_mergeable(model: Any, reason: str) -> None:
    refused = f"The vLLM servers cannot get the adapter by itself, because {reason}"
    if getattr(model, "is_quantized", False):
        raise InputError(
            f"{refused}, and a quantized model cannot hold it merged. Train a plain LoRA adapter with "
            'vllm_weight_transfer="folder", or load the model without quantization.'
        )
    tables, adapted = embeddings(model), adapted_modules(base_model(model)).values()
    first, last = set(tables[0].parameters()), set(tables[-1].parameters())
    if any(table in adapted for table in tables) and first & last and first != last:
        raise InputError(
            f"{refused}, and merging it would untie the embeddings from the head, which a server keeps tied. Leave "
            "both out of the adapter, or put both in modules_to_save with ensure_weight_tying=True."
        )
