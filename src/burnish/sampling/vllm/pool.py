"""Several servers as one. It places each request, moves it if a server fails, and takes back one that returns.

Each rank has a fleet of its own, on one event loop, and no fleet has a word with another. Only the first rank's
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
from burnish.sampling.vllm.checking import AdapterSource, Probe, check, check_adapters_apply
from burnish.sampling.vllm.client import ROUTE, GenerateRequest, NoRoomError, RefusedError, Server, ServerError
from burnish.sampling.vllm.weight_sender import AS_STARTED, WeightSender, WeightUpdate
from burnish.sequence import Completion

_PULSE = 2.0  # the most seconds between two looks at a server
_SLOWEST_TOKEN = 1.0  # seconds. A server that answers our looks, but decodes more slowly than this, is stuck
_SPARE_ATTEMPTS = 8  # at one request, beyond one for each server
_PARTING_SECONDS = 5.0
_BAD_REQUEST = (400, 413, 422)


@dataclass(eq=False)
class Release:
    """The weights of one update."""

    number: int
    shipment: WeightUpdate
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
class _Member:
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
    bell: asyncio.Event = field(default_factory=asyncio.Event)


class ServerPool:
    """`context` is the most tokens that a prompt and its completion are known to need."""

    def __init__(self, addresses: list[str], shipper: WeightSender, *, rank: int, timeout: float, context: int) -> None:
        self._members = [_Member(Server(address)) for address in addresses]
        self._shipper, self._rank, self._timeout, self._context = shipper, rank, timeout, context
        self._releases: list[Release] = []  # not yet retired
        self._wanted: Release  # what the watchers work towards
        self._labels: dict[str, tuple[int, int]] = {}  # each with its release's number, and its version
        self._floor = -1  # the oldest release that a new request may use
        self._left_at = monotonic()
        self._news, self._watchers = asyncio.Event(), list[asyncio.Task[None]]()
        files = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else 0  # Windows has no such limit
        self._sockets = asyncio.Semaphore(files // 2 if files > 0 else 2**20)

    async def announce(self, release: Release) -> None:
        """Before any server gets it, since its label can turn up in a reply that is under way."""
        self._releases.append(release)
        self._labels[release.shipment.label] = release.number, release.shipment.version
        if self._rank:
            self._wanted = release

    async def install(self, release: Release) -> list[bool]:
        """On the first rank. Which servers hold it. After the first release, it does not wait for one that is out."""
        members, is_start, self._wanted = self._members, not self._watchers, release
        self._watch_all()
        await self._until(lambda: all(m.tried is release or not (m.holds or is_start) for m in members))
        if is_start:
            if not any(member.holds or member.refusal for member in members):
                log.info("Waiting up to %g s for a vLLM server. %s", self._timeout, self._faults())
            await self._await_server(lambda: any(member.holds or member.refusal for member in members))
            if refusal := next(filter(None, (member.refusal for member in members)), None):
                raise refusal
            log.info("Sampling on vLLM at %s.", ", ".join(member.server.url for member in members if member.holds))
            for member in members:
                if not member.holds:
                    _warn(member)
        self._floor = release.number
        return [member.holds is release for member in members]

    async def follow(self, release: Release, holding: list[bool]) -> None:
        """On the other ranks, with what `install` returned."""
        for member, holds in zip(self._members, holding, strict=True):
            if holds and (member.holds or not self._watchers):
                member.holds = release
            elif not holds:
                self._leave_out(member, "it lacks the present weights", quietly=True)
        self._floor = release.number
        self._watch_all()
        self._news.set()

    async def needed(self) -> set[int]:
        """The releases that this rank uses, or may yet."""
        return {release.number for release in self._releases if release.num_users or release.number >= self._floor}

    async def retire(self, needed: set[int]) -> list[WeightUpdate]:
        """All the others. No server reads their files any more."""
        old = [release.shipment for release in self._releases if release.number not in needed]
        self._releases = [release for release in self._releases if release.number in needed]
        await self._unload(self._timeout)
        return old

    async def close(self) -> None:
        running = asyncio.all_tasks() - {asyncio.current_task()}
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)
        self._releases = []
        await self._unload(_PARTING_SECONDS)
        for member in self._members:
            await member.server.close()

    async def sample(self, order: GenerateRequest, affinity: Affinity) -> list[Completion]:
        async with self._sockets:
            for _ in range(num_attempts := len(self._members) + _SPARE_ATTEMPTS):
                await self._await_server(lambda: bool(self._ready()))
                member = self._place(affinity)
                try:
                    return await self._ask(member, order)
                except ServerError as error:
                    self._leave_out(member, fault := str(error))
        raise SamplerLostError(f"A request failed {num_attempts} times, last at {member.server.url}: {fault}.")

    def _ready(self) -> list[_Member]:
        return [member for member in self._members if member.holds and member.holds.number >= self._floor]

    def _place(self, affinity: Affinity) -> _Member:
        ready = self._ready()
        if not (isinstance(member := affinity.place, _Member) and member in ready):
            first = self._rank % len(ready)  # or all ranks would break a tie alike
            affinity.place = member = min(ready[first:] + ready[:first], key=lambda m: (m.load, m.num_placed))
            member.num_placed += 1
        return member

    async def _ask(self, member: _Member, order: GenerateRequest) -> list[Completion]:
        release, url = member.holds, member.server.url
        assert release is not None
        adapter = release.shipment.adapter
        try:
            with release.used(adapter is not None):
                reply = await self._call(member, order, adapter)
            return order.read(reply, adapter, partial(self._version_of, release))
        except NoRoomError:
            raise SamplerLostError(_no_room(url, len(order.tokens) + order.limit)) from None
        except RefusedError as error:
            if error.status not in _BAD_REQUEST:  # as from a server that has restarted, and lost the adapter
                raise ServerError(f"it answered {ROUTE} with {error.status} ({error})") from None
            if "maximum model length" in str(error):
                raise SamplerLostError(_no_room(url, len(order.tokens) + order.limit)) from None
            raise SamplerLostError(
                f"The vLLM server {url} refused a request: {str(error).rstrip('.')}. "
                "Change that sampling option, or the server's flags."
            ) from None

    async def _call(self, member: _Member, order: GenerateRequest, adapter: str | None) -> Any:
        """It has no time limit, since a generation may be long. The server's watcher gives it up."""
        if not member.calls:
            member.progressed = monotonic()
        call = asyncio.create_task(member.server.call(ROUTE, order.body(adapter)))
        member.calls[call], member.load = order, member.load + order.n
        try:
            await asyncio.wait([call])
        finally:
            call.add_done_callback(lambda done: done.cancelled() or done.exception())  # or asyncio would print it
            call.cancel()
            member.load -= member.calls.pop(call).n
            member.progressed = monotonic()
        if call.cancelled():
            raise ServerError(member.fault)
        return call.result()

    def _version_of(self, asked: Release, label: str) -> int:
        """An adapter is chosen by the request. Full weights may have been replaced since, but only by newer ones."""
        if asked.shipment.adapter is not None:
            if label == AS_STARTED:
                return asked.shipment.version
        elif label in self._labels and self._labels[label][0] >= asked.number:
            return self._labels[label][1]
        raise ServerError("it holds other weights than it was given")

    def _watch_all(self) -> None:
        self._watchers = self._watchers or [asyncio.create_task(self._watch(member)) for member in self._members]
        for member in self._members:
            member.bell.set()

    async def _watch(self, member: _Member) -> None:
        while True:
            member.bell.clear()
            release = self._wanted
            with release.used():
                try:
                    await self._bring_up(member, release, await self._look(member))
                except ServerError as error:
                    self._leave_out(member, str(error))
                except Exception as error:
                    if not self._rank or release is self._wanted:  # or the weights changed under the check
                        member.refusal = error
                        self._leave_out(member, str(error), quietly=True)
                        if self._floor >= 0:
                            warn_once(f"The vLLM server {member.server.url} is left out. {error}")
            member.tried = release
            self._news.set()
            with suppress(TimeoutError):
                async with asyncio.timeout(min(_PULSE, self._timeout / 20)):
                    await member.bell.wait()

    async def _look(self, member: _Member) -> set[str]:
        """The labels and adapters that it has. Its engine answers this between two tokens, so a hung one does not."""
        names = set[str]()
        try:
            with suppress(RefusedError):  # a server of adapters need not have the route
                reply = await member.server.call("/weight_info", method="GET", seconds=self._timeout)
                names.add(str(reply.get("weight_version") if isinstance(reply, dict) else None))
            if self._wanted.shipment.adapter is not None:
                with suppress(RefusedError):
                    names.update(await self._models(member))
            longest = max((order.limit for order in member.calls.values()), default=0)
            if longest and monotonic() - member.progressed > self._timeout + longest * _SLOWEST_TOKEN:
                raise ServerError("it takes requests and ends none")
        except ServerError as error:
            self._leave_out(member, str(error))
            member.refusal = None  # it may come back under other flags
            for call in member.calls:
                call.cancel()
            raise
        return names

    async def _bring_up(self, member: _Member, release: Release, names: set[str]) -> None:
        """Make it hold the release, or on the other ranks notice that it does. One that was out is checked."""
        if not self._rank and member.holds and _name(member.holds) not in names:
            self._leave_out(member, "it has lost the weights that it was given")
        if member in self._ready() if self._rank else member.holds is release:
            return
        if member.refusal and member.tried is release:
            return
        member.refusal = None
        if self._rank and _name(release) not in names:
            return
        try:
            if not self._rank and not (member.installed is release and _name(release) in names):
                # Before it has the run's adapter, which is when the other ranks would begin to use it.
                if isinstance(self._shipper, AdapterSource) and not any(s.adapter in names for s in member.given):
                    async with asyncio.timeout(self._timeout):
                        await check_adapters_apply(member.server, self._shipper, release.probe)
                member.given.add(release.shipment)
                async with asyncio.timeout(self._timeout):
                    await self._shipper.install(member.server, release.shipment)
                member.installed = release
            # Also the first weights that differ from those at the start, unless that means waiting in line.
            if member.holds is None or self._rank or (len(member.checked) < 2 and not member.calls):
                async with asyncio.timeout(self._timeout):
                    await self._check(member, release)
        except TimeoutError:
            raise ServerError("it did not take up the weights within vllm_server_timeout") from None
        if member.fault and self._floor >= 0:
            log.info("The vLLM server %s has the present weights, and takes requests.", member.server.url)
        member.holds, member.fault = release, ""

    async def _check(self, member: _Member, release: Release) -> None:
        await check(member.server, release.shipment, release.probe)
        if any(isinstance(length, int) and length < self._context for length in (await self._models(member)).values()):
            raise InputError(_no_room(member.server.url, self._context))
        member.checked.add(release.shipment.version)

    async def _models(self, member: _Member) -> dict[str, Any]:
        """The base model and the adapters by name, each with its context length if it states one."""
        reply = await member.server.call("/v1/models", method="GET", seconds=self._timeout)
        try:
            return {card["id"]: card.get("max_model_len") for card in reply["data"]}
        except (LookupError, TypeError):
            raise ServerError("its list of models is malformed") from None

    def _leave_out(self, member: _Member, fault: str, *, quietly: bool = False) -> None:
        was_in, member.holds, member.fault = member.holds, None, fault
        if was_in:
            self._left_at = monotonic()
            self._news.set()
            if not quietly:
                _warn(member)

    async def _unload(self, seconds: float) -> None:
        """What has been retired, also while a server was left out."""
        kept = {release.shipment for release in self._releases}

        async def unload(member: _Member) -> None:
            with suppress(ServerError, TimeoutError):  # its watcher will find out
                async with asyncio.timeout(seconds):
                    for shipment in member.given - kept:
                        await self._shipper.retire(member.server, shipment)
                        member.given.remove(shipment)

        await asyncio.gather(*(unload(member) for member in self._members if member.holds or member.refusal))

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
            self._news.clear()
            await self._news.wait()

    def _faults(self) -> str:
        return " ".join(f"{m.server.url}: {m.fault.rstrip('.') or 'it is not ready'}." for m in self._members)


def _name(release: Release) -> str:
    return release.shipment.adapter or release.shipment.label


def _warn(member: _Member) -> None:
    log.warning("The vLLM server %s is left out until it is ready again: %s.", member.server.url, member.fault)


def _no_room(url: str, length: int) -> str:
    return (
        f"The vLLM server {url} has no room for a prompt and its completion, which may take {length:,} tokens. "
        f"Start it with --max-model-len {length} or more, or lower the limit on new tokens."
    )
