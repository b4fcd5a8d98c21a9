"""Measures one epoch of an `Algorithm` without training. It knows no method, and holds one step's tokens at a time."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
import torch
from transformers import set_seed

from burnish.algorithms.base import Algorithm
from burnish.learner import Learner
from burnish.objectives.metrics import Pool
from burnish.rollouts.collector import length_metrics
from burnish.sequence import Episode, Sequence
from burnish.training.randomness import preserve_rng


def measure(algorithm: Algorithm, learner: Learner, on_step: Callable[[int], None]) -> dict[str, float]:
    """The loss and the metrics over all rows together. `on_step` is given the number of rows that are done."""
    pool, groups, num_rows = Pool(), list[list[Episode]](), 0
    sums, counts = Counter[str](), Counter[str]()
    for number in range(algorithm.steps_per_epoch):
        step = algorithm.step(number)
        pool.add(
            learner.measure(step.units, step.loss).statistics, step.num_rows if step.divisor is None else step.divisor
        )
        for name, value in step.metrics.items():
            if not math.isnan(value):
                sums.update({name: value * step.num_rows})
                counts[name] += step.num_rows
        groups += [list(map(_outline, group)) for group in step.groups]
        num_rows += step.num_rows
        on_step(num_rows)
    metrics = pool.result() | {name: sums[name] / count for name, count in counts.items()}
    if groups:  # a deviation or an extreme is not the mean of the steps' own
        metrics |= length_metrics([episode for group in groups for episode in group]) | algorithm.judge(groups)
    return {"loss": metrics["loss"]} | metrics | algorithm.derive(metrics)


@contextmanager
def own_randomness(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the global generators, which users' rewards and tools draw from, and then put them back as they were."""
    with preserve_rng(device):
        set_seed(seed)
        yield


def _outline(episode: Episode) -> Episode:
    """Its rewards, ending and length, without its tokens or text."""
    return Episode(_blank(len(episode.sequence.at)), episode.finish_reason, episode.rewards, None, episode.ending)


@cache
def _blank(length: int) -> Sequence:
    zeros = np.broadcast_to(np.int64(0), length)
    return Sequence(np.zeros(1, np.int64), zeros, zeros)
