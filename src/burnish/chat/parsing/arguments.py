"""Reads the values of tool arguments, and gives them the types of their tool's schema. Nothing is evaluated."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

from burnish.chat.messages import Tools

MAX_DEPTH = 64

_SPACE = re.compile(r"\s*")
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5}|x[0-9a-fA-F]{2}|.)", re.DOTALL)
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f"} | {same: same for same in "\\\"'/"}
_STRING = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'""", re.DOTALL)
_NUMBER = re.compile(r"-?(?:0|[1-9]\d{0,999})(\.\d+)?([eE][-+]?\d+)?(?![\w.])", re.ASCII)
_CONSTANT = re.compile(r"(?:[Tt]rue|[Ff]alse|null|None)\b")
_CONSTANTS = {"true": True, "false": False}
_BARE_KEY = re.compile(r"[^\s:,{}\[\]][^:,{}\[\]]*")
Parameters = dict[str, Mapping[str, Any]]
"""For each tool's name, the schema of each of its parameters."""

_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}


class Mismatch(Exception):
    """The text at `at` is not what the grammar allows there."""

    def __init__(self, reason: str, at: int) -> None:
        super().__init__(reason)
        self.at = at


def skip_space(text: str, at: int) -> int:
    return space.end() if (space := _SPACE.match(text, at)) else at


def read_json(text: str, at: int) -> tuple[Any, int]:
    """Return the strict JSON value at `at`, and where it ends."""
    try:
        value, end = _JSON.raw_decode(text, skip_space(text, at))
    except json.JSONDecodeError as error:
        raise Mismatch(f"It is not valid JSON: {error.msg.removesuffix(' at')}.", at) from None
    except (ValueError, RecursionError):
        raise Mismatch("It holds a number or a nesting that is out of range.", at) from None
    level = [value]
    for _ in range(MAX_DEPTH):
        inner = [item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)]
        if not (level := [item for items in inner for item in items]):
            return value, end
    raise Mismatch(f"It is nested more than {MAX_DEPTH} deep.", at)


def read_literal(text: str, at: int, quote: str = "", depth: int = 0) -> tuple[Any, int]:
    """Read the JSON or Python literal at `at`, and return it with its end. `quote` encloses raw strings."""
    at = skip_space(text, at)
    if quote and text.startswith(quote, at) and (end := text.find(quote, at + len(quote))) >= 0:
        return text[at + len(quote) : end], end + len(quote)
    if match := _STRING.match(text, at):
        return unescape(match[0][1:-1]), match.end()
    if (match := _NUMBER.match(text, at)) and not (match.lastindex and math.isinf(float(match[0]))):
        return float(match[0]) if match.lastindex else int(match[0]), match.end()
    if match := _CONSTANT.match(text, at):
        return _CONSTANTS.get(match[0].lower()), match.end()
    if not text.startswith(("[", "{"), at):
        raise Mismatch("A value is not a string, number, boolean, null, list or object.", at)
    if depth >= MAX_DEPTH:
        raise Mismatch(f"It is nested more than {MAX_DEPTH} deep.", at)
    return _read_container(text, at, quote, depth + 1)


def unescape(text: str) -> str:
    """Undo the backslash escapes of JSON and Python. Any other backslash stays."""

    def character(match: re.Match[str]) -> str:
        return chr(int(match[1][1:], 16)) if len(match[1]) > 1 else _ESCAPES.get(match[1], match[0])

    # JSON writes a character beyond the basic plane as two escapes, which this joins.
    return _ESCAPE.sub(character, text).encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def parameters_of(tools: Tools) -> Parameters:
    functions = [_mapping(tool.get("function")) or tool for tool in tools or ()]
    return {str(f.get("name")): _mapping(_mapping(f.get("parameters")).get("properties")) for f in functions}


def typed(text: str, schema: Any) -> Any:
    """Return the value that `text` spells if the schema, if any, allows its type, and otherwise `text`.

    Where a string is allowed it wins over everything but null, so that a postcode stays a string.
    """
    try:
        value, end = read_literal(text, 0)
    except Mismatch:
        return text
    allowed, kind = _types(schema), _TYPES.get(type(value), "null")
    if text[end:].strip() or kind == "string" or ("string" in allowed and kind != "null"):
        return text
    if kind == "number" and "number" not in allowed and "integer" in allowed and value.is_integer():
        return int(value)
    if kind == "null":
        return text if "string" in allowed and "null" not in allowed else None
    return value if _fits(value, allowed) else text


def conformed(value: Any, schema: Any) -> Any:
    """Convert `value` to a type that the schema allows, as "3" to 3, or raise a ValueError saying what it must be."""
    allowed, choices = _types(schema), _mapping(schema).get("enum")
    if not _fits(value, allowed) and isinstance(value, str | int | float):
        value = typed(str(value), schema)
    if not _fits(value, allowed):
        raise ValueError(f"must be of type {' or '.join(sorted(allowed))}")
    if choices and value is not None and value not in choices:
        raise ValueError(f"must be one of {', '.join(map(str, choices))}")
    items = _mapping(schema).get("items")
    try:
        return [conformed(item, items) for item in value] if items and isinstance(value, list) else value
    except ValueError as error:
        raise ValueError(f"has an item that {error}") from None


def _read_container(text: str, at: int, quote: str, depth: int) -> tuple[Any, int]:
    closer = "]" if text[at] == "[" else "}"
    keys, items = [], []
    at = skip_space(text, at + 1)
    while not text.startswith(closer, at):
        if closer == "}":
            key, at = _read_key(text, at, quote)
            keys.append(key)
        item, at = read_literal(text, at, quote, depth)
        items.append(item)
        at = skip_space(text, at)
        if text.startswith(",", at):
            at = skip_space(text, at + 1)
        elif not text.startswith(closer, at):
            raise Mismatch(f"A value lacks a comma or its closing {closer!r}.", at)
    return items if closer == "]" else dict(zip(keys, items, strict=True)), at + 1


def _read_key(text: str, at: int, quote: str) -> tuple[str, int]:
    """Return a key, quoted or bare, and the position after its colon."""
    if text.startswith(('"', "'", quote or '"'), at):
        key, at = read_literal(text, at, quote)
        at = skip_space(text, at)
    elif bare := _BARE_KEY.match(text, at):
        key, at = bare[0].rstrip(), bare.end()
    else:
        raise Mismatch("An object lacks a key.", at)
    if not text.startswith(":", at):
        raise Mismatch("A key lacks its colon.", at)
    return key, at + 1


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(text)
    return number


_JSON = json.JSONDecoder(parse_float=_finite, parse_constant=_finite)


def _fits(value: Any, allowed: set[str]) -> bool:
    kind = _TYPES.get(type(value), "null")
    return not allowed or kind in allowed or (kind == "integer" and "number" in allowed)


def _types(schema: Any) -> set[str]:
    schema = _mapping(schema)
    declared = schema.get("type")
    types = {kind for kind in (declared if isinstance(declared, list) else [declared]) if isinstance(kind, str)}
    types |= {_TYPES.get(type(value), "null") for value in schema.get("enum") or ()}
    for choice in (*(schema.get("anyOf") or ()), *(schema.get("oneOf") or ())):
        types |= _types(choice)
    return types | {"null"} if types and schema.get("nullable") else types


def _mapping(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}
