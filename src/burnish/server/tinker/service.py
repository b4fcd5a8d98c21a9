"""The state that the routes share: the hosted models, and a session for each client.

Every id that a client is given starts with its session's id and a colon. Sessions are used by the HTTP thread alone.
"""

import asyncio
import time
import uuid
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from starlette.responses import Response

from burnish.errors import InputError
from burnish.runtime.logs import log
from burnish.server.autosaves import Autosaves
from burnish.server.catalog import Catalog
from burnish.server.compute import ComputeThread
from burnish.server.hosted_model import HostedModel
from burnish.server.settings import Limits, Refusal
from burnish.server.tinker.futures import Futures
from burnish.server.tinker.model_queue import GradientAccumulator, ModelQueue
from burnish.server.tinker.sampling_sessions import SamplingSessions

T = TypeVar("T")

AUTOSAVE_HINT = "Steps that you had not saved are in one named autosave-STEPS, which `tinker checkpoint list` shows."


class Service:
    def __init__(
        self, hosted_models: Mapping[str, HostedModel], catalog: Catalog, limits: Limits, compute: ComputeThread
    ) -> None:
        self.hosted_models, self.catalog, self.limits, self.compute = hosted_models, catalog, limits, compute
        self.autosaves = Autosaves(catalog, limits)
        self.sessions = Sessions(compute, limits)
        self.live_models: set[str] = set()

    def served(self, base_model: str | None, *, expected: str | None = None) -> str:
        """Return `base_model` if it is hosted here, and is the model that the client `expected`, if any."""
        if base_model is None or base_model not in self.hosted_models:
            raise InputError(
                f"The model {base_model!r:.200} is not served here. Choose from: {', '.join(self.hosted_models)}."
            )
        if expected not in (None, base_model):
            raise InputError(f"The checkpoint was trained on {base_model}, not on {expected!r:.200}.")
        return base_model


@dataclass(frozen=True)
class TrainingModel:
    id: str
    base_model: str
    hosted: HostedModel
    rank: int
    queue: ModelQueue
    accumulator: GradientAccumulator


class Session:
    """Everything that one client holds on the server: its models, its sampling sessions and its pending results."""

    def __init__(self, compute: ComputeThread, limits: Limits, samplers: SamplingSessions) -> None:
        self.id = uuid.uuid4().hex
        self.futures = Futures(limits)
        self.models: dict[str, TrainingModel] = {}
        self.samplers = samplers
        self.last_seen = time.monotonic()
        self._num_polls = 0
        self._compute = compute
        self._lock = asyncio.Lock()
        self._training: set[asyncio.Task[None]] = set()
        self._sampling: dict[str, asyncio.Task[bool]] = {}

    def model(self, model_id: str) -> TrainingModel:
        if model_id not in self.models:
            raise Refusal(404, f"There is no model {model_id!r:.200}. Create a training client first.")
        return self.models[model_id]

    async def poll(self, request_id: str, seconds: float) -> Response | None:
        self._num_polls += 1
        try:
            return await self.futures.wait(request_id, seconds)
        finally:
            self._num_polls -= 1
            self.last_seen = time.monotonic()

    def silence(self, now: float) -> float:
        """Return the seconds since the client was last seen. One that waits for a result is not silent."""
        return 0 if self._num_polls else now - self.last_seen

    async def call(self, function: Callable[[], T]) -> T:
        """Run `function` on the compute thread. A session sends one call at a time, so clients take turns."""
        async with self._lock:
            return await self._compute.call(function)

    def train(self, coroutine: Coroutine[Any, Any, None]) -> None:
        _start(coroutine, self._training)

    def sample(self, request_id: str, function: Callable[[], Awaitable[bytes]]) -> None:
        work = self.futures.fulfil(request_id, lambda: self._compute.sample(function))
        task = self._sampling[request_id] = asyncio.create_task(work)
        task.add_done_callback(lambda _: self._sampling.pop(request_id, None))

    def cancel(self, request_id: str) -> None:
        """Stop a sample that its client has given up."""
        if task := self._sampling.get(request_id):
            task.cancel()
            self.futures.fail(request_id, "This request was cancelled.")

    async def close(self) -> None:
        """Finish training as far as the last save that was asked for, and drop other work, which would reach nobody."""
        for model in self.models.values():
            model.queue.close()
        for task in self._sampling.values():
            task.cancel()
        await asyncio.gather(*self._training, *self._sampling.values(), return_exceptions=True)
        self.futures.fail_all("The session ended before this request was done.", "user")
        await self.call(self.samplers.clear)


class Sessions:
    """Finds the open sessions by id, and ends those that have gone silent."""

    def __init__(self, compute: ComputeThread, limits: Limits) -> None:
        self._compute, self._limits = compute, limits
        self._open: dict[str, Session] = {}
        self._closing: set[asyncio.Task[None]] = set()

    def create(self, samplers: SamplingSessions) -> Session:
        session = Session(self._compute, self._limits, samplers)
        self._open[session.id] = session
        return session

    def of(self, name: str, status: int = 404) -> Session:
        """Return the session that an id belongs to, and note that its client is still there."""
        if (session := self._open.get(session_id := name.partition(":")[0])) is None:
            raise Refusal(
                status,
                f"There is no session {session_id!r:.80}: it was closed, it was silent for "
                f"{self._limits.session_timeout:g} seconds, or the server has restarted. Make a new ServiceClient, "
                f"and resume from a saved checkpoint. {AUTOSAVE_HINT}",
            )
        session.last_seen = time.monotonic()
        return session

    def end(self, session_id: str) -> asyncio.Task[None] | None:
        session = self._open.pop(session_id, None)
        return None if session is None else _start(session.close(), self._closing)

    def expire(self, now: float) -> None:
        for session in list(self._open.values()):
            session.futures.expire(now)
            if session.silence(now) > self._limits.session_timeout:
                log.info("Session %s has gone silent, so its models and samplers are released.", session.id)
                self.end(session.id)

    async def keep_expiring(self) -> None:
        while True:
            await asyncio.sleep(min(self._limits.session_timeout / 4, 5))
            self.expire(time.monotonic())

    def fail_all(self, message: str) -> None:
        for session in self._open.values():
            session.futures.fail_all(message, "server")


def _start(coroutine: Coroutine[Any, Any, T], tasks: set[asyncio.Task[T]]) -> asyncio.Task[T]:
    task = asyncio.create_task(coroutine)
    tasks.add(task)
    task.add_done_callback(tasks.discard)
    return task
