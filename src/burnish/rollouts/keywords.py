"""Calling a user's function by keyword, with its own copy of just the values that it asks for."""

import inspect
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import torch
from PIL import Image


def parameters_of(func: Callable[..., Any]) -> list[inspect.Parameter]:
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


def required(parameters: list[inspect.Parameter]) -> list[inspect.Parameter]:
    return [p for p in parameters if p.default is p.empty and not _is_variadic(p)]


def wanted(arguments: dict[str, Any], parameters: list[inspect.Parameter]) -> dict[str, Any]:
    names = [parameter.name for parameter in parameters if not _is_variadic(parameter)]
    named = {name: arguments[key] for name in names if (key := spelling(name, arguments)) is not None}
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    return copied(arguments | named if takes_all else named)


def spelling(name: str, offered: Collection[str]) -> str | None:
    """How the dataset spells a parameter's name: exactly, or else as the one column that differs in case alone."""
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
