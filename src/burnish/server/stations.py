"""A few models that share the base's tensors, and whose turn it is to sample on them. It knows no request.

Building one takes trial passes, and an RL loop brings a new adapter at every step. So a station that is idle takes
the next adapter of its shape by copying the tensors in.
"""

import asyncio
import weakref
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import torch

from burnish.errors import InputError
from burnish.model.lora import Adapter, with_lora
from burnish.model.parallel.gathering import twin
from burnish.model.policy import Policy
from burnish.sampling.sampler import Sampler

MAX_STATIONS = 4


class Station:
    def __init__(self, base: Policy, adapter: Adapter | None) -> None:
        model = twin(base.model) if adapter is None else with_lora(twin(base.model), adapter.config, 0)
        self.policy = Policy(model, base.dtype, layout=base.layout, frozen=True, quiet=True)
        self.policy.spare_memory = base.spare_memory // 2  # a sampler takes a share, and all may be busy at once
        self.sampler = Sampler(self.policy)
        self.shape = _shape(adapter)
        self._held: Callable[[], Adapter | None] = lambda: None

    def holds(self, adapter: Adapter | None) -> bool:
        return self.shape is None if adapter is None else self._held() is adapter

    @torch.no_grad()
    def take(self, adapter: Adapter) -> None:
        if not all(tensor.isfinite().all() for tensor in adapter.tensors.values()):
            raise InputError("The sampler's weights are not finite. Resume from an earlier checkpoint.")
        self._held = lambda: None
        for name, parameter in self.policy.model.named_parameters():
            if ".lora_" in name:
                parameter.copy_(adapter.tensors[name.replace(".default.", ".")])
        self.policy.weights.refresh(frozen=True)
        self.policy.version += 1
        self._held = weakref.ref(adapter)


def _shape(adapter: Adapter | None) -> object:
    if adapter is None:
        return None
    return adapter.config.lora_alpha, {name: tensor.shape for name, tensor in adapter.tensors.items()}


@dataclass(eq=False)
class _Turn:
    adapter: Adapter | None
    alone: bool
    begun: asyncio.Event = field(default_factory=asyncio.Event)
    num_users: int = 0
    station: Station | None = None


class Stations:
    def __init__(self, base: Callable[[], Policy]) -> None:
        self._base = base
        self._turns: list[_Turn] = []  # in order of arrival; the first `MAX_STATIONS` have begun
        self._idle: list[Station] = []  # the one that was used last is last

    @asynccontextmanager
    async def turn(self, adapter: Adapter | None, *, alone: bool = False) -> AsyncIterator[Station]:
        """A station that holds `adapter`, shared with the other callers for it unless `alone`."""
        # While some turns wait, those under way take nobody new, so that they end.
        joinable = [] if alone else self._turns[MAX_STATIONS:] or self._turns
        turn = next((turn for turn in joinable if turn.adapter is adapter and not turn.alone), None)
        if turn is None:
            self._turns.append(turn := _Turn(adapter, alone))
        turn.num_users += 1
        try:
            self._begin()
            await turn.begun.wait()
            turn.station = turn.station or self._ready(adapter)
            yield turn.station
        finally:
            turn.num_users -= 1
            if not turn.num_users:
                self._turns.remove(turn)
                self._idle += [turn.station] if turn.station else []
                self._begin()

    def _begin(self) -> None:
        for turn in self._turns[:MAX_STATIONS]:
            turn.begun.set()

    def _ready(self, adapter: Adapter | None) -> Station:
        shape = _shape(adapter)
        alike = [station for station in self._idle if station.shape == shape]
        if alike:
            station = max(alike, key=lambda station: station.holds(adapter))
        else:
            if len(self._idle) + sum(turn.station is not None for turn in self._turns) >= MAX_STATIONS:
                del self._idle[0]
            self._idle.append(station := Station(self._base(), adapter))
        if adapter is not None and not station.holds(adapter):
            station.take(adapter)
        self._idle.remove(station)
        return station
