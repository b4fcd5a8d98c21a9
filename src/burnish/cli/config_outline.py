"""Builds a config class for --help from its own source, without the seconds that torch and transformers take to import.

The modules of `burnish.configs` are run apart from the real ones, with a placeholder for all that they import from
elsewhere, as Sphinx's `autodoc_mock_imports` does. The class has its fields, defaults and help, and cannot be built.
So the help text of an option that --help explains must not be made from a table outside `burnish.configs`.
"""

import ast
import builtins
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import field, make_dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from burnish import configs
from burnish.configs import options, rules, types, unknown

_REAL = {module.__name__: module for module in (options, rules, types, unknown)}  # `declarations` knows their classes


class _Placeholder:
    """Any module, class or table that a declaration only mentions. As a collection it is empty."""

    def __getattr__(self, name: str) -> "_Placeholder":
        if name.startswith("__"):  # `typing` and `dataclasses` ask for these, to tell what they have been given
            raise AttributeError(name)
        return self

    def __call__(self, *_: Any, **__: Any) -> "_Placeholder":
        return self

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    __getitem__ = __or__ = __ror__ = __call__


def outline(config_name: str) -> Any:
    """Returns the outline of the config class that has this name."""
    files = Path(configs.__file__).parent.glob("*.py")
    home = next(file for file in files if f"\nclass {config_name}(" in file.read_text(encoding="utf-8"))
    return getattr(_run(f"{configs.__name__}.{home.stem}"), config_name)


@cache
def _run(name: str) -> ModuleType:
    if name in _REAL:
        return _REAL[name]
    spec: Any = find_spec(name)
    module = ModuleType(name)
    vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import}
    exec(spec.loader.get_code(name), vars(module))
    return module


def _import(name: str, _globals: Any = None, _locals: Any = None, members: Any = (), _level: int = 0) -> Any:
    if name.partition(".")[0] in sys.stdlib_module_names:
        return __import__(name, fromlist=members or ())
    if name == configs.__name__:
        return SimpleNamespace(**{member: _run(f"{name}.{member}") for member in members})
    if name.startswith(f"{configs.__name__}."):
        return _run(name)
    module = _Placeholder()
    if "TrainingArguments" in (members or ()):
        vars(module)["TrainingArguments"] = _training_arguments()
    return module


@cache
def _training_arguments() -> type:
    """Reads the fields of the installed transformers' `TrainingArguments`, with those defaults that are literals."""
    spec: Any = find_spec("transformers")
    source = ast.parse(Path(spec.origin).with_name("training_args.py").read_bytes())
    [body] = (node.body for node in source.body if isinstance(node, ast.ClassDef) and node.name == "TrainingArguments")
    fields = []
    for node in body:
        match node:
            case ast.AnnAssign(target=ast.Name(name), value=ast.Call(keywords=keywords)):
                given: dict[Any, Any] = {"default": None}
                for keyword in keywords:
                    with suppress(ValueError):
                        given[keyword.arg] = ast.literal_eval(keyword.value)
                fields.append((name, Any, field(**given)))
    return make_dataclass("TrainingArguments", fields, init=False, repr=False, eq=False)
