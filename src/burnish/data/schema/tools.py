"""Reads the tool schemas that rows hold into OpenAI's form, and adds those of a trainer's own tools."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from burnish.chat import unread
from burnish.data.readers.rows import Row
from burnish.data.schema.columns import column, from_json
from burnish.data.schema.spellings import SETTINGS, TOOL, TOOL_ENVELOPES
from burnish.errors import InputError
from burnish.runtime.logs import warn_once

_NEEDS_MESSAGES = (
    'tools and environments need a conversation. Write the prompt as [{"role": "user", "content": ...}], for a model '
    "with a chat template."
)


@dataclass(frozen=True)
class ToolSchemas:
    """The schemas of the tools that a trainer or its environments let the model call."""

    schemas: Mapping[Any, list[dict[str, Any]]]  # by the row's `environment`; under None, for every row
    extends_prompts: bool = False  # whether an environment may add to a prompt, which may then be empty

    def choice(self, row: Mapping[str, Any]) -> Any:
        if None in self.schemas:
            return None
        if (name := column(row, "environment")) not in list(self.schemas):
            known = ", ".join(map(str, self.schemas))
            raise InputError(f"'environment' is {name!r:.40}. Set it to a key of environment_factory: {known}.")
        return name

    def added_to(self, values: Row, row: Row) -> Row:
        """Return the canonical `values` of `row`, with the schemas among their options."""
        if isinstance(values.get("prompt", values.get("messages", "")), str):
            raise InputError(_NEEDS_MESSAGES)
        if not (schemas := self.schemas[self.choice(row)]):
            return values
        if values["options"]["tools"] not in (None, schemas):
            warn_once("The column 'tools' is left out of the prompts, which list the tools that the model can call.")
        return values | {"options": values["options"] | {"tools": schemas}}


def as_tools(value: Any, name: str) -> list[Any] | None:
    """Read a list, an object that holds one, or either as a JSON string. OpenAI's and bare schemas stay as they are."""
    value = from_json(value, name)
    if unread.is_empty(value):
        return None
    if not (isinstance(value, list | tuple) or _is_envelope(value)):
        raise InputError(f"{name!r} must be a list, or one as a JSON string, not {type(value).__name__}.")
    return list(_tools(value, name, is_held=False)) or None


def as_tool(function: Any) -> Any:
    """Return a bare function schema in the envelope that templates expect."""
    is_bare = isinstance(function, dict) and "function" not in function
    return {"type": "function", "function": function} if is_bare else function


def _tools(value: Any, path: str, is_held: bool) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from _tools(from_json(item, path), f"{path}[]", is_held)
    elif _is_envelope(value):
        for key, held in value.items():
            if envelope := TOOL_ENVELOPES.find(key):
                yield from _tools(held, f"{path}.{key}", is_held=envelope != "tools")
            elif held is not None:
                unread.leave_out(f"{path}.{key}")
    elif isinstance(value, dict) and value.get("function") is None and value.get("name") is not None:
        has_schema = any(TOOL.find(key) == "input_schema" for key in value if value[key] is not None)
        is_bare = value.get("type") != "function" and not has_schema
        yield value if is_bare and not is_held else as_tool(_function(value, path))
    elif value is not None:
        yield value


def _is_envelope(value: Any) -> bool:
    if not isinstance(value, dict) or value.get("name") is not None or value.get("function") is not None:
        return False
    return any(TOOL_ENVELOPES.find(key) or SETTINGS.find(key) for key in value if value[key] is not None)


def _function(tool: dict[str, Any], path: str) -> dict[str, Any]:
    """Convert one tool to OpenAI's keys. Unknown keys stay, since templates show a schema whole."""
    function = dict.fromkeys(("name", "description", "parameters"))
    for key, value in tool.items():
        if value is None or (key == "type" and value in ("function", "custom")):
            continue
        if SETTINGS.find(key):
            unread.leave_out(f"{path}.{key}")
        elif not TOOL.find(key):
            function[key] = value
        elif function["parameters"] is not None:
            raise InputError(f"the tool {tool['name']!r:.60} has its parameters in two spellings. Remove one.")
        else:
            function["parameters"] = _json_schema(from_json(_without_envelope(value, f"{path}.{key}"), key))
    return {key: value for key, value in function.items() if value is not None}


def _without_envelope(schema: Any, path: str) -> Any:
    """Unwrap the schema that Bedrock holds under `json`."""
    if not (isinstance(schema, dict) and schema.get("json") is not None):
        return schema
    for key in schema:
        if key != "json" and schema[key] is not None:
            unread.leave_out(f"{path}.{key}")
    return schema["json"]


def _json_schema(schema: Any) -> Any:
    """Lower the names of types, which Gemini writes in capitals."""
    if isinstance(schema, list):
        return list(map(_json_schema, schema))
    if not isinstance(schema, dict):
        return schema
    respelt = schema | {key: _json_schema(schema[key]) for key in ("items", "anyOf") if key in schema}
    if isinstance(schema.get("type"), str) and schema["type"].isupper():
        respelt["type"] = schema["type"].lower()
    if isinstance(schema.get("properties"), dict):
        respelt["properties"] = {key: _json_schema(item) for key, item in schema["properties"].items()}
    return respelt
