"""Statistics that can be taken per micro-batch and combined afterwards, without waiting for the device."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor


@dataclass(frozen=True)
class Statistic:
    """Values to be reduced over a whole step, however that was split. With none at all, the result is 0."""

    values: Tensor
    where: Tensor | None = None  # which values count. Selecting them at once would wait for the device.
    reduce: ClassVar[Callable[..., Tensor]]


class Mean(Statistic):
    reduce = staticmethod(torch.mean)


class Sum(Statistic):
    reduce = staticmethod(torch.sum)


class Min(Statistic):
    reduce = staticmethod(torch.amin)


class Max(Statistic):
    reduce = staticmethod(torch.amax)


Metrics = Mapping[str, Statistic]


def detach(metrics: Metrics) -> Metrics:
    """Return the same statistics in fp32, keeping no graph alive."""
    return {name: type(s)(s.values.detach().float(), s.where) for name, s in metrics.items()}


def on_cpu(metrics: Metrics) -> Metrics:
    return {name: type(s)(_selected(s).cpu()) for name, s in metrics.items()}


def combine(parts: Iterable[Metrics]) -> dict[str, float]:
    """Reduce the detached statistics of several micro-batches to one number each."""
    found: dict[str, list[Statistic]] = {}
    for part in parts:
        for name, statistic in part.items():
            found.setdefault(name, []).append(statistic)
    return {name: _reduce(same) for name, same in found.items()}


class Pool:
    """Combines the statistics of many steps as if they had been one, keeping a few numbers for each name."""

    def __init__(self) -> None:
        self._sums: dict[str, float] = {}
        self._others: dict[str, tuple[float, int]] = {}  # a numerator and a denominator
        self._weight = 0.0

    def add(self, parts: Iterable[Metrics], weight: float) -> None:
        """Add one step's micro-batches, whose sums have been divided by `weight` or by a fixed multiple of it."""
        self._weight += weight
        for name, statistic in (item for part in parts for item in part.items()):
            values = _selected(statistic).double()
            if isinstance(statistic, Sum):
                self._sums[name] = self._sums.get(name, 0.0) + weight * float(values.sum())
                continue
            total, count = self._others.get(name, (0.0, 0))
            if isinstance(statistic, Mean):
                total, count = total + float(values.sum()), count + len(values)
            elif len(values):
                total, count = float(type(statistic).reduce(torch.cat([values, values.new_full((count,), total)]))), 1
            self._others[name] = total, count

    def result(self) -> dict[str, float]:
        sums = {name: total / (self._weight or 1) for name, total in self._sums.items()}
        return sums | {name: total / (count or 1) for name, (total, count) in self._others.items()}


def _selected(statistic: Statistic) -> Tensor:
    return statistic.values.flatten() if statistic.where is None else statistic.values[statistic.where]


def _reduce(same: list[Statistic]) -> float:
    values = torch.cat(list(map(_selected, same)))
    return float(type(same[0]).reduce(values)) if len(values) else 0.0
