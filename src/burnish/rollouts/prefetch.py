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
from typing import Protocol

from burnish.data import PromptRow
from burnish.rollouts.background import Worker
from burnish.rollouts.collector import Collected, Collector, RankResult
from burnish.rollouts.main_thread import MainThreadQueue
from burnish.runtime.logs import log
from burnish.runtime.threads import watching_signals
from burnish.sampling.base import BaseSampler


@dataclass(frozen=True)
class BatchRequest:
    collect: Collector
    rows: list[PromptRow]
    n: int  # episodes for each


class Plan(Protocol):
    def first_batch(self, step: int) -> int:
        """The first batch that no step before this one has used."""

    def steps_of(self, batch: int) -> range:
        """The steps that train on it."""


class EveryStep:
    """The plan of a method that samples a batch for each step, and uses it once."""

    def first_batch(self, step: int) -> int:
        return step

    def steps_of(self, batch: int) -> range:
        return range(batch, batch + 1)


@dataclass(frozen=True)
class _Flight:
    request: BatchRequest
    part: Future[RankResult]


class RolloutPrefetcher:
    """A batch starts once its last step is at most `max_staleness` away. At 0 each is collected when it is taken.

    All ranks make the same calls. `request_of` gives None for a batch that needs no sampling.
    """

    def __init__(self, max_staleness: int, plan: Plan, request_of: Callable[[int], BatchRequest | None]) -> None:
        self.max_staleness, self._plan, self._request_of = max_staleness, plan, request_of
        self._flights: dict[int, _Flight | None] = {}
        self._desk: MainThreadQueue | None = None
        self._step, self._max_steps, self._unclaimed_seconds = 0, 0, 0.0
        self._in_use: dict[int, tuple[BaseSampler, list[int]]] = {}  # by batch: its sampler, and its episodes' versions

    @contextmanager
    def running(self, max_steps: int) -> Iterator[None]:
        """Outside this, nothing runs ahead."""
        if not self.max_staleness:
            yield
            return
        if (num_uses := len(self._plan.steps_of(0))) > self.max_staleness:
            log.warning(
                f"A generation batch is trained on for {num_uses} steps, so max_staleness={self.max_staleness} leaves "
                f"no room to sample ahead. Raise it to {num_uses} or more."
            )
        self._desk, self._max_steps = MainThreadQueue(), max_steps
        try:
            with watching_signals():
                yield
        finally:
            self._desk.close()
            flights, self._desk, self._flights = list(filter(None, self._flights.values())), None, {}
            if flights:
                log.info(
                    "The episodes in flight for %d prompts are discarded. A resumed run samples those prompts again.",
                    sum(len(flight.request.rows) for flight in flights),
                )

    def advance(self, step: int) -> None:
        """Call this at the start of each step."""
        if self._desk is None:
            return
        started, batch, self._step = time.perf_counter(), self._plan.first_batch(step), step
        self._in_use = {number: used for number, used in self._in_use.items() if step in self._plan.steps_of(number)}
        while self._is_due(uses := self._plan.steps_of(batch)):
            if batch not in self._flights:
                request = self._request_of(batch)
                self._flights[batch] = self._start(request, uses[0]) if request else None
            batch += 1
        self._desk.serve()
        self._unclaimed_seconds += time.perf_counter() - started

    def take(self, batch: int, request: BatchRequest | None = None) -> Collected:
        """Give the batch's `request` if it is at hand: it is needed only for one that has not started."""
        if flight := self._flights.get(batch):
            request, collected = flight.request, self._land(flight)
        else:
            request = request or self._request_of(batch)
            assert request is not None
            collected = self.collect(request)
        self._flights = {number: other for number, other in self._flights.items() if number > batch}
        if self._desk is not None:
            self._in_use[batch] = request.collect.sampler, collected.versions
        return collected

    def collect(self, request: BatchRequest) -> Collected:
        """A batch outside the plan, from the present weights."""
        if self._desk is None:
            return request.collect(request.rows, request.n)
        started = time.perf_counter()
        flight = self._start(request, self._step)
        self._unclaimed_seconds += time.perf_counter() - started
        return self._land(flight)

    def staleness(self) -> dict[str, float]:
        """Of this step's episodes: the optimizer steps since the oldest weights that wrote a token of each."""
        ages = [sampler.version - version for sampler, versions in self._in_use.values() for version in versions]
        return {"staleness/mean": fmean(ages), "staleness/max": max(ages)} if ages else {}

    def _is_due(self, uses: range) -> bool:
        return uses[0] <= self._step or (uses[-1] <= self._step + self.max_staleness and uses[0] < self._max_steps)

    def _start(self, request: BatchRequest, step: int) -> _Flight:
        assert self._desk is not None
        return _Flight(request, Worker().submit(request.collect.start_for(step, self._desk, request.rows, request.n)))

    def _land(self, flight: _Flight) -> Collected:
        assert self._desk is not None
        started, request = time.perf_counter(), flight.request
        self._desk.serve(until=flight.part)
        collected = request.collect.gather(flight.part.result, request.rows, request.n)
        # Only what kept this thread from training counts. A batch's rewards come last, so they are the end of the wait.
        waited, before, self._unclaimed_seconds = time.perf_counter() - started, self._unclaimed_seconds, 0.0
        rewards = min(waited, collected.seconds["rewards"])
        return replace(collected, seconds={"sampling": before + waited - rewards, "rewards": rewards})
