"""Turns the outcomes of steps into log entries."""

import math
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from statistics import fmean

from burnish.runtime.serialization import State


@dataclass(frozen=True)
class Outcome:
    """What one optimizer step did."""

    loss: float
    grad_norm: float
    learning_rate: float
    epoch: float
    num_tokens: int  # read or sampled
    tokens_unshared: float  # what the learner would have computed without sharing prefixes
    tokens_computed: float
    seconds: float  # the whole step, the two below included
    seconds_sampling: float
    seconds_rewards: float
    metrics: Mapping[str, float]  # the method's own


@dataclass
class StepTotals:
    """Sums over a stretch of steps. Checkpoints hold them under these names."""

    num_steps: int = 0
    num_tokens: int = 0
    loss: float = 0.0
    unshared: float = 0.0
    computed: float = 0.0
    seconds: float = 0.0
    sampling: float = 0.0
    rewards: float = 0.0

    def add(self, outcome: Outcome) -> None:
        self.num_steps += 1
        self.num_tokens += outcome.num_tokens
        self.loss += outcome.loss
        self.unshared += outcome.tokens_unshared
        self.computed += outcome.tokens_computed
        self.seconds += outcome.seconds
        self.sampling += outcome.seconds_sampling
        self.rewards += outcome.seconds_rewards

    def speed(self) -> dict[str, float]:
        return {
            "tokens_per_second": self.num_tokens / self.seconds,
            "time/sampling": self.sampling / self.seconds,
            "time/rewards": self.rewards / self.seconds,
            "time/training": 1 - (self.sampling + self.rewards) / self.seconds,
            "tokens_saved_by_sharing": 1 - self.computed / self.unshared if self.unshared else 0.0,
        }


class Meter:
    """Averages the steps between two logs, and sums up the run."""

    def __init__(self) -> None:
        self._start = time.perf_counter()
        self._run, self._recent = StepTotals(), StepTotals()
        self._values: defaultdict[str, list[float]] = defaultdict(list)
        self._latest: dict[str, float] = {}

    @property
    def num_steps(self) -> int:
        return self._run.num_steps

    @property
    def has_news(self) -> bool:
        return self._recent.num_steps > 0

    def add(self, outcome: Outcome) -> None:
        self._run.add(outcome)
        self._recent.add(outcome)
        self._latest = {"grad_norm": outcome.grad_norm, "learning_rate": outcome.learning_rate}
        for name, value in {**outcome.metrics, "step_time": outcome.seconds}.items():
            self._values[name].append(value)

    def flush(self) -> dict[str, float]:
        """The entry for the steps since the last one. As in transformers, norm and rate are the latest step's."""
        recent = self._recent
        entry = {"loss": recent.loss / recent.num_steps} | self._latest | self._means() | recent.speed()
        self._recent = StepTotals()
        self._values.clear()
        return entry

    def summary(self, num_samples: float) -> dict[str, float]:
        """The closing entry. As in TRL, it also carries the method's metrics from steps not yet logged."""
        runtime = time.perf_counter() - self._start
        entry = {
            "train_runtime": runtime,
            "train_samples_per_second": num_samples / runtime,
            "train_steps_per_second": self.num_steps / runtime,
            "train_loss": self._run.loss / self.num_steps,
        }
        return entry | (self._means() if self.has_news else {}) | self._run.speed()

    def state_dict(self) -> State:
        totals = {"run": asdict(self._run), "recent": asdict(self._recent), "values": dict(self._values)}
        return totals | {"latest": self._latest, "runtime": time.perf_counter() - self._start}

    def load_state_dict(self, state: State) -> None:
        self._run, self._recent = StepTotals(**state["run"]), StepTotals(**state["recent"])
        self._values, self._latest = defaultdict(list, state["values"]), state["latest"]
        self._start = time.perf_counter() - state["runtime"]

    def _means(self) -> dict[str, float]:
        # A method reports NaN for what a step left undefined, such as a reward that applied to none of its rows.
        defined = {name: [v for v in values if not math.isnan(v)] for name, values in self._values.items()}
        means = {name: fmean(values) if values else math.nan for name, values in defined.items()}
        return means | {"num_tokens": self._run.num_tokens}
