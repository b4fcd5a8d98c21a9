"""From the training thread to a fleet: the thread that the fleet runs on, and how all ranks hand it new weights."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from burnish.distributed.collectives import on_first, together
from burnish.distributed.world import world
from burnish.errors import InputError
from burnish.model.policy import Policy
from burnish.runtime.threads import waited
from burnish.sampling.vllm.checking import Probe
from burnish.sampling.vllm.pool import Release, ServerPool
from burnish.sampling.vllm.weight_sender import WeightSender

T = TypeVar("T")


@dataclass(eq=False)
class Link:
    """The first `update` opens it. Several samplers may share one."""

    policy: Policy
    addresses: list[str] = field(repr=False)
    timeout: float
    make_shipper: Callable[[], WeightSender]
    make_probe: Callable[[], Probe]
    context: int = 0  # as for a `ServerPool`
    _open: "_Open | None" = None
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def update(self) -> None:
        """All ranks call this together. Requests that are made afterwards get these weights, or newer ones."""
        ranks, state = world(), (self.policy.version, self.policy.weights.changes)
        if self._open is None:
            shipper = self.make_shipper()
            fleet = ServerPool(self.addresses, shipper, rank=ranks.rank, timeout=self.timeout, context=self.context)
            self._open = _Open(fleet, shipper)
        link = self._open
        if link.shipped == state:
            return
        release = Release(link.num_releases, link.shipper.pack(), self.make_probe())
        link.num_releases += 1
        with together(ranks):
            self._run(lambda fleet: fleet.announce(release))
        holding = on_first(ranks, lambda: self._run(lambda fleet: fleet.install(release)))
        if not ranks.is_first:
            self._run(lambda fleet: fleet.follow(release, holding))
        needed = set[int]().union(*ranks.gather(self._run(ServerPool.needed)))
        for shipment in self._run(partial(ServerPool.retire, needed=needed)):
            link.shipper.discard(shipment)
        link.shipped = state

    def submit(self, call: Callable[[ServerPool], Coroutine[Any, Any, T]]) -> Future[T]:
        """From any thread."""
        with self._lock:
            if self._open is None:
                raise InputError("The servers have not been given the weights. Call the sampler's update() first.")
            return asyncio.run_coroutine_threadsafe(call(self._open.fleet), self._open.loop)

    def close(self) -> None:
        """Cancel what is under way, and leave nothing behind. It has no word with another rank."""
        with self._lock:
            link, self._open = self._open, None
        if link is not None:
            link.close()

    def _run(self, call: Callable[[ServerPool], Coroutine[Any, Any, T]]) -> T:
        return waited(self.submit(call))


class _Open:
    def __init__(self, fleet: ServerPool, shipper: WeightSender) -> None:
        self.fleet, self.shipper = fleet, shipper
        self.num_releases = 0
        self.shipped: object = None
        self.loop, self._is_over = asyncio.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(target=self._serve, name="burnish-vllm", daemon=True)
        self._thread.start()

    def close(self) -> None:
        try:
            self.loop.call_soon_threadsafe(self._is_over.set)
            self._thread.join()
        finally:
            self.shipper.close()

    def _serve(self) -> None:
        async def live() -> None:
            await self._is_over.wait()
            await self.fleet.close()

        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            runner.run(live())
