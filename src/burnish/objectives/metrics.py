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
    """The same statistics in fp32, keeping no graph alive."""
    return {name: type(s)(s.values.detach().float(), s.where) for name, s in metrics.items()}


def combine(parts: Iterable[Metrics]) -> dict[str, float]:
    """Reduce the detached statistics of several micro-batches to one number each."""
    found: dict[str, list[Statistic]] = {}
    for part in parts:
        for name, statistic in part.items():
            found.setdefault(name, []).append(statistic)
    return {name: _reduce(same) for name, same in found.items()}


def _reduce(same: list[Statistic]) -> float:
    values = torch.cat([s.values.flatten() if s.where is None else s.values[s.where] for s in same])
    return float(type(same[0]).reduce(values)) if len(values) else 0.0
