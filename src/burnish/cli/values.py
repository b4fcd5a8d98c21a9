"""Turns what the user typed into a value of a field's type. Flags and YAML files both come through here."""

import dataclasses
import json
import math
import reprlib
import types
import typing
from enum import Enum
from pathlib import Path
from typing import Any, Literal

from burnish.cli.config_file import Section
from burnish.configs.unknown import did_you_mean
from burnish.errors import InputError
from burnish.runtime.redaction import redacted

_BOOLEANS = dict.fromkeys(("true", "t", "yes", "y", "on", "1"), True) | dict.fromkeys(
    ("false", "f", "no", "n", "off", "0"), False
)
_WORDING = {bool: "true or false", int: "a whole number", float: "a number", dict: "a JSON object", str: "text"}
# Keys of the mappings that are handed to other libraries, whose values are text however they look.
_TEXT_KEYS = {"revision", "code_revision", "subfolder", "variant", "stop_strings"}


class _RepeatError(ValueError):
    pass


def convert(value: Any, hint: Any, *, where: str) -> Any:
    """Convert text, None, a dict or a list of those to the type `hint`. An empty tuple is a flag with no value."""
    members = _members(hint)
    if value == ():
        if bool in members:
            return True
        raise InputError(f"{where} needs a value: {_expected(members)}.")
    try:
        return _convert(value, members)
    except _RepeatError as error:
        raise InputError(f"{where} gives {error} twice. Keep one.") from None
    except ValueError as error:
        advice = did_you_mean(value, _choices(members)) if isinstance(value, str) else ""
        if isinstance(value, list) and list not in members and (str in members or _takes_pairs(members)):
            advice = " Put quotes around a value that has spaces, brackets or a *."
        # A mapping can hold a secret, such as a hub token.
        given = "this mapping" if isinstance(value, dict) or _is_object(value) else reprlib.repr(redacted(value))
        raise InputError(f"{where} takes {_expected(members)}, not {given}.{advice}") from error


def accepts_boolean(hint: Any) -> bool:
    return bool in _members(hint)


def _members(hint: Any) -> dict[Any, tuple[Any, ...]]:
    """Split a type into its alternatives: `list[int] | None` gives {list: (int,), NoneType: ()}."""
    options = typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else (hint,)
    return {_kind(one): (one,) if dataclasses.is_dataclass(one) else typing.get_args(one) for one in options}


def _kind(hint: Any) -> Any:
    """Return the type that a value is written as. A dataclass is written as a mapping, which its owner builds."""
    return dict if dataclasses.is_dataclass(hint) else str if hint is Any else typing.get_origin(hint) or hint


def _item(members: dict[Any, tuple[Any, ...]]) -> Any:
    return members[list][0] if members[list] else str


def _choices(members: dict[Any, tuple[Any, ...]]) -> dict[str, Any]:
    for member in members:
        if isinstance(member, type) and issubclass(member, Enum):
            return {str(choice.value): choice.value for choice in member}
    return {} if str in members else {str(choice): choice for choice in members.get(Literal, ())}


def _expected(members: dict[Any, tuple[Any, ...]]) -> str:
    if choices := list(_choices(members)):
        return f"one of {', '.join(choices)}" if len(choices) <= 12 else f"a name such as {', '.join(choices[:3])}"
    if _takes_pairs(members):
        return "NAME=VALUE, or a mapping of text"
    if dict in members:
        return _WORDING[dict]
    if list in members:
        return f"one or more values, each {_WORDING.get(_kind(_item(members)), 'text')}"
    return " or ".join(_WORDING[kind] for kind in _WORDING if kind in members) or "an object that only Python can give"


def _convert(value: Any, members: dict[Any, tuple[Any, ...]]) -> Any:
    if isinstance(value, list) and list in members:
        return [_convert(item, _members(_item(members))) for item in value]
    if _takes_pairs(members) and isinstance(value, list):
        return _as_object([pair for item in value for pair in _convert(item, {dict: (str, str)}).items()])
    if isinstance(value, Section) and dict in members:
        return _convert(_from_section(value, members[dict]), members)
    if _takes_pairs(members) and isinstance(value, dict) and not all(isinstance(item, str) for item in value.values()):
        raise ValueError
    if (isinstance(value, dict) and dict in members) or (value is None and types.NoneType in members):
        return value
    if isinstance(value, str):
        return _from_text(value, members)
    raise ValueError


def _from_text(text: str, members: dict[Any, tuple[Any, ...]]) -> Any:
    # Where any text will do, "none" is text: report_to gives the word a meaning of its own.
    is_free_text = str in members and dict not in members
    if text.lower() in ("none", "null") and types.NoneType in members and not is_free_text:
        return None
    if choices := _choices(members):
        if text not in choices:
            raise ValueError
        return choices[text]
    if bool in members and text.lower() in _BOOLEANS:
        return _BOOLEANS[text.lower()]
    if dict in members and _is_object(text):
        return _convert(json.loads(text, object_pairs_hook=_as_object), members)
    if _takes_pairs(members):
        name, _, item = text.partition("=")
        if not (name.strip() and item):
            raise ValueError
        return {name.strip(): item}
    if int in members or float in members:
        try:
            return _number(text, whole=float not in members)
        except ValueError:
            if str not in members:
                raise
    if str in members:
        return text
    if Path in members:
        return Path(text)
    return _convert([text], members)


def _takes_pairs(members: dict[Any, tuple[Any, ...]]) -> bool:
    return members.get(dict) == (str, str) and str not in members


def _from_section(section: Section, arguments: tuple[Any, ...]) -> dict[Any, Any]:
    """Read a YAML mapping. What takes only text gets it as written, and elsewhere YAML's guess stands."""
    if len(arguments) == 2 and _is_text(arguments[1]):
        return _as_written(section)
    hints = typing.get_type_hints(arguments[0]) if len(arguments) == 1 else dict.fromkeys(_TEXT_KEYS, str)
    return section | {key: item for key, item in _as_written(section).items() if _is_text(hints.get(key))}


def _as_written(value: Any) -> Any:
    if isinstance(value, Section):
        return {key: _as_written(item) for key, item in value.written.items()}
    return list(map(_as_written, value)) if isinstance(value, list) else value


def _is_text(hint: Any) -> bool:
    inner = typing.get_args(hint)
    return all(map(_is_text, inner)) if inner else hint in (str, types.NoneType)


def _as_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    for key, item in pairs:
        if item is not value[key] and item != value[key]:
            raise _RepeatError(key)
    return value


def _is_object(value: Any) -> bool:
    return isinstance(value, str) and value.lstrip().startswith("{")


def _number(text: str, *, whole: bool) -> int | float:
    if whole and text.lstrip("+-").isdecimal():
        return int(text)  # exact, however long
    number = float(text)
    if math.isnan(number) or (whole and not number.is_integer()):
        raise ValueError
    return int(number) if whole else number
