"""Gives a type to argument values that a template writes without quotes, from the schema of their tool."""

from collections.abc import Mapping
from typing import Any

from burnish.chat.messages import Tools
from burnish.chat.values import Mismatch, read_literal

Parameters = dict[str, Mapping[str, Any]]
"""For each tool's name, the schema of each of its parameters."""

_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}


def parameters_of(tools: Tools) -> Parameters:
    functions = [_mapping(tool.get("function")) or tool for tool in tools or ()]
    return {str(f.get("name")): _mapping(_mapping(f.get("parameters")).get("properties")) for f in functions}


def typed(text: str, schema: Any) -> Any:
    """The value that `text` spells if the schema allows its type, else `text`. With no schema, any type is allowed.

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
    """`value` in a type that the schema allows, as 3 for "3". If there is none, a ValueError says what it must be."""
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
