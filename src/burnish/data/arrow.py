"""Rows of a `datasets.Dataset`, with the damage of Arrow's type inference undone where a template would see it.

Arrow gives all objects in a column the same keys, filling the gaps with null, and turns 1 into 1.0 if another row
has 2.5 there. A chat template would print both.
"""

import json
from collections.abc import Iterator
from typing import Any

from burnish.data.rows import Row, Rows
from burnish.notices import warn_once

_RENDERED = {"messages", "prompt", "completion", "chosen", "rejected", "tools", "chat_template_kwargs"}


class ArrowRows(Rows):
    def __init__(self, dataset: Any) -> None:
        # A transform defines the rows; a tensor or dataframe format only respells them.
        is_plain = dataset.format["type"] in (None, "custom")
        self._dataset = dataset if is_plain else dataset.with_format(None)
        self._features = {name: feature for name, feature in dataset.features.items() if name.lower() in _RENDERED}

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Row:
        return self._restored(self._dataset[int(index)])

    def __iter__(self) -> Iterator[Row]:
        return map(self._restored, self._dataset)

    def _restored(self, row: Row) -> Row:
        tools = _parameters_by_tool(row)
        return row | {name: _restore(row[name], kind, tools) for name, kind in self._features.items() if name in row}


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
        if repr(restored["arguments"]) != repr(value["arguments"]):
            warn_once(
                "This Dataset stores tool arguments in one Arrow type, which adds nulls and turns integers into "
                "floats. They were restored from the tools' schemas, keeping a null only where it is required. "
                "To train on the exact JSON, pass a JSON file or a list of dicts."
            )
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
    tools = next((value for name, value in row.items() if name.lower() == "tools"), None) or []
    try:
        tools = json.loads(tools) if isinstance(tools, str) else tools
        functions = [tool.get("function") or tool for tool in tools]
        return {function.get("name"): function.get("parameters") for function in functions}
    except (AttributeError, TypeError, ValueError):
        return {}
