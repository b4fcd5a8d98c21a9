"""Where batches in flight leave what only the training thread may do: decoding, and calls that have claimed it.

That thread works through it between two steps, so the model is never used by two at once, and a completion never
spans an update.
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
from burnish.rollouts.background import stopped_by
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
    def __init__(self) -> None:
        self._calls, self._samples = deque[_Job](), deque[_Job]()
        self._bell, self._lock = threading.Event(), threading.Lock()
        self._unanswered: set[Future[Any]] = set()
        self._is_closed = False

    def call(self, call: Callable[[], T]) -> T:
        """From another thread: have the training thread make this call."""
        return self._leave(_Job(call), self._calls).result()

    async def sample(
        self, sampler: BaseSampler, prompt: Prompt, params: SamplingParams, *, affinity: Affinity
    ) -> list[Completion]:
        """From another thread's loop."""
        self.require_open()
        call = partial(sampler.sample, prompt, params, affinity=affinity)
        if sampler.is_remote:
            return await call()
        return await asyncio.wrap_future(self._leave(_Job(call, sampler), self._samples))

    def serve(self, until: Future[Any] | None = None) -> None:
        """Work until nothing is left, and `until` is done."""
        if until is not None:
            until.add_done_callback(lambda _: self._bell.set())
        with ExitStack() as caches:  # what episodes keep between turns is of no use after the next update
            while True:
                self._bell.clear()
                if self._calls:
                    self._answer(self._calls.popleft())
                elif self._samples:
                    background.run(self._decode(caches))
                elif until is None or until.done():
                    return
                else:
                    self._bell.wait(PULSE)

    def close(self) -> None:
        """Whoever waits here, or comes later, is cancelled."""
        with self._lock:
            self._is_closed = True
        for future in list(self._unanswered):
            future.cancel()

    def require_open(self) -> None:
        if self._is_closed:
            raise CancelledError

    def cancel_on_close(self, future: Future[T]) -> Future[T]:
        with self._lock:
            if self._is_closed:
                future.cancel()
                raise CancelledError
            self._unanswered.add(future)
        future.add_done_callback(self._unanswered.discard)
        return future

    @contextmanager
    def stopping(self) -> Iterator[None]:
        """For the user's code on another thread, which closing the desk stops."""
        with self._until_closed() as closing, stopped_by(closing):
            yield

    async def while_open(self, work: Awaitable[T]) -> T:
        """From another thread's loop: closing the desk cancels it."""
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
            self._unanswered.discard(closing)

    def _leave(self, job: _Job, queue: deque[_Job]) -> Future[Any]:
        self.cancel_on_close(job.future)
        queue.append(job)
        self._bell.set()
        return job.future

    def _answer(self, job: _Job) -> None:
        try:
            job.future.set_result(job.call())
        except Exception as error:
            job.future.set_exception(error)

    async def _decode(self, caches: ExitStack) -> None:
        """Until no request is left, those that come meanwhile included."""
        tasks = set[asyncio.Task[list[Completion]]]()

        def finish(job: _Job, task: asyncio.Task[list[Completion]]) -> None:
            tasks.discard(task)
            if not task.cancelled() and job.future.set_running_or_notify_cancel():
                self._answer(_Job(task.result, future=job.future))

        while self._samples or tasks:
            while self._samples:
                job = self._samples.popleft()
                assert job.sampler is not None
                caches.enter_context(job.sampler.episodes())
                tasks.add(task := asyncio.create_task(job.call()))
                task.add_done_callback(partial(finish, job))
            await asyncio.sleep(0)
