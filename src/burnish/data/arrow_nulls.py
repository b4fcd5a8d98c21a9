"""Undoing Arrow's type inference where a template would see it.

Arrow gives all objects in a column the same keys, filling the gaps with null, and turns 1 into 1.0 if another row
has 2.5 there. A chat template would print both.
"""

import json
from collections.abc import Mapping
from typing import Any

from burnish.data.rows import Row
from burnish.notices import warn_once

RENDERED = {"messages", "conversations", "prompt", "completion", "chosen", "rejected", "input"}
RENDERED |= {"preferred_output", "non_preferred_output", "tools", "functions", "chat_template_kwargs"}


def rendered_features(features: Mapping[str, Any] | None) -> dict[str, Any]:
    """The features that a template may see and Arrow may have filled. Warns if they hold tool arguments."""
    rendered = {name: kind for name, kind in (features or {}).items() if name.strip().lower() in RENDERED}
    rendered = {name: kind for name, kind in rendered.items() if _may_be_filled(kind)}
    if any(map(_has_arguments, rendered.values())):
        warn_once(
            "This dataset stores tool arguments in one Arrow type, which adds nulls and turns integers into "
            "floats. They are restored from the tools' schemas, keeping a null only where it is required. "
            "To train on the exact JSON, pass a JSON file or a list of dicts."
        )
    return rendered


def restore(row: Row, features: dict[str, Any]) -> Row:
    tools = _parameters_by_tool(row) if features else {}
    return row | {name: _restore(row[name], kind, tools) for name, kind in features.items() if name in row}


def _may_be_filled(feature: Any) -> bool:
    if isinstance(feature, dict):
        return feature.keys() != {"role", "content"} or _may_be_filled(feature["content"])
    return hasattr(feature, "feature") and _may_be_filled(feature.feature)


def _has_arguments(feature: Any) -> bool:
    if isinstance(feature, dict):
        return isinstance(feature.get("arguments"), dict) or any(map(_has_arguments, feature.values()))
    return hasattr(feature, "feature") and _has_arguments(feature.feature)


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
    if isinstance(feature.get("arguments"), dict) and value.get("arguments") is not None:
        restored["arguments"] = _fit(value["arguments"], tools.get(value.get("name", "")))
    return restored


def _fit(value: Any, schema: Any) -> Any:
    """Tool arguments as their JSON schema describes them."""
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
    """Faults in the column are left for the layout to report, with the row's label."""
    tools = next((value for name, value in row.items() if name.lower() in ("tools", "functions") and value), None)
    if tools is None:
        return {}
    try:
        tools = json.loads(tools) if isinstance(tools, str) else tools
        functions = [tool.get("function") or tool for tool in tools]
        return {function.get("name"): function.get("parameters") for function in functions}
    except (AttributeError, TypeError, ValueError, RecursionError):
        return {}
