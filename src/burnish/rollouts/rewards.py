"""Calls the user's reward functions on a batch of completions, and checks what they return.

It knows nothing of groups, advantages or tokenizers, and it reports the weights without applying them.
"""

import asyncio
import concurrent.futures
import functools
import inspect
import math
import reprlib
import statistics
import threading
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from burnish.errors import InputError
from burnish.notices import log
from burnish.rollouts import journal
from burnish.rollouts.blame import Samples, describe_exception

RewardFunc = Callable[..., Any]

_RESERVED = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
_WITHHELD = ("prompt", "completion")
_CONTRACT = "Return a list with one finite number per completion, or None in it where the reward does not apply."


@dataclass(frozen=True)
class Scored:
    values: np.ndarray  # [N, F] float64, NaN where a function does not apply
    metrics: dict[str, float]  # the mean of what log_metric was given, by name
    extra: dict[str, list[Any]]  # what log_extra was given, by column


class Rewards:
    """One or several reward functions, plain or async, with their metric names and weights."""

    def __init__(self, funcs: RewardFunc | Sequence[RewardFunc], weights: Sequence[float] | None = None) -> None:
        self._funcs: list[Any] = list(funcs) if isinstance(funcs, list | tuple) else [funcs]
        if not self._funcs:
            raise InputError("reward_funcs is empty. Give at least one reward function.")
        for func in self._funcs:
            if not callable(func):
                raise InputError(f"reward_funcs has {reprlib.repr(func)}, which is not callable. Pass functions.")
        self._parameters = [_parameters(func) for func in self._funcs]
        self.names = _distinct([_name(func) for func in self._funcs])
        self.weights = _weights(weights, len(self._funcs))
        self.trainer_state: Any = None
        self.journal: Path | None = None  # the file that keeps the completions
        self._told_of_journal = False

    def check(self, columns: Collection[str]) -> None:
        """Refuse a dataset with these columns if it cannot supply what every function requires."""
        for column in columns:
            if column in _RESERVED:
                raise InputError(
                    f"The dataset column {column!r} would hide the reward functions' own argument of that name. "
                    "Rename or remove the column."
                )
        offered = [*_RESERVED, *(column for column in columns if column not in _WITHHELD)]
        for name, parameters in zip(self.names, self._parameters, strict=True):
            for parameter in parameters:
                if parameter.default is not parameter.empty or _is_variadic(parameter):
                    continue
                if parameter.kind is parameter.POSITIONAL_ONLY:
                    raise InputError(
                        f"Reward function {name} takes {parameter.name!r} by position only, but rewards are called "
                        "by keyword. Remove the / from its signature."
                    )
                if _spelling(parameter.name, offered) is None:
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
    ) -> Scored:
        """Call each function once. Every list has one entry per completion; `labels` name the rows in errors."""
        self.check(columns)
        metrics: dict[str, list[float]] = defaultdict(list)
        extra: dict[str, list[Any]] = defaultdict(list)
        arguments = {name: values for name, values in columns.items() if name not in _WITHHELD} | {
            "prompts": prompts,
            "completions": completions,
            "completion_ids": completion_ids,
            "trainer_state": self.trainer_state,
            "log_metric": lambda name, value: metrics[name].append(float(value)),
            "log_extra": lambda column, values: extra[column].extend(values),
        }
        values = self._call_all(arguments, Samples(labels, completions))
        if self.journal is not None:
            step, rewards = getattr(self.trainer_state, "global_step", None), zip(self.names, values.T, strict=True)
            journal.append(self.journal, step, prompts, completions, dict(rewards), extra)
        elif extra and not self._told_of_journal:
            log.info("log_extra was given %s. Set log_completions=True to keep these.", ", ".join(map(str, extra)))
            self._told_of_journal = True
        return Scored(values, {name: statistics.fmean(logged) for name, logged in metrics.items()}, dict(extra))

    def _call_all(self, arguments: dict[str, Any], samples: Samples) -> np.ndarray:
        values = np.empty((len(samples.labels), len(self._funcs)))
        given = [_copy(_wanted(arguments, parameters)) for parameters in self._parameters]
        running: dict[concurrent.futures.Future[Any], int] = {}

        def attempt(index: int, call: Callable[[], Any]) -> Any:
            try:
                return call()
            except Exception as error:
                account = describe_exception(error, given[index], samples)
                raise InputError(f"Reward function {self.names[index]} {account}") from error

        try:
            # Plain functions stay on the caller's thread, where signal-based timeouts work.
            for index, func in enumerate(self._funcs):
                result = attempt(index, functools.partial(func, **given[index]))
                if inspect.isawaitable(result):
                    running[asyncio.run_coroutine_threadsafe(_wait_for(result), _event_loop())] = index
                else:
                    values[:, index] = _numbers(result, self.names[index], samples)
            for future in concurrent.futures.as_completed(running):
                index = running[future]
                values[:, index] = _numbers(attempt(index, future.result), self.names[index], samples)
        finally:
            for future in running:
                future.cancel()
        return values


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop for the process, since clients and semaphores bind to the first loop that uses them.

    It has its own thread because the caller's may be running a loop already, as in a notebook.
    """
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="burnish-rewards", daemon=True).start()
    return loop


async def _wait_for(result: Awaitable[Any]) -> Any:
    try:
        return await result
    except (SystemExit, KeyboardInterrupt) as error:  # asyncio would stop the loop and leave the caller waiting
        raise RuntimeError(repr(error)).with_traceback(error.__traceback__) from error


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


def _is_variadic(parameter: inspect.Parameter) -> bool:
    return parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)


def _parameters(func: RewardFunc) -> list[inspect.Parameter]:
    """A decorator's own parameters count, unless all it does with them is pass them on."""
    if isinstance(func, torch.nn.Module):
        func = func.forward
    try:
        parameters = inspect.signature(func, follow_wrapped=False).parameters.values()
    except ValueError:  # compiled callables may have no signature of their own
        return [inspect.Parameter("kwargs", inspect.Parameter.VAR_KEYWORD)]
    if all(map(_is_variadic, parameters)):
        parameters = inspect.signature(func).parameters.values()
    return list(parameters)


def _wanted(arguments: dict[str, Any], parameters: list[inspect.Parameter]) -> dict[str, Any]:
    names = [parameter.name for parameter in parameters if not _is_variadic(parameter)]
    named = {name: arguments[key] for name in names if (key := _spelling(name, arguments)) is not None}
    return arguments | named if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters) else named


def _spelling(name: str, offered: Collection[str]) -> str | None:
    """How the dataset spells a parameter's name: exactly, or else as the one column that differs in case alone."""
    if name in offered:
        return name
    matches = [key for key in offered if str(key).strip().lower() == name.lower()]
    return matches[0] if len(matches) == 1 else None


def _copy(value: Any) -> Any:
    """Copy containers and arrays. Unlike deepcopy, this separates a group's repeats and leaves handles alone."""
    if type(value) is dict:
        return {key: _copy(item) for key, item in value.items()}
    if type(value) in (list, tuple, set):
        return type(value)(map(_copy, value))
    if isinstance(value, torch.Tensor):
        return value.clone()
    return value.copy() if isinstance(value, np.ndarray) else value


def _number(value: Any) -> float:
    """`value` as a float, or NaN if it is not a number. Text never is, even "1.0"."""
    try:
        return math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return math.nan


def _numbers(result: Any, name: str, samples: Samples) -> list[float]:
    """One function's result as floats, with NaN for None."""
    result = result.tolist() if hasattr(result, "tolist") else result
    count = len(samples.labels)
    if not isinstance(result, list | tuple) or len(result) != count:
        what = f"a list of {len(result)}" if isinstance(result, list | tuple) else reprlib.repr(result)
        raise InputError(f"Reward function {name} returned {what} for {samples.describe(range(count))}. {_CONTRACT}")
    numbers = [_number(value) for value in result]
    for index, (value, number) in enumerate(zip(result, numbers, strict=True)):
        if value is not None and not math.isfinite(number):
            raise InputError(
                f"Reward function {name} returned {reprlib.repr(value)} for {samples.describe([index])}. {_CONTRACT}"
            )
    return numbers
