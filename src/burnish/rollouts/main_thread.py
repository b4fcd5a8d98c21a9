"""Queues the work that prefetched batches need from the training thread: decoding, the model, and signals.

That thread works through the queue between two steps, so the model is never used by two threads at once, and a
completion never spans an update.
"""

import asyncio
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import CancelledError, Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from burnish.rollouts import background
from burnish.rollouts.background import fulfil, stopped_by
from burnish.runtime.threads import PULSE
from burnish.sampling import SamplingParams
from burnish.sampling.base import Affinity, BaseSampler
from burnish.sequence import Completion, Prompt

T = TypeVar("T")


@dataclass(frozen=True)
class _Job:
    call: Callable[[], Any]
    sampler: BaseSampler | None = None  # whose coroutine `call` makes
    future: Future[Any] = field(default_factory=Future)


class MainThreadQueue:
    """The training thread calls `serve` and `close`. The other methods are for the threads that collect batches."""

    def __init__(self) -> None:
        self._calls, self._samples = deque[_Job](), deque[_Job]()
        self._wakeup, self._lock = threading.Event(), threading.Lock()
        self._pending: set[Future[Any]] = set()
        self._is_closed = False
        self.is_main = threading.current_thread() is threading.main_thread()  # `train()` may be called on another

    def submit(self, call: Callable[[], T]) -> Future[T]:
        """Have the training thread make this call."""
        return self._enqueue(_Job(call), self._calls)

    async def sample(
        self, sampler: BaseSampler, prompt: Prompt, params: SamplingParams, *, affinity: Affinity
    ) -> list[Completion]:
        """Have the training thread decode one completion. A remote sampler is called directly."""
        self.require_open()
        call = partial(sampler.sample, prompt, params, affinity=affinity)
        if sampler.is_remote:
            return await call()
        return await asyncio.wrap_future(self._enqueue(_Job(call, sampler), self._samples))

    def serve(self, until: Future[Any] | None = None) -> None:
        """Work until nothing is left, and `until` is done."""
        if until is not None:
            until.add_done_callback(lambda _: self._wakeup.set())
        with ExitStack() as caches:  # what episodes keep between turns is of no use after the next update
            while True:
                self._wakeup.clear()
                if self._calls:
                    job = self._calls.popleft()
                    fulfil(job.future, job.call)
                elif self._samples:
                    background.run(self._decode(caches))
                elif until is None or until.done():
                    return
                else:
                    self._wakeup.wait(PULSE)

    def close(self) -> None:
        """Cancel whatever waits for the queue, now or later."""
        with self._lock:
            self._is_closed = True
        for future in list(self._pending):
            future.cancel()

    def require_open(self) -> None:
        if self._is_closed:
            raise CancelledError

    def cancel_on_close(self, future: Future[T]) -> Future[T]:
        with self._lock:
            if self._is_closed:
                future.cancel()
                raise CancelledError
            self._pending.add(future)
        future.add_done_callback(self._pending.discard)
        return future

    @contextmanager
    def stopping(self) -> Iterator[None]:
        """Stop the user's code in this block if the queue is closed."""
        with self._until_closed() as closing, stopped_by(closing):
            yield

    async def while_open(self, work: Awaitable[T]) -> T:
        """Await `work`, and cancel it if the queue is closed."""
        task = asyncio.ensure_future(work)
        with self._until_closed() as closing:
            either: list[asyncio.Future[Any]] = [task, asyncio.wrap_future(closing)]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        task.cancel()
        return await task

    @contextmanager
    def _until_closed(self) -> Iterator[Future[None]]:
        closing = self.cancel_on_close(Future[None]())
        try:
            yield closing
        finally:
            self._pending.discard(closing)

    def _enqueue(self, job: _Job, queue: deque[_Job]) -> Future[Any]:
        self.cancel_on_close(job.future)
        queue.append(job)
        self._wakeup.set()
        return job.future

    async def _decode(self, caches: ExitStack) -> None:
        """Decode until no request is left, including those that come meanwhile."""
        tasks = set[asyncio.Task[list[Completion]]]()

        def finish(job: _Job, task: asyncio.Task[list[Completion]]) -> None:
            tasks.discard(task)
            if not task.cancelled() and job.future.set_running_or_notify_cancel():
                fulfil(job.future, task.result)

        while self._samples or tasks:
            while self._samples:
                job = self._samples.popleft()
                assert job.sampler is not None
                caches.enter_context(job.sampler.episodes())
                tasks.add(task := asyncio.create_task(job.call()))
                task.add_done_callback(partial(finish, job))
            await asyncio.sleep(0)
