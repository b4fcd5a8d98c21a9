"""GFPO's filter (arXiv:2508.09726): train only on the few episodes of each group that a second measure prefers."""

import reprlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from burnish.errors import InputError
from burnish.sequence import Episode

Measure = Callable[[list[list[Episode]], Tensor], NDArray[np.float64]]
"""[groups][G] episodes and their weighted rewards -> [groups, G], higher for those to keep."""


def shortest(groups: list[list[Episode]], rewards: Tensor) -> NDArray[np.float64]:
    return np.where(rewards.isnan().numpy(), np.nan, -_lengths(groups))


def reward_per_token(groups: list[list[Episode]], rewards: Tensor) -> NDArray[np.float64]:
    return np.divide(rewards.numpy(), _lengths(groups))


MEASURES: dict[str, Measure] = {"shortest": shortest, "reward_per_token": reward_per_token}


def users_measure(function: Callable[..., Any]) -> Measure:
    """From a function of the completions, as reward functions see them, and the rewards, both as nested lists."""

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
    measure: Measure
    num_kept: int

    def __call__(self, groups: list[list[Episode]], rewards: Tensor) -> list[list[Episode]]:
        """Of two that tie, the one sampled first stays. NaN comes last."""
        best = np.argsort(-self.measure(groups, rewards), kind="stable")[:, : self.num_kept]
        return [[group[index] for index in kept] for group, kept in zip(groups, best, strict=True)]


def _lengths(groups: list[list[Episode]]) -> NDArray[np.float64]:
    return np.array([[len(episode.sequence.at) for episode in group] for group in groups], dtype=np.float64)
