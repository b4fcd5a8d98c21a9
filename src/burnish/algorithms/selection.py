"""Three ways to choose which episodes are trained on: GFPO's filter, dynamic sampling and a replay buffer."""

import reprlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from burnish.algorithms.credit import Group
from burnish.errors import InputError
from burnish.objectives.advantages import deviation
from burnish.runtime.logs import warn_once
from burnish.sequence import Episode, Sequence

Measure = Callable[[list[list[Episode]], Tensor], NDArray[np.float64]]
"""[groups][G] episodes and their weighted rewards -> [groups, G], higher for those to keep."""


def shortest(groups: list[list[Episode]], rewards: Tensor) -> NDArray[np.float64]:
    return np.where(rewards.isnan().numpy(), np.nan, -_lengths(groups))


def reward_per_token(groups: list[list[Episode]], rewards: Tensor) -> NDArray[np.float64]:
    return np.divide(rewards.numpy(), _lengths(groups))


MEASURES: dict[str, Measure] = {"shortest": shortest, "reward_per_token": reward_per_token}


def users_measure(function: Callable[..., Any]) -> Measure:
    """Wrap the user's function of the completions and their rewards, which takes both as nested lists."""

    def measure(groups: list[list[Episode]], rewards: Tensor) -> NDArray[np.float64]:
        result = function([[episode.completion for episode in group] for group in groups], rewards.tolist())
        with suppress(TypeError, ValueError):
            if (scores := np.array([list(map(float, row)) for row in result])).shape == rewards.shape:
                return scores
        raise InputError(
            f"group_filter_func returned {reprlib.repr(result)}. Return a list for each of the {len(groups)} groups, "
            f"with a number for each of its {len(groups[0])} completions."
        )

    return measure


@dataclass(frozen=True)
class GroupFilter:
    """Keeps the `num_kept` episodes of each group that `measure` ranks highest, as GFPO does."""

    measure: Measure
    num_kept: int

    def __call__(self, groups: list[list[Episode]], rewards: Tensor) -> list[list[Episode]]:
        """Return the filtered groups. Of two that tie, the one sampled first stays, and NaN comes last."""
        best = np.argsort(-self.measure(groups, rewards), kind="stable")[:, : self.num_kept]
        return [[group[index] for index in kept] for group, kept in zip(groups, best, strict=True)]


@dataclass
class DynamicSampling:
    """Samples spare batches of prompts until enough groups vary. Copies of those then fill any places that are left."""

    max_batches: int  # sampled for one generation batch, the planned one included
    copy_above: float | None = None  # the fraction of varied groups that is enough; None: all of them
    num_spares: int = 0  # batches drawn so far

    def refill(
        self, groups: list[Group], draw_spare: Callable[[int], list[Group]], random: np.random.Generator
    ) -> tuple[list[Group], dict[str, float]]:
        """Return as many groups as were given, with flat ones replaced where possible, and metrics."""
        size, first = len(groups), self.num_spares
        varied = [group for group in groups if not group.flat]
        while not self._enough(len(varied), size) and self.num_spares - first + 1 < self.max_batches:
            varied += [group for group in draw_spare(self.num_spares) if not group.flat]
            self.num_spares += 1
        missing = max(size - len(varied), 0)
        if self._enough(len(varied), size):
            filling = [varied[index] for index in np.resize(random.permutation(len(varied)), missing)]
        else:
            warn_once(
                f"Dynamic sampling found too few groups whose rewards differ within max_sample_batches="
                f"{self.max_batches}, so flat groups fill the rest. Raise it, or check how hard the task is."
            )
            filling = [group for group in groups if group.flat][:missing]
        metrics = {
            "dynamic_sampling/extra_prompts": (self.num_spares - first) * size,
            "dynamic_sampling/frac_filled": missing / size,
        }
        return varied[:size] + filling, metrics

    def _enough(self, num_varied: int, size: int) -> bool:
        return num_varied >= size or (self.copy_above is not None and num_varied > self.copy_above * size)


@dataclass
class ReplayBuffer:
    """Replays stored groups in the place of flat ones. Their ratios still start from the policy that sampled."""

    size: int  # groups
    stored: list[tuple[float, list[Sequence]]] = field(default_factory=list)  # with their priorities, oldest first

    def swap(
        self, groups: list[Group], credited: list[list[Sequence]], random: np.random.Generator
    ) -> tuple[list[list[Sequence]], dict[str, float]]:
        """Replace the flat groups in `credited`, which holds the sequences of `groups`. Also return metrics."""
        for group, sequences in zip(groups, credited, strict=True):
            if not group.flat:
                magnitude = sum(float(np.abs(sequence.columns["advantages"]).mean()) for sequence in sequences)
                self._store(float(deviation(group.rewards)) * magnitude, sequences)
        places = [place for place, group in enumerate(groups) if group.flat and self.stored]
        swapped = list(credited)
        if places:
            priorities = np.array([priority for priority, _ in self.stored])
            repeat = len(places) > len(priorities)
            drawn = random.choice(len(priorities), len(places), replace=repeat, p=priorities / priorities.sum())
            for place, index in zip(places, drawn, strict=True):
                swapped[place] = self.stored[index][1]
        return swapped, {"replay/frac_replaced": len(places) / len(groups), "replay/size": len(self.stored)}

    def _store(self, priority: float, sequences: list[Sequence]) -> None:
        if len(self.stored) == self.size:
            lowest = min(range(self.size), key=lambda index: self.stored[index][0])
            if priority <= self.stored[lowest][0]:
                return
            del self.stored[lowest]
        if priority > 0:
            self.stored.append((priority, sequences))


def _lengths(groups: list[list[Episode]]) -> NDArray[np.float64]:
    return np.array([[len(episode.sequence.at) for episode in group] for group in groups], dtype=np.float64)
