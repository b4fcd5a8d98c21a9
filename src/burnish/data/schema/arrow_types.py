"""Undoes Arrow's type inference, which adds null keys to messages and turns integer tool arguments into floats."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from burnish.chat import unread
from burnish.data.readers.rows import Row, fresh_row
from burnish.data.schema.columns import CONVERSATIONS, SIDES, TOOLS, fold
from burnish.data.schema.spellings import FUNCTION, MESSAGE
from burnish.data.schema.tools import as_tools
from burnish.errors import InputError
from burnish.runtime.logs import warn_once

RENDERED_COLUMNS = {"prompt", "completion", "input", "chat_template_kwargs", *CONVERSATIONS, *TOOLS}.union(*SIDES)


def row_parser(features: Mapping[str, Any] | None) -> Callable[[Any], Row]:
    """Return the function that copies a row of a dataset with these features, and restores what a template sees."""
    rendered = {name: kind for name, kind in (features or {}).items() if _is_rendered(name, kind)}
    filled = {name: kind for name, kind in rendered.items() if _may_be_filled(kind)}
    if any(map(_has_arguments, filled.values())):
        warn_once(
            "This dataset stores tool arguments in one Arrow type, which adds nulls and turns integers into "
            "floats. They are restored from the tools' schemas, keeping a null only where it is required. "
            "To train on the exact JSON, pass a JSON file or a list of dicts."
        )
    return partial(_parse_row, filled)


def _parse_row(features: dict[str, Any], record: Any) -> Row:
    row = fresh_row(record)
    tools = _parameters_by_tool(row) if features else {}
    return row | {name: _restore(row[name], kind, tools) for name, kind in features.items() if name in row}


def _is_rendered(name: str, feature: Any) -> bool:
    """Return whether a template may see a column. Messages are told by their keys too, as any name may hold them."""
    item = getattr(feature, "feature", None)
    has_messages = isinstance(item, dict) and {"role", "content"} <= set(map(MESSAGE.find, item))
    return has_messages or fold(name) in RENDERED_COLUMNS


def _may_be_filled(feature: Any) -> bool:
    if isinstance(feature, dict):
        return feature.keys() != {"role", "content"} or _may_be_filled(feature["content"])
    return hasattr(feature, "feature") and _may_be_filled(feature.feature)


def _has_arguments(feature: Any) -> bool:
    if isinstance(feature, dict):
        return _arguments_key(feature) is not None or any(map(_has_arguments, feature.values()))
    return hasattr(feature, "feature") and _has_arguments(feature.feature)


def _arguments_key(feature: dict[str, Any]) -> str | None:
    """Return the key of a call's arguments. A tool's schema has `parameters` too, but those have `properties`."""
    for key, kind in feature.items():
        if isinstance(kind, dict) and FUNCTION.find(key) == "arguments":
            is_call = "name" in map(FUNCTION.find, feature) and not {"type", "properties"} <= kind.keys()
            if key == "arguments" or (is_call and "description" not in feature):
                return key
    return None


def _restore(value: Any, feature: Any, tools: dict[str, Any]) -> Any:
    """Drop the nulls of Arrow structs. Values stored as JSON have no such feature, and are left alone."""
    if isinstance(value, list):
        return [_restore(item, getattr(feature, "feature", None), tools) for item in value]
    if not (isinstance(value, dict) and isinstance(feature, dict)):
        return value
    restored = {
        key: _restore(item, feature.get(key), tools)
        for key, item in value.items()
        if item is not None or (key == "content" and "role" in value)
    }
    if (key := _arguments_key(feature)) and value.get(key) is not None:
        restored[key] = _fit(value[key], tools.get(str(value.get("name"))))
    return restored


def _fit(value: Any, schema: Any) -> Any:
    """Restore tool arguments to what their JSON schema describes."""
    schema = schema if isinstance(schema, dict) else {}
    if isinstance(value, dict):
        properties, required = schema.get("properties") or {}, schema.get("required") or ()
        kept = (key for key, item in value.items() if item is not None or key in required)
        return {key: _fit(value[key], properties.get(key)) for key in kept}
    if isinstance(value, list):
        return [_fit(item, schema.get("items")) for item in value]
    if isinstance(value, float) and value.is_integer() and schema.get("type") == "integer":
        return int(value)
    return value


def _parameters_by_tool(row: Row) -> dict[str, Any]:
    """Return each tool's parameters. A fault in the column is reported later, when the row is read."""
    try:
        with unread.collecting():  # The schema names what is left out, when it reads the column.
            columns = [as_tools(value, name) for name, value in row.items() if fold(name) in TOOLS]
        functions = [tool.get("function") or tool for tools in columns for tool in tools or ()]
        return {function.get("name"): function.get("parameters") for function in functions}
    except (AttributeError, TypeError, InputError):
        return {}
