"""Statistics that can be taken per micro-batch and combined afterwards, without waiting for the device."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Mean:
    """The mean of `values` over a whole step, however that was split. It is 0 when there are none."""

    values: Tensor

    @staticmethod
    def reduce(values: Tensor) -> Tensor:
        return values.sum() / max(len(values), 1)


@dataclass(frozen=True)
class Sum:
    values: Tensor
    reduce = staticmethod(torch.sum)


@dataclass(frozen=True)
class Min:
    values: Tensor
    reduce = staticmethod(torch.min)


@dataclass(frozen=True)
class Max:
    values: Tensor
    reduce = staticmethod(torch.max)


Statistic = Mean | Sum | Min | Max
Metrics = Mapping[str, Statistic]


def detach(metrics: Metrics) -> Metrics:
    """The same statistics as flat fp32 values that keep no graph alive."""
    return {name: type(statistic)(statistic.values.detach().float().flatten()) for name, statistic in metrics.items()}


def combine(parts: Iterable[Metrics]) -> dict[str, float]:
    """Reduce the detached statistics of several micro-batches to one number each."""
    found: dict[str, list[Statistic]] = {}
    for part in parts:
        for name, statistic in part.items():
            found.setdefault(name, []).append(statistic)
    return {name: float(same[0].reduce(torch.cat([s.values for s in same]))) for name, same in found.items()}
