"""The flags that name rewards, tools and environments, and the importing of the user's code that they point to."""

import ast
import functools
import importlib
import importlib.util
import inspect
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from burnish.configs.options import option
from burnish.configs.unknown import did_you_mean
from burnish.errors import InputError

_FORMS = "Give a stock reward (accuracy_reward, think_format_reward), file.py:function or package.module.function."
NO_REWARDS = f"--reward_funcs is missing. {_FORMS} Or give --reward_model_name_or_path."


@dataclass
class RewardArguments:
    reward_funcs: list[str] | None = option(
        None, "Stock names such as accuracy_reward, file.py:function, or package.module.function."
    )
    reward_model_name_or_path: str | None = option(None, "A reward model, to be the first reward.")

    def trainer_arguments(self) -> dict[str, Any]:
        models = [self.reward_model_name_or_path] if self.reward_model_name_or_path else []
        return {"reward_funcs": [*models, *map(find_reward, self.reward_funcs or ())]}


@dataclass
class AgentArguments:
    tools: list[str] | None = option(None, "Functions to offer, each as file.py:function.")
    environment_factory: str | None = option(None, "file.py:Class, or a dict of such classes.")

    def trainer_arguments(self) -> dict[str, Any]:
        tools = [find("--tools", spec) for spec in self.tools or ()]
        factory = self.environment_factory and find("--environment_factory", self.environment_factory, noun="class")
        return {"tools": tools or None, "environment_factory": factory}


def find_reward(spec: str) -> Any:
    if re.match(r"\w+(\(|$)", spec):
        return _stock(spec)
    return find("--reward_funcs", spec, forms=f"{_FORMS} A model goes in --reward_model_name_or_path.")


def find(flag: str, spec: str, *, noun: str = "function", forms: str | None = None) -> Any:
    """Import the callable that `spec` names, or a dict of them for a class. `forms` says how to write a `spec`."""
    given, forms = f"{flag} {spec}", forms or f"Give file.py:{noun} or package.module.{noun}."
    if spec.endswith(".py"):
        raise InputError(f"{given} names no {noun}. Write {spec}:{noun}.")
    source, _, name = spec.rpartition(":" if ":" in spec else ".")
    if not source:
        raise InputError(f"{given} is unknown. {forms}")
    module = _load(source, given, forms)
    found = getattr(module, name, None)
    if not (callable(found) or (noun == "class" and isinstance(found, Mapping))):
        names = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        advice = did_you_mean(name, names) or f" It has: {', '.join(names[-8:]) or 'none'}."
        raise InputError(f"{given}: {source} has no {noun} {name!r}.{advice}")
    return found


def _stock(spec: str) -> Any:
    """Return a stock reward, or the one that a stock factory makes. Literal arguments go in brackets, as in Python."""
    from burnish import rewards

    name = spec.partition("(")[0]
    if name not in rewards.__all__:
        raise InputError(f"--reward_funcs {spec} is unknown.{did_you_mean(name, rewards.__all__)} {_FORMS}")
    func, is_factory = getattr(rewards, name), name.startswith("get_")
    if spec == name and not is_factory:
        return func
    try:
        call = ast.parse(f"{name}()" if spec == name else spec, mode="eval").body
        if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)):
            raise ValueError("it is not one call")
        values = [ast.literal_eval(value) for value in call.args]
        named = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
        if is_factory:
            return func(*values, **named)
        if values or not named.keys() <= inspect.signature(func).parameters.keys():
            raise TypeError("it takes only its own options, by name")
        return functools.partial(func, **named)
    except (SyntaxError, TypeError, ValueError) as error:
        raise InputError(
            f"--reward_funcs {spec}: {str(error).rstrip('.')}. Write its arguments as literals in brackets, "
            "as in 'get_cosine_scaled_reward(max_len=512)'."
        ) from error


def _load(source: str, given: str, forms: str) -> ModuleType:
    is_file = source.endswith(".py")
    path = Path(source).expanduser().resolve()
    if is_file and not path.is_file():
        raise InputError(f"{given}: there is no file {path}.")
    if not is_file and not all(part.isidentifier() for part in source.split(".")):
        raise InputError(f"{given} is neither a Python file nor a module. {forms}")
    # The user's code may import its neighbours. They go last, so that none of them can hide a library.
    folder = str(path.parent if is_file else Path.cwd())
    if folder not in sys.path:
        sys.path.append(folder)
    try:
        return _import_file(path) if is_file else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        from burnish.rollouts.user_functions import locate_exception  # it imports torch

        if isinstance(error, ModuleNotFoundError) and not is_file and f"{source}.".startswith(f"{error.name}."):
            raise InputError(f"{given}: there is no module {error.name}. {forms}") from error
        raise InputError(f"{given}: importing {source} raised {locate_exception(error)}.") from error


def _import_file(path: Path) -> ModuleType:
    """Import `path` once: by its own name where that finds it, so that worker processes can find it too."""
    importlib.invalidate_caches()
    found = importlib.util.find_spec(path.stem) if path.stem.isidentifier() else None
    if found is not None and found.origin == str(path):
        return importlib.import_module(path.stem)
    name = str(path)
    if name not in sys.modules:
        found = importlib.util.spec_from_file_location(name, path)
        assert found is not None and found.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(found)
        found.loader.exec_module(sys.modules[name])
    return sys.modules[name]
