"""Calls the user's reward functions on a batch of completions, and checks what they return and log."""

import concurrent.futures
import copy
import functools
import inspect
import math
import re
import reprlib
import statistics
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from burnish.errors import InputError
from burnish.rollouts import completions_log, user_functions
from burnish.rollouts.background import on_shared_loop
from burnish.rollouts.main_thread import MainThreadQueue
from burnish.rollouts.user_functions import SampleLabels, describe_exception
from burnish.runtime.logs import log, warn_once
from burnish.runtime.progress import phase
from burnish.runtime.records import Json
from burnish.runtime.threads import NeedsTrainingThread, movable

BUILT_IN_METRICS = re.compile(
    r"""loss | grad_norm | learning_rate | epoch | step | step_time | total_flos | runtime | groups
      | (num_)?tokens | tokens/(total|computed) | num_input_tokens_seen | tokens_saved_by_sharing
      | (train_)?(tokens|samples|steps)_per_second | train_(loss|runtime) | time/(sampling|rewards|training)
      | (best_)?reward | reward_std | frac_reward_zero_std | frac_groups_without_signal | advantages/(mean|std)
      | entropy(_coef)? | kl(_coef|_cov_penalty)? | beta | (aux|policy|critic)_loss | critic_grad_norm
      | values_(mean|clipfrac) | (cispo_clip|clip_cov)_ratio | val/contain_eos_token | sdpo/\w+_loss
      | rewards/(chosen|rejected|margins|accuracies) | (logps|logits)/(chosen|rejected)
      | completions/(clipped_ratio|(mean|min|max)_(terminated_)?length)
      | episodes/(mean_turns|ended_by_\w+) | tools/\w+_frequency
      | (clip_ratio|mask_ratio|prob_diff|vespo|sampling|objective|replay|dynamic_sampling|self_distillation)/.+""",
    re.VERBOSE,
)
RewardFunc = Callable[..., Any]
Reward = tuple[float, str]  # NaN where it does not apply, and feedback, which may be empty

RESERVED = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
_WITHHELD = ("prompt", "completion")
_CONTRACT = "Return a list with one finite number per completion, or None in it where the reward does not apply."


@dataclass(frozen=True)
class RewardScores:
    values: np.ndarray  # [N, F] float64, NaN where a function does not apply
    metrics: dict[str, float]  # the mean of what log_metric was given, by name
    extra: dict[str, list[Any]]  # what log_extra was given, by column
    feedback: list[str | None]  # for each completion, a line from each function that gave any
    lines: list[Json] = field(default_factory=list)  # for the completions log, if there is one


class Rewards:
    """Scores completions with one or several reward functions, plain or async, and holds their names and weights.

    `from_environments` names further rewards, of weight 1, whose values the environments give with the episodes.
    """

    def __init__(
        self,
        funcs: RewardFunc | Sequence[RewardFunc],
        weights: Sequence[float] | None = None,
        from_environments: Sequence[str] = (),
    ) -> None:
        self.funcs: list[Any] = list(funcs) if isinstance(funcs, list | tuple) else [funcs]
        if not (self.funcs or from_environments):
            raise InputError("reward_funcs is empty. Give at least one reward function.")
        for func in self.funcs:
            if not callable(func):
                raise InputError(f"reward_funcs has {reprlib.repr(func)}, which is not callable. Pass functions.")
        self._signatures = [user_functions.parameters_of(func) for func in self.funcs]
        self.names = _distinct([*map(_name, self.funcs), *from_environments])
        self.weights = np.concatenate([_weights(weights, len(self.funcs)), np.ones(len(from_environments))])
        self._from_environments = from_environments
        self.trainer_state: Any = None
        self.completions_path: Path | None = None  # None: completions are not logged
        self._has_warned, self._is_evaluating = threading.Event(), False
        self._main_thread: MainThreadQueue | None = None
        self._on_training_thread: set[int] = set()  # the functions that have claimed it

    def for_step(self, step: int, main_thread: MainThreadQueue) -> Self:
        """Return a copy for another thread, whose functions see the trainer's state as of the step that will train."""
        rewards = copy.copy(self)
        rewards._main_thread, rewards.trainer_state = main_thread, copy.copy(self.trainer_state)
        if self.trainer_state is not None:
            rewards.trainer_state.global_step = step
        return rewards

    def for_evaluation(self) -> Self:
        """Return a copy whose lines in the completions log are marked as an evaluation's."""
        rewards = copy.copy(self)
        rewards._is_evaluating = True
        return rewards

    def check(self, columns: Collection[str], *, complete: bool = True) -> None:
        """Refuse these columns if they clash with an argument, or are `complete` and lack what a function requires."""
        for column in columns:
            if column in RESERVED:
                raise InputError(
                    f"The dataset column {column!r} would hide the reward functions' own argument of that name. "
                    "Rename or remove the column."
                )
        offered = [*RESERVED, *(column for column in columns if column not in _WITHHELD)]
        for name, parameters in zip(self.names, self._signatures, strict=False):
            for parameter in user_functions.required(parameters):
                if parameter.kind is parameter.POSITIONAL_ONLY:
                    raise InputError(
                        f"Reward function {name} takes {parameter.name!r} by position only, but rewards are called "
                        "by keyword. Remove the / from its signature."
                    )
                if complete and user_functions.spelling(parameter.name, offered) is None:
                    raise InputError(
                        f"Reward function {name} requires {parameter.name!r}, but it can only be given "
                        f"{', '.join(offered)}. Rename the parameter, or add that column to the dataset."
                    )

    def score(
        self,
        *,
        prompts: list[Any],
        completions: list[Any],
        completion_ids: list[Any],
        columns: Mapping[str, list[Any]],
        labels: list[str],
        environment_rewards: Sequence[Mapping[str, Any]] = (),
    ) -> RewardScores:
        """Call each function once. Every list has one entry per completion; `labels` name the rows in errors."""
        self.check(columns)
        metrics: dict[str, list[float]] = defaultdict(list)
        extra: dict[str, list[Any]] = defaultdict(list)
        arguments = {name: values for name, values in columns.items() if name not in _WITHHELD} | {
            "prompts": prompts,
            "completions": completions,
            "completion_ids": completion_ids,
            "trainer_state": self.trainer_state,
            "log_metric": lambda name, value: metrics[logged_as(str(name), self.names)].append(float(value)),
            "log_extra": lambda column, values: extra[column].extend(values),
        }
        samples = SampleLabels(labels, completions)
        with phase("rewards"):
            results = self._call_all(arguments, samples, [metrics, extra])
        for name in self._from_environments:
            results.append(_read_all([each.get(name) for each in environment_rewards], name, samples))
        values = np.array([[number for number, _ in result] for result in results]).T
        feedback = ["\n".join(text for _, text in row if text.strip()) or None for row in zip(*results, strict=True)]
        lines = []
        if self.completions_path is not None:
            step, rewards = getattr(self.trainer_state, "global_step", None), zip(self.names, values.T, strict=True)
            lines = completions_log.lines(
                step, prompts, completions, dict(rewards), extra, feedback, evaluation=self._is_evaluating
            )
        elif extra and not self._has_warned.is_set():
            self._has_warned.set()
            advice = "Set log_completions=True in a trainer's config to keep these. `burnish eval` does not keep them."
            log.info("log_extra was given %s. %s", ", ".join(map(str, extra)), advice)
        means = {name: statistics.fmean(logged) for name, logged in metrics.items() if logged}
        return RewardScores(values, means, dict(extra), feedback, lines)

    def _call(self, index: int, arguments: dict[str, Any], logs: list[dict[str, list[Any]]]) -> Any:
        """Call one function on this thread. One that claims the training thread is moved there, and begins again."""
        call = functools.partial(self.funcs[index], **arguments)
        if self._main_thread is None:
            return call()
        self._main_thread.require_open()
        if index not in self._on_training_thread:
            lengths = [{name: len(values) for name, values in logged.items()} for logged in logs]
            with suppress(NeedsTrainingThread), movable(), self._main_thread.stopping():
                return call()
            for logged, before in zip(logs, lengths, strict=True):
                for name, values in logged.items():
                    del values[before.get(name, 0) :]
            self._on_training_thread.add(index)
        return self._main_thread.submit(call).result()

    def _call_all(
        self, arguments: dict[str, Any], samples: SampleLabels, logs: list[dict[str, list[Any]]]
    ) -> list[list[Reward]]:
        results: list[list[Reward]] = [[] for _ in self.funcs]
        given = [user_functions.wanted(arguments, parameters) for parameters in self._signatures]
        running: dict[concurrent.futures.Future[Any], int] = {}

        def attempt(index: int, call: Callable[[], Any]) -> Any:
            try:
                return call()
            except Exception as error:
                description = describe_exception(error, given[index], samples)
                raise InputError(f"Reward function {self.names[index]} {description}") from error

        try:
            for index in range(len(self.funcs)):
                result = attempt(index, functools.partial(self._call, index, given[index], logs))
                if inspect.isawaitable(result):
                    future = on_shared_loop(result)
                    running[self._main_thread.cancel_on_close(future) if self._main_thread else future] = index
                else:
                    results[index] = _read_all(result, self.names[index], samples)
            for future in concurrent.futures.as_completed(running):
                index = running[future]
                results[index] = _read_all(attempt(index, future.result), self.names[index], samples)
        finally:
            for future in running:
                future.cancel()
        return results


def read_reward(value: Any) -> Reward | None:
    """Read a finite number or None, alone or as {"reward": ..., "feedback": "..."}. Anything else gives None."""
    feedback = None
    if isinstance(value, Mapping) and value.keys() - {"feedback"} == {"reward"}:
        value, feedback = value["reward"], value.get("feedback")
    number = _number(value)
    is_valid = (value is None or math.isfinite(number)) and isinstance(feedback, str | None)
    return (number, feedback or "") if is_valid else None


def logged_as(name: str, reward_names: Iterable[str]) -> str:
    """Return the name under which a user's metric is logged: custom/<name> if a built-in metric has that name."""
    of_rewards = (f"rewards/{reward}/{statistic}" for reward in reward_names for statistic in ("mean", "std"))
    if not (BUILT_IN_METRICS.fullmatch(name) or name in of_rewards):
        return name
    warn_once(f"log_metric was given {name!r}, the name of a built-in metric, so it is logged as 'custom/{name}'.")
    return f"custom/{name}"


def _name(func: Any) -> str:
    while isinstance(func, functools.partial) and not hasattr(func, "__name__"):
        func = func.func
    return getattr(func, "__name__", type(func).__name__)


def _distinct(names: list[str]) -> list[str]:
    distinct: list[str] = []
    for name in names:
        candidate, number = name, 1
        while candidate in distinct or (number > 1 and candidate in names):
            number += 1
            candidate = f"{name}_{number}"
        distinct.append(candidate)
    return distinct


def _weights(weights: Sequence[float] | None, count: int) -> np.ndarray:
    if weights is None:
        return np.ones(count)
    numbers = [_number(weight) for weight in weights] if np.iterable(weights) else []
    if len(numbers) != count or not all(map(math.isfinite, numbers)):
        raise InputError(
            f"reward_weights is {reprlib.repr(weights)}. Give one finite number per reward function, {count} in all."
        )
    return np.array(numbers)


def _number(value: Any) -> float:
    """Return `value` as a float, or NaN if it is not a number. Text never is, even "1.0"."""
    try:
        return math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return math.nan


def _read_all(result: Any, name: str, samples: SampleLabels) -> list[Reward]:
    result = result.tolist() if hasattr(result, "tolist") else result
    count = len(samples.labels)
    if not isinstance(result, list | tuple) or len(result) != count:
        what = f"a list of {len(result)}" if isinstance(result, list | tuple) else reprlib.repr(result)
        raise InputError(f"Reward function {name} returned {what} for {samples.describe(range(count))}. {_CONTRACT}")
    rewards = []
    for index, value in enumerate(result):
        if (reward := read_reward(value)) is None:
            raise InputError(
                f"Reward function {name} returned {reprlib.repr(value)} for {samples.describe([index])}. {_CONTRACT}"
            )
        rewards.append(reward)
    return rewards
