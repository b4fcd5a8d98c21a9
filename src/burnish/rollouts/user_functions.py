"""Calls a user's function by keyword, and says where it failed and on which sample."""

import inspect
import sysconfig
import traceback
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from burnish.errors import InputError
from burnish.runtime.redaction import redacted, without_secrets

_LIBRARIES = (*(sysconfig.get_path(name) for name in ("stdlib", "purelib")), str(Path(__file__).parents[1]), "<frozen")


def parameters_of(func: Callable[..., Any]) -> list[inspect.Parameter]:
    """Return a callable's parameters. A decorator's own count, unless all it does with them is pass them on."""
    if isinstance(func, torch.nn.Module):
        func = func.forward
    try:
        parameters = inspect.signature(func, follow_wrapped=False).parameters.values()
    except ValueError:  # compiled callables may have no signature of their own
        return [inspect.Parameter("kwargs", inspect.Parameter.VAR_KEYWORD)]
    if all(map(_is_variadic, parameters)):
        parameters = inspect.signature(func).parameters.values()
    return list(parameters)


def required(parameters: list[inspect.Parameter]) -> list[inspect.Parameter]:
    return [p for p in parameters if p.default is p.empty and not _is_variadic(p)]


def wanted(arguments: dict[str, Any], parameters: list[inspect.Parameter]) -> dict[str, Any]:
    """Return copies of the arguments that these parameters take."""
    names = [parameter.name for parameter in parameters if not _is_variadic(parameter)]
    named = {name: arguments[key] for name in names if (key := spelling(name, arguments)) is not None}
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    return copied(arguments | named if takes_all else named)


def spelling(name: str, offered: Collection[str]) -> str | None:
    """Find a parameter's name among the columns: exactly, or else as the one that differs in case alone."""
    if name in offered:
        return name
    matches = [key for key in offered if str(key).strip().lower() == name.lower()]
    return matches[0] if len(matches) == 1 else None


def copied(value: Any) -> Any:
    """Copy containers, arrays and images. Unlike deepcopy, it splits a group's repeats and leaves handles alone."""
    if type(value) is dict:
        return {key: copied(item) for key, item in value.items()}
    if type(value) in (list, tuple, set):
        return type(value)(map(copied, value))
    if isinstance(value, torch.Tensor):
        return value.clone()
    return value.copy() if isinstance(value, np.ndarray | Image.Image) else value


def _is_variadic(parameter: inspect.Parameter) -> bool:
    return parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)


class SampleError(InputError):
    """Raised by a reward of burnish's own, which knows which completion of the batch it cannot score, and why."""

    def __init__(self, index: int, reason: str) -> None:
        super().__init__(reason)
        self.index = index


@dataclass(frozen=True)
class SampleLabels:
    """Names a batch's completions and their rows in error messages."""

    labels: list[str]
    completions: list[Any]

    def describe(self, indices: Iterable[int]) -> str:
        """Quote the sample if `indices` hold just one, and otherwise list the first few rows."""
        chosen = [(self.labels[index], _text(self.completions[index])) for index in indices]
        if len(chosen) == 1:
            label, text = chosen[0]
            return f"{label} (completion {_shorten(without_secrets(text), 60)!r})"
        rows = list(dict.fromkeys(label for label, _ in chosen))
        more = f" and {len(rows) - 3} more rows" if len(rows) > 3 else ""
        return f"{len(chosen)} completions of {', '.join(rows[:3])}{more}"


def locate_exception(error: BaseException) -> str:
    """Give the type and message of `error`, with the deepest line that is the user's own rather than a library's."""
    if isinstance(error, SyntaxError) and error.filename and error.filename.endswith(".py"):
        return f"{type(error).__name__}: {error.msg} ({error.filename}, line {error.lineno})"
    frames = list(traceback.extract_tb(error.__traceback__))
    frames = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)] or frames
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""  # a cancellation has none
    message = _shorten(" ".join(redacted(str(error)).split()), 200)
    return f"{type(error).__name__}{': ' if message else ''}{message}{place}"


def describe_exception(error: Exception, arguments: Mapping[str, Any], samples: SampleLabels) -> str:
    """Return the rest of a sentence that starts with the name of the function that was given `arguments`."""
    if isinstance(error, SampleError):
        return f"cannot score {samples.describe([error.index])}. {error}"
    count = len(samples.labels)
    if suspects := _suspects(error, arguments, count):
        where = f"It was last working on {samples.describe(suspects)}"
    else:
        where = f"It was given {samples.describe(range(count))}"
    return f"raised {locate_exception(error)}. {where}. Mend it, or return None for samples that it cannot score."


def _suspects(error: Exception, arguments: Mapping[str, Any], count: int) -> list[int]:
    """Guess which samples the function was working on, from what its local variables held when it raised."""
    owners: dict[int, set[int]] = defaultdict(set)
    for values in arguments.values():
        if isinstance(values, list) and len(values) == count:
            for index, value in enumerate(values):
                for part in _identifiable(value):
                    owners[id(part)].add(index)
    held = [
        owners[id(value)]
        for frame, _ in traceback.walk_tb(error.__traceback__)
        for value in frame.f_locals.values()
        if id(value) in owners
    ]
    return sorted(set.intersection(*held)) if held else []


def _identifiable(value: Any) -> Iterator[Any]:
    """Yield the parts of `value` that can be told by identity. Python shares small numbers, so they cannot."""
    if isinstance(value, str | list | dict):
        yield value
    if isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _identifiable(item)


def _text(completion: Any) -> str:
    if isinstance(completion, str):
        return completion
    return " ".join(str(message.get("content") or "") for message in completion)


def _shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit - 3]}..."
