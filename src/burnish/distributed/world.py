"""Joins the processes of a run, finds which machine each is on, and exchanges Python values between them."""

import json
import logging
import os
import socket
import uuid
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from ipaddress import ip_address
from typing import Any, NamedTuple, TypeVar

import psutil
import torch
import torch.distributed as dist

from burnish.distributed import watchdog
from burnish.runtime.logs import log

T = TypeVar("T")
_TIMEOUT = timedelta(days=1)  # a rank may prepare data, wait for rewards or upload for long; a lost one shows at once


@dataclass(frozen=True)
class World:
    """This process's place among the ranks of a run, and the collectives over all of them."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0  # on this machine
    local_size: int = 1
    group: Any = None  # on gloo, so that waiting for another rank holds up no GPU
    num_machines: int = 1

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, in order."""
        if self.size == 1:
            return [value]
        sent: list[Any] = [None] * self.size
        dist.all_gather_object(sent, (value, _relay.take()), group=self.group)
        for rank, (_, warnings) in enumerate(sent if self.is_first else []):
            _relay.repeat(rank, warnings)
        return [each for each, _ in sent]

    def broadcast(self, value: T) -> T:
        """Return the first rank's value."""
        if self.size == 1:
            return value
        holder = [value if self.is_first else None]
        dist.broadcast_object_list(holder, 0, group=self.group)
        return value if self.is_first else holder[0]  # type: ignore[return-value]

    def barrier(self) -> None:
        if self.size > 1:
            dist.barrier(self.group)

    def align(self, tensor: torch.Tensor, source: int = 0) -> None:
        """Overwrite a tensor with that of another rank."""
        if self.size > 1:
            dist.broadcast(whole := tensor.contiguous(), source, group=self.group_for(tensor.device))
            if whole is not tensor:
                tensor.copy_(whole)

    def group_for(self, device: torch.device) -> Any:
        return self.group if device.type == "cpu" else None


ALONE = World()


def world() -> World:
    """Return the processes that torchrun, accelerate or Ray started with this one. The first call joins them."""
    several = dist.get_world_size() > 1 if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", "1")) > 1
    return _joined() if several else ALONE


def require_group() -> None:
    """Start a process group of one if there is none, since torch's distributed engines need a group."""
    if world() is ALONE and not dist.is_initialized():
        dist.init_process_group(_backend(), store=dist.HashStore(), rank=0, world_size=1)


@cache
def _joined() -> World:
    shared: Any
    if dist.group.WORLD is not None:
        shared, rank, size = dist.group.WORLD.get_group_store(), dist.get_rank(), dist.get_world_size()
    else:
        shared, rank, size = next(dist.rendezvous("env://"))
        shared.set_timeout(_TIMEOUT)  # NCCL's ranks meet there, at their first collective
    ranks = exchange_addresses(shared, rank, size)
    for name, value in local_variables(ranks, rank).items():
        os.environ.setdefault(name, value)
    local_rank, local_size = int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
    if torch.cuda.is_available() and local_rank < torch.cuda.device_count():
        torch.cuda.set_device(local_rank)
    if not dist.is_initialized():
        dist.init_process_group(_backend(), store=shared, rank=rank, world_size=size, timeout=_TIMEOUT)
    log.addHandler(_relay)
    group = dist.new_group(backend="gloo", timeout=_TIMEOUT)
    joined = World(rank, size, local_rank, local_size, group, count_machines(ranks))
    # A connection of its own, since a rank that waits at the store holds the one that it waits on.
    store = dist.PrefixStore(joined.broadcast(uuid.uuid4().hex), shared.clone())
    launcher_has_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    watchdog.install(watchdog.FailureWatchdog(store, joined.rank, joined.size, launcher_has_store))
    return joined


def _backend() -> str:
    return "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"


class RankAddress(NamedTuple):
    host: str
    address: str | None  # from which it reaches MASTER_ADDR
    local_size: int  # as its launcher says, or 0


def exchange_addresses(store: Any, rank: int, size: int) -> list[RankAddress]:
    """Return where every rank is. This goes through the store, since gloo cannot connect without the answer."""
    address = _address_towards(master) if (master := os.environ.get("MASTER_ADDR")) else None
    own = RankAddress(socket.gethostname(), address, int(os.environ.get("LOCAL_WORLD_SIZE", "0")))
    store.set(f"address/{rank}", json.dumps(own))
    return [RankAddress(*json.loads(each)) for each in store.multi_get([f"address/{n}" for n in range(size)])]


def local_variables(ranks: list[RankAddress], rank: int) -> dict[str, str]:
    """Return what torch and accelerate read from the environment, and a SLURM script need not have put there."""
    hosts = [each.host for each in ranks]
    variables = {"LOCAL_RANK": str(hosts[:rank].count(hosts[rank])), "LOCAL_WORLD_SIZE": str(hosts.count(hosts[rank]))}
    # Gloo would listen where the host's name resolves to, which on Debian and Ubuntu is loopback.
    interface = _interface(ranks, rank)
    return variables | ({"GLOO_SOCKET_IFNAME": interface} if interface else {})


def count_machines(ranks: list[RankAddress]) -> int:
    if all(each.local_size for each in ranks):
        return round(sum(1 / each.local_size for each in ranks))
    return len({each.host for each in ranks})


def _interface(ranks: list[RankAddress], rank: int) -> str | None:
    """Find the interface that reaches the other machines. On the master's own, its address may be loopback."""
    outward = [each.address for each in ranks if each.address and not ip_address(each.address).is_loopback]
    own = ranks[rank].address
    if outward and own not in outward:
        own = _address_towards(outward[0])
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address.partition("%")[0] == own for each in addresses):
            return name
    return None


def _address_towards(host: str) -> str | None:
    """Return this machine's address on the route to `host`. Connecting a datagram socket sends nothing."""
    with suppress(socket.gaierror):
        for family, kind, _, _, place in sorted(socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(place)
                return str(probe.getsockname()[0]).partition("%")[0]
    return None


class _WarningRelay(logging.Handler):
    """Carries a warning that only a later rank has to the first rank, which alone prints, with the next `gather`."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._known: set[str] = set()
        self._new: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno == logging.WARNING and (message := record.getMessage()) not in self._known:
            self._known.add(message)
            self._new.append(message)

    def take(self) -> list[str]:
        return [self._new.pop(0) for _ in range(len(self._new))]

    def repeat(self, rank: int, messages: list[str]) -> None:
        for message in messages:
            if message not in self._known:
                self._known.add(message)
                log.warning("On rank %d: %s", rank, message)


_relay = _WarningRelay()
