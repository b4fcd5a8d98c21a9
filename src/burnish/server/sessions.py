"""What each client holds on the server, and when that is released. It knows no route. Only the HTTP thread uses it.

Every id that a client is given starts with its session's and a colon.
"""

import asyncio
import time
import uuid
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from burnish.runtime.logs import log
from burnish.server.accumulation import Accumulation
from burnish.server.compute import Compute
from burnish.server.futures import Futures, Reply
from burnish.server.limits import Limits, Refusal
from burnish.server.order import Line

if TYPE_CHECKING:
    from burnish.server.shelf import Shelf

T = TypeVar("T")

FINDING_AUTOSAVES = (
    "Steps that you had not saved are in one named autosave-STEPS, which `tinker checkpoint list` shows."
)


@dataclass(frozen=True)
class Model:
    base_model: str
    rank: int
    line: Line
    accumulation: Accumulation


class Session:
    def __init__(self, compute: Compute, limits: Limits, shelf: "Shelf") -> None:
        self.id = uuid.uuid4().hex
        self.futures = Futures(limits)
        self.models: dict[str, Model] = {}
        self.shelf = shelf
        self.heard = time.monotonic()
        self._num_polls = 0
        self._compute = compute
        self._turn = asyncio.Lock()
        self._training: set[asyncio.Task[None]] = set()
        self._sampling: dict[str, asyncio.Task[bool]] = {}

    def model(self, model_id: str) -> Model:
        if model_id not in self.models:
            raise Refusal(404, f"There is no model {model_id!r:.200}. Create a training client first.")
        return self.models[model_id]

    async def poll(self, request_id: str, seconds: float) -> Reply | None:
        self._num_polls += 1
        try:
            return await self.futures.wait(request_id, seconds)
        finally:
            self._num_polls -= 1
            self.heard = time.monotonic()

    def silence(self, now: float) -> float:
        """A client that waits for a result is not silent."""
        return 0 if self._num_polls else now - self.heard

    async def call(self, function: Callable[[], T]) -> T:
        """One call of a session waits at the compute thread at a time, so clients take turns."""
        async with self._turn:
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
        """Training still runs as far as the last save that was asked for. Any other work would reach nobody."""
        for model in self.models.values():
            model.line.close()
        for task in self._sampling.values():
            task.cancel()
        await asyncio.gather(*self._training, *self._sampling.values(), return_exceptions=True)
        self.futures.fail_all("The session ended before this request was done.", "user")
        await self.call(self.shelf.clear)


class Sessions:
    def __init__(self, compute: Compute, limits: Limits) -> None:
        self._compute, self._limits = compute, limits
        self._open: dict[str, Session] = {}
        self._closing: set[asyncio.Task[None]] = set()

    def create(self, shelf: "Shelf") -> Session:
        session = Session(self._compute, self._limits, shelf)
        self._open[session.id] = session
        return session

    def of(self, name: str, status: int = 404) -> Session:
        """The session that an id belongs to, which has thereby been heard from."""
        if (session := self._open.get(session_id := name.partition(":")[0])) is None:
            raise Refusal(
                status,
                f"There is no session {session_id!r:.80}: it was closed, it was silent for "
                f"{self._limits.session_timeout:g} seconds, or the server has restarted. Make a new ServiceClient, "
                f"and resume from a saved checkpoint. {FINDING_AUTOSAVES}",
            )
        session.heard = time.monotonic()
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
