"""Hands work from the HTTP thread to the one thread that owns the models.

A training call blocks that thread's event loop. Samples are coroutines on it, which is how they come to be batched.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")


class ComputeThread:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._lock = asyncio.Lock()  # first come, first served
        self._num_sampling = 0
        self._none_sampling = asyncio.Event()
        self._sampling_until = 0.0
        self._is_stopped = False

    async def call(self, function: Callable[[], T]) -> T:
        """Run a blocking function on the compute thread, in order of arrival."""
        return await self._send(self._call(function))

    async def sample(self, function: Callable[[], Awaitable[T]]) -> T:
        """Run a coroutine on the compute thread, between the blocking calls."""
        return await self._send(self._sample(function))

    async def stop(self) -> None:
        """Wait until the running call has given its result. No other call starts, or ever returns."""
        self._is_stopped = True
        await self._send(asyncio.sleep(0))

    async def _send(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(coroutine, self._loop))

    async def _call(self, function: Callable[[], T]) -> T:
        # Samples get as much time as the last call took. Otherwise they would decode one token between two calls.
        async with self._lock:
            if self._num_sampling:
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._sampling_until - time.monotonic()):
                        await self._none_sampling.wait()
            if self._is_stopped:
                await asyncio.Future()
            start = time.monotonic()
            try:
                return function()
            finally:
                end = time.monotonic()
                self._sampling_until = end + (end - start)

    async def _sample(self, function: Callable[[], Awaitable[T]]) -> T:
        self._num_sampling += 1
        self._none_sampling.clear()
        try:
            return await function()
        finally:
            self._num_sampling -= 1
            if not self._num_sampling:
                self._none_sampling.set()
