"""Treats several servers as one. It places each request, moves it if a server fails, and takes back one that returns.

Each rank has a pool of its own, on one event loop, and the pools do not communicate. Only the first rank's
installs weights. What protects the others is that every reply names the weights that wrote it.
"""

import asyncio
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from time import monotonic
from typing import Any

from burnish.errors import InputError, SamplerLostError
from burnish.runtime.logs import log, warn_once
from burnish.sampling.base import Affinity
from burnish.sampling.vllm.checking import Probe, check, check_adapters_apply
from burnish.sampling.vllm.client import ROUTE, GenerateRequest, NoRoomError, RefusedError, Server, ServerError
from burnish.sampling.vllm.folders import AdapterSender
from burnish.sampling.vllm.weight_sender import AS_STARTED, WeightSender, WeightUpdate
from burnish.sequence import Completion

_POLL_SECONDS = 2.0  # the most seconds between two polls of a server
_SLOWEST_TOKEN = 1.0  # seconds. A server that answers our polls, but decodes more slowly than this, is stuck
_SPARE_ATTEMPTS = 8  # at one request, beyond one for each server
_CLOSE_SECONDS = 5.0
_BAD_REQUEST = (400, 413, 422)


@dataclass(eq=False)
class Release:
    """A numbered weight update, with the logprobs that a server must give once it holds it."""

    number: int
    update: WeightUpdate
    probe: Probe
    num_users: int = 0  # calls that need its files

    @contextmanager
    def used(self, needed: bool = True) -> Iterator[None]:
        self.num_users += needed
        try:
            yield
        finally:
            self.num_users -= needed


@dataclass(eq=False)
class _Backend:
    server: Server
    holds: Release | None = None  # None: it is left out
    fault: str = ""  # why
    installed: Release | None = None
    given: set[WeightUpdate] = field(default_factory=set)  # and not yet taken back
    tried: Release | None = None
    refusal: Exception | None = None  # of `tried`, for a reason that trying again would not mend
    checked: set[int] = field(default_factory=set)  # versions
    calls: dict[asyncio.Task[Any], GenerateRequest] = field(default_factory=dict)
    load: int = 0  # completions under way
    num_placed: int = 0
    progressed: float = 0.0  # when it last ended a call, or got one while idle
    wake: asyncio.Event = field(default_factory=asyncio.Event)


class ServerPool:
    """Balances requests over servers. `context` is the most tokens that a prompt and its completion may need."""

    def __init__(self, addresses: list[str], sender: WeightSender, *, rank: int, timeout: float, context: int) -> None:
        self._backends = [_Backend(Server(address)) for address in addresses]
        self._sender, self._rank, self._timeout, self._context = sender, rank, timeout, context
        self._releases: list[Release] = []  # not yet retired
        self._wanted: Release  # what the watchers work towards
        self._labels: dict[str, tuple[int, int]] = {}  # each with its release's number, and its version
        self._min_release = -1  # the oldest release that a new request may use
        self._left_at = monotonic()
        self._changed, self._watchers = asyncio.Event(), list[asyncio.Task[None]]()
        files = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else 0  # Windows has no such limit
        self._sockets = asyncio.Semaphore(files // 2 if files > 0 else 2**20)

    async def announce(self, release: Release) -> None:
        """Note a release before any server gets it, since its label can turn up in a reply that is under way."""
        self._releases.append(release)
        self._labels[release.update.label] = release.number, release.update.version
        if self._rank:
            self._wanted = release

    async def install(self, release: Release) -> list[bool]:
        """Install a release from the first rank, and say which servers hold it. Only the first waits for all."""
        backends, is_start, self._wanted = self._backends, not self._watchers, release
        self._watch_all()
        await self._until(lambda: all(b.tried is release or not (b.holds or is_start) for b in backends))
        if is_start:
            if not any(backend.holds or backend.refusal for backend in backends):
                log.info("Waiting up to %g s for a vLLM server. %s", self._timeout, self._faults())
            await self._await_server(lambda: any(backend.holds or backend.refusal for backend in backends))
            if refusal := next(filter(None, (backend.refusal for backend in backends)), None):
                raise refusal
            log.info("Sampling on vLLM at %s.", ", ".join(backend.server.url for backend in backends if backend.holds))
            for backend in backends:
                if not backend.holds:
                    _warn(backend)
        self._min_release = release.number
        return [backend.holds is release for backend in backends]

    async def follow(self, release: Release, holding: list[bool]) -> None:
        """Learn on the other ranks which servers hold a release, from what `install` returned."""
        for backend, holds in zip(self._backends, holding, strict=True):
            if holds and (backend.holds or not self._watchers):
                backend.holds = release
            elif not holds:
                self._leave_out(backend, "it lacks the present weights", quietly=True)
        self._min_release = release.number
        self._watch_all()
        self._changed.set()

    async def needed(self) -> set[int]:
        """Return the releases that this rank uses, or may yet."""
        return {
            release.number for release in self._releases if release.num_users or release.number >= self._min_release
        }

    async def retire(self, needed: set[int]) -> list[WeightUpdate]:
        """Take all but the needed releases off the servers, and return their updates for deletion."""
        old = [release.update for release in self._releases if release.number not in needed]
        self._releases = [release for release in self._releases if release.number in needed]
        await self._unload(self._timeout)
        return old

    async def close(self) -> None:
        running = asyncio.all_tasks() - {asyncio.current_task()}
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)
        self._releases = []
        await self._unload(_CLOSE_SECONDS)
        for backend in self._backends:
            await backend.server.close()

    async def sample(self, request: GenerateRequest, affinity: Affinity) -> list[Completion]:
        async with self._sockets:
            for _ in range(num_attempts := len(self._backends) + _SPARE_ATTEMPTS):
                await self._await_server(lambda: bool(self._ready()))
                backend = self._place(affinity)
                try:
                    return await self._ask(backend, request)
                except ServerError as error:
                    self._leave_out(backend, fault := str(error))
        raise SamplerLostError(f"A request failed {num_attempts} times, last at {backend.server.url}: {fault}.")

    def _ready(self) -> list[_Backend]:
        return [backend for backend in self._backends if backend.holds and backend.holds.number >= self._min_release]

    def _place(self, affinity: Affinity) -> _Backend:
        ready = self._ready()
        if not (isinstance(backend := affinity.place, _Backend) and backend in ready):
            first = self._rank % len(ready)  # or all ranks would break a tie alike
            affinity.place = backend = min(ready[first:] + ready[:first], key=lambda b: (b.load, b.num_placed))
            backend.num_placed += 1
        return backend

    async def _ask(self, backend: _Backend, request: GenerateRequest) -> list[Completion]:
        release, url = backend.holds, backend.server.url
        assert release is not None
        adapter = release.update.adapter
        try:
            with release.used(adapter is not None):
                reply = await self._call(backend, request, adapter)
            return request.read(reply, adapter, partial(self._version_of, release))
        except NoRoomError:
            raise SamplerLostError(_no_room(url, len(request.tokens) + request.limit)) from None
        except RefusedError as error:
            if error.status not in _BAD_REQUEST:  # as from a server that has restarted, and lost the adapter
                raise ServerError(f"it answered {ROUTE} with {error.status} ({error})") from None
            if "maximum model length" in str(error):
                raise SamplerLostError(_no_room(url, len(request.tokens) + request.limit)) from None
            raise SamplerLostError(
                f"The vLLM server {url} refused a request: {str(error).rstrip('.')}. "
                "Change that sampling option, or the server's flags."
            ) from None

    async def _call(self, backend: _Backend, request: GenerateRequest, adapter: str | None) -> Any:
        """Send a request without a time limit, since a generation may be long. The server's watcher may give it up."""
        if not backend.calls:
            backend.progressed = monotonic()
        call = asyncio.create_task(backend.server.call(ROUTE, request.body(adapter)))
        backend.calls[call], backend.load = request, backend.load + request.n
        try:
            await asyncio.wait([call])
        finally:
            call.add_done_callback(lambda done: done.cancelled() or done.exception())  # or asyncio would print it
            call.cancel()
            backend.load -= backend.calls.pop(call).n
            backend.progressed = monotonic()
        if call.cancelled():
            raise ServerError(backend.fault)
        return call.result()

    def _version_of(self, asked: Release, label: str) -> int:
        """Return the version behind a reply's label. Only newer full weights may have replaced those asked for."""
        if asked.update.adapter is not None:
            if label == AS_STARTED:
                return asked.update.version
        elif label in self._labels and self._labels[label][0] >= asked.number:
            return self._labels[label][1]
        raise ServerError("it holds other weights than it was given")

    def _watch_all(self) -> None:
        self._watchers = self._watchers or [asyncio.create_task(self._watch(backend)) for backend in self._backends]
        for backend in self._backends:
            backend.wake.set()

    async def _watch(self, backend: _Backend) -> None:
        while True:
            backend.wake.clear()
            release = self._wanted
            with release.used():
                try:
                    await self._bring_up(backend, release, await self._poll(backend))
                except ServerError as error:
                    self._leave_out(backend, str(error))
                except Exception as error:
                    if not self._rank or release is self._wanted:  # or the weights changed under the check
                        backend.refusal = error
                        self._leave_out(backend, str(error), quietly=True)
                        if self._min_release >= 0:
                            warn_once(f"The vLLM server {backend.server.url} is left out. {error}")
            backend.tried = release
            self._changed.set()
            with suppress(TimeoutError):
                async with asyncio.timeout(min(_POLL_SECONDS, self._timeout / 20)):
                    await backend.wake.wait()

    async def _poll(self, backend: _Backend) -> set[str]:
        """Ask a server for its labels and adapters. Its engine answers between two tokens, so a hung one does not."""
        names = set[str]()
        try:
            with suppress(RefusedError):  # a server of adapters need not have the route
                reply = await backend.server.call("/weight_info", method="GET", seconds=self._timeout)
                names.add(str(reply.get("weight_version") if isinstance(reply, dict) else None))
            if self._wanted.update.adapter is not None:
                with suppress(RefusedError):
                    names.update(await self._models(backend))
            longest = max((request.limit for request in backend.calls.values()), default=0)
            if longest and monotonic() - backend.progressed > self._timeout + longest * _SLOWEST_TOKEN:
                raise ServerError("it takes requests and ends none")
        except ServerError as error:
            self._leave_out(backend, str(error))
            backend.refusal = None  # it may come back under other flags
            for call in backend.calls:
                call.cancel()
            raise
        return names

    async def _bring_up(self, backend: _Backend, release: Release, names: set[str]) -> None:
        """Make a server hold the release, or on the other ranks notice that it does. One that was out is checked."""
        if not self._rank and backend.holds and backend.holds.update.label not in names:
            self._leave_out(backend, "it has lost the weights that it was given")
        if backend in self._ready() if self._rank else backend.holds is release:
            return
        if backend.refusal and backend.tried is release:
            return
        backend.refusal = None
        if self._rank and release.update.label not in names:
            return
        try:
            if not self._rank and not (backend.installed is release and release.update.label in names):
                # Before it has the run's adapter, which is when the other ranks would begin to use it.
                if isinstance(self._sender, AdapterSender) and not any(s.adapter in names for s in backend.given):
                    async with asyncio.timeout(self._timeout):
                        await check_adapters_apply(backend.server, self._sender, release.probe)
                backend.given.add(release.update)
                async with asyncio.timeout(self._timeout):
                    await self._sender.install(backend.server, release.update)
                backend.installed = release
            # Also the first weights that differ from those at the start, unless that means waiting in line.
            if backend.holds is None or self._rank or (len(backend.checked) < 2 and not backend.calls):
                async with asyncio.timeout(self._timeout):
                    await self._check(backend, release)
        except TimeoutError:
            raise ServerError("it did not take up the weights within vllm_server_timeout") from None
        if backend.fault and self._min_release >= 0:
            log.info("The vLLM server %s has the present weights, and takes requests.", backend.server.url)
        backend.holds, backend.fault = release, ""

    async def _check(self, backend: _Backend, release: Release) -> None:
        await check(backend.server, release.update, release.probe)
        if any(isinstance(length, int) and length < self._context for length in (await self._models(backend)).values()):
            raise InputError(_no_room(backend.server.url, self._context))
        backend.checked.add(release.update.version)

    async def _models(self, backend: _Backend) -> dict[str, Any]:
        """Ask for the base model and the adapters by name, each with its context length if it states one."""
        reply = await backend.server.call("/v1/models", method="GET", seconds=self._timeout)
        try:
            return {card["id"]: card.get("max_model_len") for card in reply["data"]}
        except (LookupError, TypeError):
            raise ServerError("its list of models is malformed") from None

    def _leave_out(self, backend: _Backend, fault: str, *, quietly: bool = False) -> None:
        was_in, backend.holds, backend.fault = backend.holds, None, fault
        if was_in:
            self._left_at = monotonic()
            self._changed.set()
            if not quietly:
                _warn(backend)

    async def _unload(self, seconds: float) -> None:
        """Unload the updates that have been retired, including any retired while a server was left out."""
        kept = {release.update for release in self._releases}

        async def unload(backend: _Backend) -> None:
            with suppress(ServerError, TimeoutError):  # its watcher will find out
                async with asyncio.timeout(seconds):
                    for update in backend.given - kept:
                        await self._sender.retire(backend.server, update)
                        backend.given.remove(update)

        await asyncio.gather(*(unload(backend) for backend in self._backends if backend.holds or backend.refusal))

    async def _await_server(self, is_there: Callable[[], bool]) -> None:
        while not is_there():
            if (seconds := self._left_at + self._timeout - monotonic()) <= 0:
                raise SamplerLostError(
                    f"No vLLM server has been usable for {self._timeout:g} s. {self._faults()} "
                    "Start one, or raise vllm_server_timeout."
                )
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._until(is_there)

    async def _until(self, holds: Callable[[], bool]) -> None:
        while not holds():
            self._changed.clear()
            await self._changed.wait()

    def _faults(self) -> str:
        return " ".join(f"{b.server.url}: {b.fault.rstrip('.') or 'it is not ready'}." for b in self._backends)


def _warn(backend: _Backend) -> None:
    log.warning("The vLLM server %s is left out until it is ready again: %s.", backend.server.url, backend.fault)


def _no_room(url: str, length: int) -> str:
    return (
        f"The vLLM server {url} has no room for a prompt and its completion, which may take {length:,} tokens. "
        f"Start it with --max-model-len {length} or more, or lower the limit on new tokens."
    )
