"""Warns when a run is going nowhere, and ends one that cannot do its job."""

import math
from collections import deque
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np
import torch

from burnish.distributed.world import world
from burnish.errors import InputError
from burnish.learner import Learner
from burnish.model.parallel.shards import local
from burnish.rollouts import completions_log
from burnish.sequence import Episode
from burnish.training.monitoring.metrics import Outcome

Metrics = Mapping[str, float]  # finite, or absent

_MANY = 0.5
_LOW_ENTROPY, _ENTROPY_LEFT = 0.05, 0.1  # in nats, and as a share of the first step's
_WIDE_GAP = 0.1  # in nats for each token: several times what rounding to bfloat16 causes
_NEARLY_SOLVED = 0.8  # of the way from the first step's mean reward to the best episode's
_CONSTANT_STEPS = 100  # after which a long run is told of a constant reward, without waiting for its end
_NO_SPREAD = 1e-12  # the deviation of equal numbers is not always exactly 0
_WINDOW = 10  # steps, of which fewer than half may be skipped
_MOST_UNSCORED = 16  # generation batches in a row
_RARE_REWARDS = 4  # a reward that applies to few rows leaves gaps, so a fault is this many times the longest so far
_TRIAL_STEPS = 20  # a shorter run only tries a script out, and need not learn
_MOST_IDLE = 200  # steps without any gradient, after which a long run does not wait for its end
_MOST_UNANSWERED = 16  # generation batches in a row that relied on tools, and in which no call succeeded
_RELIANCE = 0.5  # calls for each episode. A model that seldom calls a tool may just not know how yet
_TOOL_FAULTS = ("failure", "exception", "timeout")
_DIVERGED = (
    "Lower learning_rate, or compute in fp32 (bf16=False, fp16=False). If the loss had risen, the latest weights are "
    "not worth resuming."
)


@dataclass(frozen=True)
class Symptom:
    """A sign of trouble, which is present when the mean of the latest `window` readings `is_bad`."""

    kind: str
    window: int
    is_bad: Callable[[float], bool]
    message: str  # with the fields `mean` and `count`
    judges_short_runs: bool = False  # a run that ends before the window is full
    still_in: int = 0  # so many of the latest readings must each be bad too, for a sign that training itself mends


FLAT = Symptom(
    "flat_groups",
    32,
    lambda share: share == 1,
    "Nothing is being learned from the rewards: every recent group was flat (all its rewards equal) or wholly masked. "
    "Unless the task is solved, check the reward function, or raise num_generations, temperature or "
    "max_completion_length.",
    judges_short_runs=True,
)
CUT_OFF = Symptom(
    "cut_off",
    10,
    lambda share: share > _MANY,
    "Most completions are cut off: in the last {count} batches, {mean:.0%} reached the length limit, so the rewards "
    "judge unfinished text. If they are meant to end by themselves, raise max_completion_length, or check that the "
    "model writes one of its stop tokens.",
    still_in=3,
)
COLLAPSE = Symptom(
    "entropy_collapse",
    10,
    lambda share: share == 1,
    f"Entropy has collapsed: it fell below {_LOW_ENTROPY} and to under {_ENTROPY_LEFT:.0%} of its first value, while "
    "the reward is still short of the best seen. The model has stopped exploring. Lower learning_rate, or raise "
    "temperature or beta.",
)
GAP = Symptom(
    "sampler_gap",
    5,
    lambda gap: gap > _WIDE_GAP,
    "The sampler and the learner disagree: their logprobs of the same tokens differ by {mean:.2g} on average, so the "
    "gradient is biased. With a rollout_func, return logprobs from the present weights at the same temperature. "
    "Start vLLM servers with the learner's dtype. Otherwise compute in fp32 (bf16=False, fp16=False).",
)
SUPPRESSED = Symptom(
    "suppressed_tokens",
    5,
    lambda share: share > _MANY,
    "The correction for the sampler leaves little to train on: in the last {count} steps it dropped {mean:.0%} of the "
    "tokens, or weighed them by under 0.1. A product of ratios falls towards 0 on long completions, so set "
    'vllm_importance_sampling_mode="token_truncate", or tis_ratio_type="token". Widen any mask that you have set.',
    judges_short_runs=True,
)
SKIPPED = Symptom(
    "nonfinite_gradient",
    10,
    lambda share: share >= 0.3,
    "Gradients keep being non-finite: {mean:.0%} of the last {count} steps were skipped, and changed no weight. "
    "Lower learning_rate, or compute in fp32 (bf16=False, fp16=False).",
    judges_short_runs=True,
)


class Health:
    """Watches each step's metrics, and reports each symptom once. Findings map a message to its symptom's kind."""

    def __init__(self, reward_names: Collection[str] = (), *, logs_completions: bool = False) -> None:
        self._samples_source = completions_log.NAME if logs_completions else "log_completions=True"
        # Of the rewards that have not yet varied, the one value that each has given. A lone one makes flat groups.
        self._constant: dict[str, float | None] = dict.fromkeys(reward_names if len(reward_names) > 1 else ())
        self._num_scored_steps = 0
        symptoms = (FLAT, CUT_OFF, COLLAPSE, GAP, SUPPRESSED, SKIPPED)
        self._readings = {symptom: deque[float](maxlen=symptom.window) for symptom in symptoms}
        self._first: dict[str, float] = {}
        self._best_reward = float("-inf")
        self._nearly_solved: bool | None = None  # None while no reward has been seen

    def see(self, metrics: Metrics) -> dict[str, str]:
        found: dict[str, str] = {}
        for symptom, values in self._read(metrics).items():
            if (readings := self._readings.get(symptom)) is not None:
                readings.extend(values)
                if len(readings) == symptom.window:
                    found |= self._judge(symptom)
        self._follow_rewards(metrics)
        return found | (self._constant_rewards() if self._num_scored_steps == _CONSTANT_STEPS else {})

    def finish(self) -> dict[str, str]:
        found: dict[str, str] = {}
        for symptom, readings in list(self._readings.items()):
            if readings and symptom.judges_short_runs:
                found |= self._judge(symptom)
        return found | (self._constant_rewards() if self._num_scored_steps else {})

    def _follow_rewards(self, metrics: Metrics) -> None:
        self._num_scored_steps += "groups" in metrics
        for name, value in list(self._constant.items()):
            if (mean := metrics.get(f"rewards/{name}/mean")) is None:
                continue
            self._constant[name] = mean
            if value not in (None, mean) or metrics[f"rewards/{name}/std"] > _NO_SPREAD:
                del self._constant[name]

    def _constant_rewards(self) -> dict[str, str]:
        constant, self._constant = self._constant, {}
        return {
            f"The reward {name} has given nothing but {'None' if value is None else f'{value:g}'} in this run, so it "
            "teaches nothing. Unless that is expected, check that it suits the completions and the dataset's columns: "
            f"{self._samples_source} shows what it is given.": "constant_reward"
            for name, value in constant.items()
        }

    def _read(self, metrics: Metrics) -> dict[Symptom, list[float]]:
        readings = {SKIPPED: [float("grad_norm" not in metrics)]}
        if "frac_groups_without_signal" in metrics:
            readings[FLAT] = [metrics["frac_groups_without_signal"]] * int(metrics.get("groups", 1))
        if "reward" in metrics:
            reward, first = metrics["reward"], self._first.setdefault("reward", metrics["reward"])
            self._best_reward = max(self._best_reward, metrics.get("best_reward", reward))
            self._nearly_solved = reward - first >= _NEARLY_SOLVED * (self._best_reward - first) > 0
            # Only here does a cut do harm: distillation learns from the start of a completion as well as from all.
            readings[CUT_OFF] = [metrics.get("completions/clipped_ratio", 0)]
        # Both means are exactly 0 in a step with no token to train, which says nothing of the model.
        if (entropy := metrics.get("entropy")) and self._nearly_solved is not None:
            floor = min(_LOW_ENTROPY, _ENTROPY_LEFT * self._first.setdefault("entropy", entropy))
            readings[COLLAPSE] = [float(entropy < floor and not self._nearly_solved)]
        # The gap of a stale sample is mostly what has been learned since.
        if (gap := metrics.get("sampling/sampling_logp_difference/mean")) and not metrics.get("staleness/max"):
            readings[GAP] = [gap]
        if "sampling/frac_suppressed_tokens" in metrics:
            readings[SUPPRESSED] = [metrics["sampling/frac_suppressed_tokens"]]
        return readings

    def _judge(self, symptom: Symptom) -> dict[str, str]:
        readings = list(self._readings[symptom])
        mean, count = fmean(readings), len(readings)
        if not all(map(symptom.is_bad, [mean, *readings[count - symptom.still_in :]])):
            return {}
        del self._readings[symptom]
        return {symptom.message.format(mean=mean, count=count): symptom.kind}


@dataclass
class Failures:
    """Counts the faults that end a run if they go on. Checkpoints hold the fields under these names."""

    skipped: list[bool] = field(default_factory=list)  # for each of the latest steps
    num_unscored: int = 0  # the latest generation batches in which no episode had a reward
    longest_unscored: int = 0  # of such stretches that came to an end
    num_unanswered: int = 0
    has_scored: bool = False
    has_learned: bool = False

    @property
    def is_diverging(self) -> bool:
        return bool(self.skipped) and self.skipped[-1]

    def add(self, outcome: Outcome, groups: list[list[Episode]]) -> None:
        norms = outcome.grad_norm, outcome.metrics.get("critic_grad_norm", 0.0)
        self.skipped = [*self.skipped[1 - _WINDOW :], not all(map(math.isfinite, norms))]
        self.has_learned |= outcome.grad_norm > 0
        if judged := [episode for group in groups for episode in group if len(episode.rewards)]:
            if any(episode.feedback or not np.isnan(episode.rewards).all() for episode in judged):
                self.longest_unscored = max(self.longest_unscored, self.num_unscored)
                self.num_unscored, self.has_scored = 0, True
            else:
                self.num_unscored += 1
        if groups and (calls := outcome.metrics.get("tools/call_frequency")):
            failed, raised, late = (outcome.metrics.get(f"tools/{name}_frequency", 0.0) for name in _TOOL_FAULTS)
            if not math.isclose(failed, 1):
                self.num_unanswered = 0
            elif calls * (raised + late) >= _RELIANCE:
                self.num_unanswered += 1

    def check(self, num_steps: int, *, has_sampled: bool) -> None:
        """Raise, after a step, if a fault has gone on for too long."""
        if self.is_diverging and 2 * sum(self.skipped) >= _WINDOW:
            raise self._divergence()
        if has_sampled and self.num_unscored >= max(_MOST_UNSCORED, _RARE_REWARDS * self.longest_unscored):
            raise self._no_rewards()
        if has_sampled and self.num_unanswered >= _MOST_UNANSWERED:
            self.num_unanswered = 0  # a resumed run gets as long again
            raise InputError(
                f"Every call that reached a tool raised or timed out in the last {_MOST_UNANSWERED} generation "
                "batches. Mend the tools, or raise tool_timeout. If the errors are meant for the model, return them."
            )
        if not self.has_learned and num_steps % _MOST_IDLE == 0:
            raise _nothing_learned(num_steps)

    def check_end(self, num_steps: int, learner: Learner) -> None:
        """Raise, after the last step, if the run has diverged, had no reward or learned nothing."""
        if self.is_diverging and (all(self.skipped[-2:]) or 2 * sum(self.skipped) >= len(self.skipped)):
            raise self._divergence()
        norm = torch.nn.utils.get_total_norm([local(master.data) for master in learner.policy.weights.masters])
        if not all(world().gather(math.isfinite(float(norm)))):
            raise InputError(f"Training has diverged: the norm of the weights is not finite. {_DIVERGED}")
        if self.num_unscored and not self.has_scored:
            raise self._no_rewards()
        if num_steps >= _TRIAL_STEPS and not self.has_learned:
            raise _nothing_learned(num_steps)

    def _divergence(self) -> InputError:
        return InputError(
            f"Training has diverged: the gradient was not finite in {sum(self.skipped)} of the last "
            f"{len(self.skipped)} steps, which were skipped. {_DIVERGED}"
        )

    def _no_rewards(self) -> InputError:
        batches = "generation batch" if self.num_unscored == 1 else f"{self.num_unscored} generation batches"
        return InputError(
            f"Every reward was None for every completion of the last {batches}, so nothing can be learned. "
            "Have a reward function return a number for these rows."
        )


def _nothing_learned(num_steps: int) -> InputError:
    return InputError(
        f"Nothing was learned: the gradient was zero in all {num_steps} steps. If the method has rewards, they were "
        "equal within every group, or every completion was masked. Check the reward function, or raise "
        "num_generations, temperature or max_completion_length."
    )
