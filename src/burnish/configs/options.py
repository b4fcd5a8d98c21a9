"""Declares options together with their rules, and checks a config against them.

An option is a dataclass field. Its type carries its rules, and `option` gives its default and its help text:

    value_clip: Annotated[PositiveFloat | None, GAE] = option(0.2, "How far a value may move unclipped.")

`Values` says what an honoured option takes, `NoEffect` and `Refused` mark the options that are not honoured, and
`Needs` names what must be switched on for an option to be read. A `bool` takes True, False or None, and `| None` adds
None to the valid values. A subclass that declares a field again keeps its rules unless it gives others, and adds to
its needs. The rules are not field metadata, because `HfArgumentParser` hands all metadata to argparse.
"""

import inspect
import json
from collections.abc import Iterable, Mapping
from dataclasses import MISSING, Field, dataclass, field, fields
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin

from burnish.configs.rules import ANY, SWITCH, Needs, NoEffect, Refused, Rule, Values, fault_of, refuse
from burnish.errors import InputError
from burnish.runtime.logs import warn_once

T = TypeVar("T")


def option(default: T, meaning: str, **parsing: Any) -> T:
    """Makes a field with its help text, and with any further arguments for the parser."""
    if isinstance(default, list):
        return field(default_factory=default.copy, metadata={"help": meaning, **parsing})  # type: ignore[return-value]
    return field(default=default, metadata={"help": meaning, **parsing})


def switch(meaning: str) -> bool | None:
    """Makes an option that chooses itself unless it is set. Its bare flag means True."""
    return option(None, meaning, nargs="?", const=True)


def inherited(default: Any = MISSING) -> Any:
    """Declares a base class's option again in a config, with the same help text and, unless given, the same default."""
    return field(default=default, metadata={"inherited": True})


def resolve_inherited(cls: type) -> None:
    """Completes the fields that `inherited` made. This must happen before `dataclass` reads the class."""
    for name, declared in vars(cls).items():
        if isinstance(declared, Field) and "inherited" in declared.metadata:
            owner = next(base for base in cls.__mro__[1:] if name in inspect.get_annotations(base))
            original = vars(owner)["__dataclass_fields__"][name]
            declared.metadata = original.metadata
            if declared.default is MISSING:
                declared.default = original.default


@dataclass(frozen=True)
class Declaration:
    """All that a class says about one of its options."""

    rule: Rule
    needs: tuple[Needs, ...] = ()


def declarations(options: Any) -> Mapping[str, Declaration]:
    """Returns the rules of a class's or an instance's options. The fields that a user's subclass adds have none."""
    return _collect(options if isinstance(options, type) else type(options))


def honoured_options(config_class: type) -> list[str]:
    """Lists the options of a config class that can change a run, including those served in part, as `optim` is."""
    return [
        name
        for name, declared in declarations(config_class).items()
        if isinstance(declared.rule, Values) or (isinstance(declared.rule, Refused) and declared.rule.unless)
    ]


def has_effect(config: Any, name: str) -> bool:
    """Returns False for an option that is accepted and changes nothing."""
    declared = declarations(config).get(name)
    return declared is None or not isinstance(declared.rule, NoEffect)


def check_values(options: Any) -> None:
    """Raises unless every option of a config, or of a group of options, has a value that its rule accepts."""
    refuse(
        fault_of(name, getattr(options, name), declared.rule, changed=not is_default(options, name))
        for name, declared in declarations(options).items()
    )


def refused_values(cls: Any, given: Mapping[str, Any]) -> list[str | None]:
    """Finds the refused values among the keywords for a class that cannot be built, since others are unknown."""
    return [
        fault_of(name, given[name], declared.rule, changed=not _is_default(given[name], cls.__dataclass_fields__[name]))
        for name, declared in declarations(cls).items()
        if name in given and isinstance(declared.rule, Refused)
    ]


def check_needs(config: Any, callbacks: Iterable[Any] | None = None) -> None:
    """Raises or warns about each option that is set although nothing would read it. `callbacks` are a run's."""
    read = {name for callback in callbacks or () for name in getattr(callback, "options_read", ())}
    unmet = [
        (name, needs)
        for name, declared in declarations(config).items()
        for needs in declared.needs
        if getattr(config, name) is not None and not is_default(config, name) and not needs.holds(config)
        if not (needs.callback_may_read and (callbacks is None or name in read))
    ]
    refuse(
        f"{name} has no effect without {needs.words}. Set that, or leave {name} out."
        for name, needs in unmet
        if not needs.only_warns
    )
    for name, needs in unmet:
        warn_once(f"{name} has no effect without {needs.words}.")


def read_mapping(config: Any, option: str) -> Mapping[str, Any]:
    """Returns the value of an option that takes a dict, JSON or the path of a JSON file."""
    if isinstance(config, str | Path):
        try:
            config = json.loads(config if str(config).startswith("{") else Path(config).read_bytes())  # type: ignore[arg-type]
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot read {option} as JSON: {error}. Give a dict or a JSON file.") from error
    if not isinstance(config, Mapping):
        raise InputError(f"{option} holds no JSON object. Give a dict or a JSON file.")
    return config


def default_of(declared: Field[Any]) -> Any:
    return declared.default if declared.default_factory is MISSING else declared.default_factory()


def is_default(options: Any, name: str) -> bool:
    return _is_default(getattr(options, name), options.__dataclass_fields__[name])


def _is_default(value: Any, declared: Field[Any]) -> bool:
    default = default_of(declared)
    # transformers turns some unset options into empty containers, or into False.
    return bool(value == default) or (not default and (value is None or value is False or value in ([], {})))


@cache
def _collect(cls: type) -> dict[str, Declaration]:
    found = {name: Declaration(rule) for name, rule in getattr(cls, "training_argument_rules", {}).items()}
    for base in reversed(cls.__mro__):
        if base.__module__.startswith("burnish."):
            for name, hint in inspect.get_annotations(base).items():
                found[name] = _declaration(hint, found.get(name))
    return {each.name: found[each.name] for each in fields(cls) if each.name in found}


def _declaration(hint: Any, earlier: Declaration | None) -> Declaration:
    """Reads a field's type, given what a base class has declared about the same field."""
    parts = _flatten(hint)
    earlier = earlier or Declaration(SWITCH if bool in parts else ANY)
    rule = next((part for part in reversed(parts) if isinstance(part, Rule)), earlier.rule)
    if isinstance(rule, Values) and NoneType in parts:
        rule = rule.or_none()
    return Declaration(rule, (*(part for part in parts if isinstance(part, Needs)), *earlier.needs))


def _flatten(hint: Any) -> list[Any]:
    """Lists the members of a union, each followed by whatever `Annotated` attaches to it."""
    if get_origin(hint) in (Annotated, Union, UnionType):
        return [part for argument in get_args(hint) for part in _flatten(argument)]
    return [hint]
