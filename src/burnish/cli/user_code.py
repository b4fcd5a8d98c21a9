"""Finds what a flag names as `file.py:name` or `package.module.name`, by importing the user's code."""

import importlib
import importlib.util
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from burnish.cli.values import did_you_mean
from burnish.errors import InputError


def find(flag: str, spec: str, *, noun: str = "function", forms: str | None = None) -> Any:
    """A callable, or a dict of them where a class is asked for. `forms` tells the user how to write `spec`."""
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
