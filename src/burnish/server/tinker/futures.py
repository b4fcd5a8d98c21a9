"""Keeps the results that one session polls for, within a bounded time and size."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from starlette.responses import Response

from burnish.errors import InputError, first_line
from burnish.runtime.logs import log
from burnish.runtime.terminal import visible
from burnish.server.settings import MIB, Limits, Refusal

Result = bytes | dict[str, Any]  # protobuf or JSON
Work = Callable[[], Awaitable[Result]]

KEPT_SECONDS = 600.0
KEPT_BYTES = 256 * MIB
_OVERHEAD = 1024  # bytes for the record around a result, so that their number is bounded too


@dataclass
class _Future:
    request_bytes: int
    settled: asyncio.Event = field(default_factory=asyncio.Event)
    reply: Response | None = None


class Futures:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._futures: dict[str, _Future] = {}
        # These hold the time at which each result was made, or first read, with the oldest first.
        self._unread: dict[str, float] = {}
        self._read: dict[str, float] = {}
        self._queued_bytes = self._kept_bytes = 0

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._futures

    def require_room(self, request_bytes: int) -> None:
        queued, limits = len(self._futures) - len(self._unread) - len(self._read), self._limits
        if queued >= limits.max_queued_requests:
            full = f"{queued} unfinished requests, the most that this server allows (--max_queued_requests)"
        elif self._queued_bytes + request_bytes > limits.max_queued_bytes:
            full = f"unfinished requests of {self._queued_bytes} bytes, and may have {limits.max_queued_bytes}"
        else:
            return
        raise InputError(f"This session has {full}. Wait for some results, then send more.")

    def open(self, request_id: str, request_bytes: int = 0) -> None:
        self._futures[request_id] = _Future(request_bytes)
        self._queued_bytes += request_bytes

    async def fulfil(self, request_id: str, work: Work) -> bool:
        """Run `work` and return whether it succeeded. Any error becomes the result of this request alone."""
        try:
            self._settle(request_id, await work())
            return True
        except InputError as error:
            self.fail(request_id, str(error))
        except Exception as error:
            log.exception("Request %s failed.", request_id)
            self.fail(
                request_id, visible(f"The server failed with {type(error).__name__}: {first_line(error)}"), "server"
            )
        return False

    def fail(self, request_id: str, message: str, category: str = "user") -> None:
        self._settle(request_id, {"error": message, "category": category})

    def fail_all(self, message: str, category: str) -> None:
        for request_id in list(self._futures):
            self.fail(request_id, message, category)

    async def wait(self, request_id: str, seconds: float) -> Response | None:
        """Return the result as soon as there is one, or None after `seconds`."""
        if (future := self._futures.get(request_id)) is None:
            raise Refusal(404, f"There is no request {request_id!r:.200}, or its result is no longer kept.")
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await future.settled.wait()
        if self._unread.pop(request_id, None) is not None:
            self._read[request_id] = time.monotonic()
        return future.reply

    def expire(self, now: float) -> None:
        for times in (self._read, self._unread):
            while times and now - next(iter(times.values())) > KEPT_SECONDS:
                self._drop_oldest(times)

    def _settle(self, request_id: str, result: Result) -> None:
        future = self._futures.get(request_id)
        if future is None or future.reply is not None:
            return
        if isinstance(result, bytes):
            future.reply = Response(result, media_type="application/x-protobuf")
        else:
            future.reply = Response(json.dumps(result), media_type="application/json")
        future.settled.set()
        self._queued_bytes -= future.request_bytes
        self._kept_bytes += len(future.reply.body) + _OVERHEAD
        while self._kept_bytes > KEPT_BYTES and (times := self._read or self._unread):
            self._drop_oldest(times)
        self._unread[request_id] = time.monotonic()

    def _drop_oldest(self, times: dict[str, float]) -> None:
        del times[request_id := next(iter(times))]
        reply = self._futures.pop(request_id).reply
        assert reply is not None
        self._kept_bytes -= len(reply.body) + _OVERHEAD
