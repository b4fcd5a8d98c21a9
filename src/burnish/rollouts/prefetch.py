"""Starts generation batches before the steps that train on them, and hands each over in its turn.

Batches are numbered, and their rows follow from the number. So a checkpoint needs nothing of those in flight: a resumed
run starts them again.
"""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, replace
from statistics import fmean

from burnish.data import PromptRow
from burnish.rollouts.background import Worker
from burnish.rollouts.collector import Collected, Collector, RankResult
from burnish.rollouts.main_thread import MainThreadQueue
from burnish.runtime.logs import log
from burnish.runtime.progress import phase
from burnish.runtime.threads import watching_signals
from burnish.sampling.base import BaseSampler


@dataclass(frozen=True)
class BatchRequest:
    """Asks `collect` for `n` episodes of each row."""

    collect: Collector
    rows: list[PromptRow]
    n: int


class BatchSchedule:
    """Says which steps train on which batch. Here each step has a batch of its own, and uses it once."""

    def first_batch(self, step: int) -> int:
        """Return the first batch that no step before this one has used."""
        return step

    def steps_of(self, batch: int) -> range:
        """Return the steps that train on a batch."""
        return range(batch, batch + 1)


@dataclass(frozen=True)
class _PendingBatch:
    request: BatchRequest
    result: Future[RankResult]


class RolloutPrefetcher:
    """Starts each batch once its last step is at most `max_staleness` away. At 0, a batch is collected when taken.

    All ranks make the same calls. `request_of` gives None for a batch that needs no sampling.
    """

    def __init__(
        self, max_staleness: int, schedule: BatchSchedule, request_of: Callable[[int], BatchRequest | None]
    ) -> None:
        self.max_staleness, self._schedule, self._request_of = max_staleness, schedule, request_of
        self._pending: dict[int, _PendingBatch | None] = {}
        self._main_thread: MainThreadQueue | None = None
        self._step, self._max_steps, self._blocked_seconds = 0, 0, 0.0
        self._in_use: dict[int, tuple[BaseSampler, list[int]]] = {}  # by batch: its sampler, and its episodes' versions

    @contextmanager
    def running(self, max_steps: int) -> Iterator[None]:
        """Allow batches to run ahead within this block, and discard those that are left at its end."""
        if not self.max_staleness:
            yield
            return
        if (num_uses := len(self._schedule.steps_of(0))) > self.max_staleness:
            log.warning(
                f"A generation batch is trained on for {num_uses} steps, so max_staleness={self.max_staleness} leaves "
                f"no room to sample ahead. Raise it to {num_uses} or more."
            )
        self._main_thread, self._max_steps = MainThreadQueue(), max_steps
        try:
            with watching_signals():
                yield
        finally:
            self._main_thread.close()
            discarded, self._main_thread, self._pending = list(filter(None, self._pending.values())), None, {}
            if discarded:
                log.info(
                    "The episodes in flight for %d prompts are discarded. A resumed run samples those prompts again.",
                    sum(len(pending.request.rows) for pending in discarded),
                )

    def advance(self, step: int) -> None:
        """Start the batches that are due, and decode for them. Call this at the start of each step."""
        if self._main_thread is None:
            return
        started, batch, self._step = time.perf_counter(), self._schedule.first_batch(step), step
        self._in_use = {
            number: used for number, used in self._in_use.items() if step in self._schedule.steps_of(number)
        }
        while self._is_due(uses := self._schedule.steps_of(batch)):
            if batch not in self._pending:
                request = self._request_of(batch)
                self._pending[batch] = self._start(request, uses[0]) if request else None
            batch += 1
        with phase("sampling"):
            self._main_thread.serve()
        self._blocked_seconds += time.perf_counter() - started

    def take(self, batch: int, request: BatchRequest | None = None) -> Collected:
        """Return a scheduled batch, waiting for it if need be. Passing its `request` saves building that again."""
        if pending := self._pending.get(batch):
            request, collected = pending.request, self._wait_for(pending)
        else:
            request = request or self._request_of(batch)
            assert request is not None
            collected = self.collect(request)
        self._pending = {number: other for number, other in self._pending.items() if number > batch}
        if self._main_thread is not None:
            self._in_use[batch] = request.collect.sampler, collected.versions
        return collected

    def collect(self, request: BatchRequest) -> Collected:
        """Collect a batch that is not in the schedule, from the present weights."""
        if self._main_thread is None:
            return request.collect(request.rows, request.n)
        started = time.perf_counter()
        pending = self._start(request, self._step)
        self._blocked_seconds += time.perf_counter() - started
        return self._wait_for(pending)

    def staleness(self) -> dict[str, float]:
        """Measure the age of this step's episodes, in optimizer steps since the oldest weights that wrote a token."""
        ages = [sampler.version - version for sampler, versions in self._in_use.values() for version in versions]
        return {"staleness/mean": fmean(ages), "staleness/max": max(ages)} if ages else {}

    def _is_due(self, uses: range) -> bool:
        return uses[0] <= self._step or (uses[-1] <= self._step + self.max_staleness and uses[0] < self._max_steps)

    def _start(self, request: BatchRequest, step: int) -> _PendingBatch:
        assert self._main_thread is not None
        finish = request.collect.start_for(step, self._main_thread, request.rows, request.n)
        return _PendingBatch(request, Worker().submit(finish))

    def _wait_for(self, pending: _PendingBatch) -> Collected:
        assert self._main_thread is not None
        started, request = time.perf_counter(), pending.request
        with phase("awaiting episodes"):
            self._main_thread.serve(until=pending.result)
        collected = request.collect.gather(pending.result.result, request.rows, request.n)
        # Only what kept this thread from training counts. A batch's rewards come last, so they are the end of the wait.
        waited, before, self._blocked_seconds = time.perf_counter() - started, self._blocked_seconds, 0.0
        rewards = min(waited, collected.seconds["rewards"])
        return replace(collected, seconds={"sampling": before + waited - rewards, "rewards": rewards})
