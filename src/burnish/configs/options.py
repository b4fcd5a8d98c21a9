"""The ledger: what becomes of each option. This is the mechanism; each config lists its own entries."""

import math
from collections.abc import Callable, Mapping
from dataclasses import MISSING, Field, dataclass
from enum import Enum
from numbers import Integral, Real
from typing import Any, Literal

from burnish.errors import InputError
from burnish.runtime.logs import warn_once
from burnish.runtime.redaction import redacted


@dataclass(frozen=True)
class Values:
    """The values that an option may take, and how to say so."""

    contains: Callable[[Any], bool]
    words: str

    def or_none(self) -> "Values":
        return Values(lambda value: value is None or self.contains(value), f"{self.words}, or None")


def _numbers(kind: type, holds: Callable[[Any], bool], words: str) -> Values:
    def contains(value: Any) -> bool:
        number: Any = value
        return isinstance(value, kind) and not isinstance(value, bool) and math.isfinite(number) and holds(number)

    return Values(contains, words)


def number(holds: Callable[[float], bool], words: str) -> Values:
    return _numbers(Real, holds, words)


def integer(holds: Callable[[int], bool], words: str) -> Values:
    return _numbers(Integral, holds, words)


def at_least(low: int) -> Values:
    return integer(lambda value: value >= low, f"a whole number, {low} or more")


def one_of(*choices: Any) -> Values:
    return Values(lambda value: value in choices, "one of " + ", ".join(map(repr, choices)))


def list_of(values: Values) -> Values:
    def contains(value: Any) -> bool:
        return isinstance(value, list | tuple) and bool(value) and all(map(values.contains, value))

    return Values(contains, f"a list of one or more, each {values.words}")


FINITE = number(lambda _: True, "a finite number")
POSITIVE = number(lambda value: value > 0, "a number above 0")
NON_NEGATIVE = number(lambda value: value >= 0, "a number, 0 or more")
SWITCH = one_of(True, False, None)
MAPPING = Values(lambda value: isinstance(value, Mapping), "a dict, or a JSON object on the command line").or_none()


@dataclass(frozen=True)
class Entry:
    """An option's fate. `values` are those served; a refused option without them is served only at its default."""

    status: Literal["honoured", "without effect", "refused"]
    values: Values | None = None
    advice: str = ""


Ledger = dict[str, Entry]


def honoured(names: str, values: Values | None = None) -> Ledger:
    """Options, separated by spaces, that do what they do in TRL."""
    return dict.fromkeys(names.split(), Entry("honoured", values))


def without_effect(names: str, notice: str = "") -> Ledger:
    """Options that cannot change the trained weights. The notice is for those whose absence would surprise."""
    return dict.fromkeys(names.split(), Entry("without effect", advice=notice))


def refused(names: str, remedy: str, *, unless: Callable[[Any], bool] | None = None) -> Ledger:
    """Options that would change the run in a way that burnish does not offer."""
    return dict.fromkeys(names.split(), Entry("refused", Values(unless, "") if unless else None, remedy))


UNKNOWN = Entry("refused", advice="This version of burnish does not know what it does. Leave it at its default.")


def is_default(option: Field[Any], value: Any) -> bool:
    default = option.default if option.default_factory is MISSING else option.default_factory()
    # transformers turns some unset options into empty containers, or into False.
    return bool(value == default) or (not default and (value is None or value is False or value in ([], {})))


def check(name: str, value: Any, entry: Entry, *, changed: bool = True) -> None:
    """Raise unless `entry` serves this value."""
    value = value.value if isinstance(value, Enum) else value
    # Containers stay out of messages, since they may hold tokens and keys.
    setting = f"{name}={redacted({name: value})[name]!r}" if isinstance(value, str | int | float | None) else name
    if entry.status == "refused":
        if not (entry.values.contains(value) if entry.values else not changed):
            raise InputError(f"{setting} is not supported. {entry.advice}")
    elif entry.values and not entry.values.contains(value):
        raise InputError(f"{setting} is not valid: it must be {entry.values.words}.")
    elif entry.advice and changed:
        warn_once(f"{setting} has no effect. {entry.advice}")


def has_effect(config: Any, name: str) -> bool:
    """False for an option that is accepted and changes nothing."""
    entry = config._ledger.get(name)
    return entry is None or entry.status != "without effect"


def honoured_options(config_class: Any) -> list[str]:
    """Lists the options of a config class that can change a run, including those served in part, as `optim` is."""
    return [name for name, entry in config_class._ledger.items() if entry.status == "honoured" or entry.values]
