"""Declares options together with their rules, and checks a config against them.

An option is a dataclass field. Its type carries its rules, and `option` gives its default and its help text:

    value_clip: Annotated[PositiveFloat | None, GAE] = option(0.2, "How far a value may move unclipped.")

`Values` says what an honoured option takes, `NoEffect` and `Refused` mark the options that are not honoured, and
`Needs` names what must be switched on for an option to be read. A `bool` takes True, False or None, and `| None` adds
None to the valid values. A subclass that declares a field again keeps its rules unless it gives others, and adds to
its needs. The rules are not field metadata, because `HfArgumentParser` hands all metadata to argparse.
"""

import inspect
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import MISSING, Field, dataclass, field, fields
from enum import Enum
from functools import cache
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin

from burnish.errors import InputError
from burnish.runtime.logs import warn_once
from burnish.runtime.redaction import redacted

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
class Values:
    """The values that an honoured option takes, and the words that describe them."""

    contains: Callable[[Any], bool]
    words: str

    def or_none(self) -> "Values":
        if self.contains(None):
            return self
        return Values(lambda value: value is None or self.contains(value), f"{self.words}, or None")


@dataclass(frozen=True)
class NoEffect:
    """Marks an option that is accepted and cannot change the trained weights. With a notice, setting it warns."""

    notice: str = ""
    values: Values | None = None  # for an option whose value is checked all the same


@dataclass(frozen=True)
class Refused:
    """Marks an option that burnish serves only at its default, or only at the values that `unless` accepts."""

    remedy: str
    unless: Callable[[Any], bool] | None = None


@dataclass(frozen=True)
class Needs:
    """What must hold of a config for an option to be read. Setting the option otherwise is an error.

    With `only_warns` it is a warning, which suits the options that TRL's recipes carry along unused.
    """

    holds: Callable[[Any], object]
    words: str
    only_warns: bool = False


Rule = Values | NoEffect | Refused


@dataclass(frozen=True)
class Declaration:
    """All that a class says about one of its options."""

    rule: Rule
    needs: tuple[Needs, ...] = ()


def number(holds: Callable[[Any], bool], words: str, kind: type = Real) -> Values:
    def contains(value: Any) -> bool:
        is_number = isinstance(value, kind) and not isinstance(value, bool)
        return is_number and math.isfinite(value) and holds(value)

    return Values(contains, words)


def integer(holds: Callable[[int], bool], words: str) -> Values:
    return number(holds, words, Integral)


def at_least(low: int) -> Values:
    return integer(lambda value: value >= low, f"a whole number, {low} or more")


def one_of(*choices: Any) -> Values:
    return Values(lambda value: value in choices, "one of " + ", ".join(map(repr, choices)))


def list_of(values: Values) -> Values:
    def contains(value: Any) -> bool:
        return isinstance(value, list | tuple) and bool(value) and all(map(values.contains, value))

    return Values(contains, f"a list of one or more, each {values.words}")


def text(words: str = "a string") -> Values:
    return Values(lambda value: isinstance(value, str), words)


def path(words: str = "a path") -> Values:
    return Values(lambda value: isinstance(value, str | os.PathLike), words)


def lengths(least: int) -> Values:
    given = at_least(least)
    return Values(lambda value: value in ("auto", None) or given.contains(value), f"{given.words}, 'auto' or None")


ANY = Values(lambda _: True, "")
SWITCH = one_of(True, False, None)
FINITE = number(lambda _: True, "a finite number")
POSITIVE = number(lambda value: value > 0, "a number above 0")
NON_NEGATIVE = number(lambda value: value >= 0, "a number, 0 or more")
_MAPPING = Values(lambda value: isinstance(value, Mapping), "a dict, or a JSON object on the command line")

FiniteFloat = Annotated[float, FINITE]
PositiveFloat = Annotated[float, POSITIVE]
NonNegativeFloat = Annotated[float, NON_NEGATIVE]
UnitFloat = Annotated[float, number(lambda value: 0 <= value <= 1, "from 0 to 1")]
PositiveInt = Annotated[int, at_least(1)]
NonNegativeInt = Annotated[int, at_least(0)]
Weights = Annotated[list[float] | None, list_of(FINITE)]
Kwargs = Annotated[dict[str, Any] | str | None, _MAPPING]
MaxLength = Annotated[int | str | None, lengths(2)]
TruncationMode = Annotated[str, one_of("keep_start", "keep_end")]
Ignored = Annotated[T, NoEffect()]


def needs_option(name: str, *, only_warns: bool = False) -> Needs:
    """Makes the need that another option is switched on."""
    return Needs(lambda args: getattr(args, name), name, only_warns)


def needs_value(name: str, value: str) -> Needs:
    """Makes the need that another option has this value."""
    return Needs(lambda args: getattr(args, name) == value, f'{name}="{value}"')


def table(rules: Mapping[str, Rule]) -> dict[str, Rule]:
    """Gives a rule to each of the names, separated by spaces, in a key. It is for other libraries' options."""
    return {name: rule for names, rule in rules.items() for name in names.split()}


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
    for name, declared in declarations(options).items():
        check(name, getattr(options, name), declared.rule, changed=not is_default(options, name))


def check_needs(config: Any) -> None:
    """Raises or warns about each option that is set although nothing would read it."""
    unmet = [
        (name, needs)
        for name, declared in declarations(config).items()
        for needs in declared.needs
        if getattr(config, name) is not None and not is_default(config, name) and not needs.holds(config)
    ]
    for name, needs in unmet:
        if not needs.only_warns:
            raise InputError(f"{name} has no effect without {needs.words}. Set that, or leave {name} out.")
    for name, needs in unmet:
        warn_once(f"{name} has no effect without {needs.words}.")


def check(name: str, value: Any, rule: Rule, *, changed: bool = True) -> None:
    """Raises unless `rule` accepts this value. `changed` says whether the value differs from the default."""
    value = value.value if isinstance(value, Enum) else value
    # Containers stay out of messages, since they may hold tokens and keys.
    shown = f"{name}={redacted({name: value})[name]!r}" if isinstance(value, str | int | float | None) else name
    match rule:
        case Values(contains, words) | NoEffect(values=Values(contains, words)) if not contains(value):
            raise InputError(f"{shown} is not valid: it must be {words}.")
        case Refused(remedy, unless) if not (unless(value) if unless else not changed):
            raise InputError(f"{shown} is not supported. {remedy}")
        case NoEffect(notice) if notice and changed:
            warn_once(f"{shown} has no effect. {notice}")


def default_of(declared: Field[Any]) -> Any:
    return declared.default if declared.default_factory is MISSING else declared.default_factory()


def is_default(options: Any, name: str) -> bool:
    value, default = getattr(options, name), default_of(options.__dataclass_fields__[name])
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
