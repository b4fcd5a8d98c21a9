"""The rules that an option can carry, and the check of one value against a rule. `options` explains their use."""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum
from numbers import Integral, Real
from typing import Annotated, Any, TypeVar

from burnish.errors import InputError
from burnish.runtime.logs import warn_once
from burnish.runtime.redaction import redacted

T = TypeVar("T")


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

    With `only_warns` it is a warning, which suits the options that TRL's recipes carry along unused. With
    `callback_may_read` it waits until a run begins, and a callback that lists the option in `options_read` meets it.
    """

    holds: Callable[[Any], object]
    words: str
    only_warns: bool = False
    callback_may_read: bool = False


Rule = Values | NoEffect | Refused
Ignored = Annotated[T, NoEffect()]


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


def needs_option(name: str, *, only_warns: bool = False) -> Needs:
    """Makes the need that another option is switched on."""
    return Needs(lambda args: getattr(args, name), name, only_warns)


def needs_value(name: str, value: str) -> Needs:
    """Makes the need that another option has this value."""
    return Needs(lambda args: getattr(args, name) == value, f'{name}="{value}"')


def table(rules: Mapping[str, T]) -> dict[str, T]:
    """Gives a rule to each of the names, separated by spaces, in a key. It is for other libraries' options."""
    return {name: rule for names, rule in rules.items() for name in names.split()}


def check(name: str, value: Any, rule: Rule) -> None:
    """Raises unless `rule` accepts this value."""
    refuse([fault_of(name, value, rule)])


def fault_of(name: str, value: Any, rule: Rule, *, changed: bool = True) -> str | None:
    """Says why `rule` does not accept this value, if so. `changed` says whether the value differs from the default."""
    value = value.value if isinstance(value, Enum) else value
    match rule:
        case Values(contains, words) | NoEffect(values=Values(contains, words)) if not contains(value):
            return f"{_shown(name, value)} is not valid: it must be {words}."
        case Refused(remedy, unless) if not (unless(value) if unless else not changed):
            return f"{_shown(name, value)} is not supported. {remedy}"
        case NoEffect(notice) if notice and changed:
            warn_once(f"{_shown(name, value)} has no effect. {notice}")
    return None


def _shown(name: str, value: Any) -> str:
    """Containers stay out of messages, since they may hold tokens and keys."""
    return f"{name}={redacted({name: value})[name]!r}" if isinstance(value, str | int | float | None) else name


def refuse(faults: Iterable[str | None]) -> None:
    """Raises one error for all of these faults, so that a program is mended in one go. None stands for no fault."""
    if message := one_message(faults):
        raise InputError(message)


def one_message(faults: Iterable[str | None]) -> str:
    found = list(dict.fromkeys(filter(None, faults)))
    return "\n- ".join([f"{len(found)} options need a change:", *found] if len(found) > 1 else found)
