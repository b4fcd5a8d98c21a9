"""Scores a held-out set with the method's own loss, holding one step's tokens at a time."""

import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from burnish.algorithms.base import Algorithm
from burnish.distributed.world import world
from burnish.learner import Learner
from burnish.objectives.metrics import Pool
from burnish.rollouts.collector import length_metrics
from burnish.runtime.progress import Progress, counted, phase
from burnish.runtime.randomness import own_randomness
from burnish.sequence import Episode, Sequence
from burnish.training.callbacks import Callbacks
from burnish.training.predictions import Predictions
from burnish.training.split import Split, naming_errors


@dataclass(frozen=True, kw_only=True)
class Evaluator:
    make_algorithm: Callable[[Split], Algorithm]
    learner: Learner
    callbacks: Callbacks
    predictions: Predictions | None  # for the user's compute_metrics
    seed: int
    show_bar: bool

    def evaluate(self, split: Split, prefix: str) -> dict[str, float]:
        """Score the set, log its metrics under `prefix`, and return the entry."""
        entry = self.callbacks.log(self.score(split, prefix))
        self.callbacks.fire("on_evaluate", entry)
        # What ranks decide from it, such as which checkpoint is best, must not depend on a callback of one of them.
        return world().broadcast(entry)

    def score(self, split: Split, prefix: str) -> dict[str, float]:
        start = time.perf_counter()
        with (
            Progress(show_bar=self.show_bar),
            phase("evaluation"),
            naming_errors(split.title),
            own_randomness(self.seed, self.learner.policy.device),
        ):
            algorithm = self.make_algorithm(split)
            metrics = self._measure(algorithm)
            if self.predictions:
                batches = self.make_algorithm(replace(split, step_rows=self.predictions.batch_size))
                metrics |= self.predictions.metrics(batches, self.learner)
        seconds = time.perf_counter() - start
        metrics |= {
            "num_tokens": self.callbacks.state.num_input_tokens_seen,  # of training, as in TRL
            "runtime": seconds,
            "samples_per_second": split.examples.report.num_kept / seconds,
            "steps_per_second": algorithm.steps_per_epoch / seconds,
        }
        return {name if name.startswith(f"{prefix}_") else f"{prefix}_{name}": v for name, v in metrics.items()}

    def _measure(self, algorithm: Algorithm) -> dict[str, float]:
        """Return the loss and the metrics over all rows together."""
        pool, groups = Pool(), list[list[Episode]]()
        sums, counts = Counter[str](), Counter[str]()
        for number in counted("evaluation", range(algorithm.steps_per_epoch)):
            step = algorithm.step(number)
            weight = step.num_rows if step.divisor is None else step.divisor
            pool.add(self.learner.measure(step.units, step.loss).statistics, weight)
            for name, value in step.metrics.items():
                if not math.isnan(value):
                    sums.update({name: value * step.num_rows})
                    counts[name] += step.num_rows
            groups += [list(map(_without_tokens, group)) for group in step.groups]
            self.callbacks.fire("on_prediction_step")
        metrics = pool.result() | {name: sums[name] / count for name, count in counts.items()}
        if groups:  # a deviation or an extreme is not the mean of the steps' own
            metrics |= length_metrics([episode for group in groups for episode in group])
            metrics |= algorithm.measure_rewards(groups)
        return {"loss": metrics["loss"]} | metrics | algorithm.derive(metrics)


def _without_tokens(episode: Episode) -> Episode:
    """The episode's rewards, ending and length, which are all that the metrics need."""
    return Episode(_blank(len(episode.sequence.at)), episode.finish_reason, episode.rewards, None, episode.ending)


@cache
def _blank(length: int) -> Sequence:
    zeros = np.broadcast_to(np.int64(0), length)
    return Sequence(np.zeros(1, np.int64), zeros, zeros)
