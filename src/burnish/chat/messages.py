"""The one form that messages take inside this package, read from the many that users write. No template is known."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from transformers.utils import get_json_schema

from burnish.chat.vocabulary import VISUAL
from burnish.errors import InputError

MAX_DEPTH = 100
KINDS = ("image", "video")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_KNOWN_KEYS = {"role", "content", "tool_calls", "tool_call_id", "name", "weight", *REASONING_KEYS}
_PLAIN_ROLES = ("user", "assistant", "system")
_ROLES = {"human": "user", "gpt": "assistant"}
_TOO_DEEP = f"A value is nested too deeply: the limit is {MAX_DEPTH} levels. Flatten it or remove it."

Escape = Callable[[str], str]
Tools = list[dict[str, Any]] | None


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]
    id: str


@dataclass(frozen=True, eq=False)
class Visual:
    kind: str  # one of KINDS
    source: Any = field(repr=False)  # as it was given. It is decoded only if its ids are needed


@dataclass(frozen=True)
class Message:
    """All text is escaped already, so none of it can act as a control token."""

    role: str
    content: str = ""
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    name: str | None = None
    call_id: str | None = None  # of the call that a tool result answers
    trained: bool = True
    inline: str = ""  # the reasoning with its markers, if it was typed at the start of the content
    extra: Mapping[str, Any] = field(default_factory=dict)  # keys that only a template may understand
    visuals: tuple[Visual, ...] = ()  # one for each VISUAL in the content


def read_messages(messages: Any, escape: Escape) -> list[Message]:
    """Check and escape a conversation, and pair its tool results with their calls."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError("A conversation must be a list of one or more messages, each with a role and content.")
    read = []
    for index, raw in enumerate(messages):
        try:
            read.append(_read_message(raw, index, escape))
        except InputError as error:
            raise InputError(f"Message {index}: {error}") from None
    return pair_results(read)


def pair_results(messages: list[Message]) -> list[Message]:
    """Give each tool result the name and id of the call that it answers."""
    result: list[Message] = []
    waiting: list[Call] = []
    for message in messages:
        if message.role == "assistant":
            waiting = list(message.calls)
        elif message.role == "tool" and waiting:
            named = [call for call in waiting if call.id == message.call_id]
            call = (named or [call for call in waiting if call.name == message.name] or waiting)[0]
            waiting.remove(call)
            message = replace(message, name=message.name or call.name, call_id=call.id)
        result.append(message)
    return result


def read_tools(tools: Any, escape: Escape) -> Tools:
    """JSON schemas, from a list of schemas or functions, or from that list as a JSON string."""
    if isinstance(tools, str) and tools:
        tools = _from_json(tools)
    elif not tools:
        return None
    if not isinstance(tools, list | tuple) or not all(isinstance(tool, Mapping) or callable(tool) for tool in tools):
        raise InputError("`tools` must be a list of JSON schemas or functions.")
    return [escape_all(get_json_schema(tool) if callable(tool) else tool, escape) for tool in tools] or None


def read_visual(part: Any) -> Visual | None:
    """The image or video of a content part in transformers' spelling or OpenAI's. None for any other part."""
    if not isinstance(part, Mapping) or (kind := str(part.get("type")).removesuffix("_url")) not in KINDS:
        return None
    source = next((part[key] for key in (kind, f"{kind}_url", "url", "path") if part.get(key) is not None), None)
    if source is None and isinstance(part.get("base64"), str):
        source = "data:;base64," + part["base64"].rpartition(",")[2]
    return Visual(kind, source["url"] if isinstance(source, Mapping) and "url" in source else source)


def escape_all(value: Any, escape: Escape, depth: int = 0) -> Any:
    """A copy of JSON data with every string escaped. Other objects are refused: templates could call their methods."""
    if isinstance(value, str):
        return escape(value)
    if depth > MAX_DEPTH:
        raise InputError(_TOO_DEEP)
    if isinstance(value, Mapping):
        return {escape_all(key, escape): escape_all(item, escape, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [escape_all(item, escape, depth + 1) for item in value]
    if value is None or isinstance(value, int | float):
        return value
    raise InputError(f"A chat template takes only JSON data, not a {type(value).__name__}.")


def call_id(message: int, call: int) -> str:
    """Nine letters and digits, the one form of id that every template accepts."""
    return f"c{message:05d}{call:03d}"


def _read_message(raw: Any, index: int, escape: Escape) -> Message:
    if type(raw) is dict and len(raw) == 2 and type(raw.get("content")) is str and raw.get("role") in _PLAIN_ROLES:
        return Message(raw["role"], escape(raw["content"]))  # Nearly every message, and worth a short cut.
    if not isinstance(raw, Mapping) or not isinstance(raw.get("role"), str):
        raise InputError('It must be a mapping with a "role" and "content".')
    given = {key: value for key, value in raw.items() if value is not None}
    role = given["role"].strip().lower()
    role = _ROLES.get(role, role)
    content, thought, visuals = _read_content(given.get("content", ""), escape)
    reasoning = next((given[key] for key in REASONING_KEYS if given.get(key)), thought)
    calls = given.get("tool_calls") or ()
    calls = _from_json(calls) if isinstance(calls, str) else calls
    if not isinstance(reasoning, str) or not isinstance(calls, list | tuple):
        raise InputError("It needs its reasoning as a string, and its tool_calls as a list.")
    if (reasoning or calls) and role != "assistant":
        raise InputError(f"It has reasoning or tool calls, but its role is {role!r}. Only the assistant may have them.")
    if visuals and role == "assistant":
        raise InputError("It has an image or a video, which a model cannot write. Move that to a user message.")
    if "content" not in raw and not (calls or reasoning):
        raise InputError(f'It has no "content", only {sorted(map(str, raw))}.')
    if role == "assistant" and "content" not in given and not (calls or reasoning) and given.get("weight", 1):
        raise InputError('Its "content" is null. Fill it in, or write "" if the answer is meant to be empty.')
    if given.get("weight", 1) not in (0, 1):
        raise InputError(f"It has weight {given['weight']!r}. Use 1 to train on a turn and 0 to leave it out.")
    return Message(
        role=escape(role),
        content=content,
        visuals=visuals,
        reasoning=escape(reasoning),
        calls=tuple(_read_call(call, call_id(index, n), escape) for n, call in enumerate(calls)),
        name=escape_all(given.get("name"), escape),
        call_id=escape_all(given.get("tool_call_id"), escape),
        trained=bool(given.get("weight", 1)),
        extra={key: escape_all(value, escape) for key, value in given.items() if key not in _KNOWN_KEYS},
    )


def _read_content(content: Any, escape: Escape) -> tuple[str, str, tuple[Visual, ...]]:
    """The escaped text, the reasoning and the media in a string or a list of parts."""
    if isinstance(content, str):
        return escape(content), "", ()
    if not isinstance(content, list | tuple):
        raise InputError(f"It has content of type {type(content).__name__}. Give a string or a list of parts.")
    texts, thought, visuals = [""], "", []
    for part in content:
        kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
        if visual := read_visual(part):
            if visual.source is None:
                raise InputError(f"It has an empty part of type {kind!r}. Give the {visual.kind} under {kind!r}.")
            texts.append("")
            visuals.append(visual)
        elif kind not in ("text", "thinking") or not isinstance(part.get(kind), str):
            raise InputError(
                f'It has a part of type {kind!r}. Only {{"type": "text", "text": ...}}, images and videos are served.'
            )
        elif kind == "text":
            texts[-1] += part[kind]
        else:
            thought += part[kind]
    return VISUAL.join(map(escape, texts)), thought, tuple(visuals)


def _read_call(raw: Any, default_id: str, escape: Escape) -> Call:
    function = (raw.get("function") or raw) if isinstance(raw, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InputError('It has a tool call that is not {"function": {"name": ..., "arguments": ...}}.')
    arguments = function.get("arguments") or {}
    arguments = _from_json(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, Mapping):
        raise InputError(f"It calls {function['name']} with arguments that are not a JSON object.")
    return Call(escape(function["name"]), escape_all(arguments, escape), escape(str(raw.get("id") or default_id)))


def _from_json(text: str) -> Any:
    """None if it is not JSON, which the caller refuses like any other wrong type."""
    try:
        return json.loads(text)
    except RecursionError:
        raise InputError(_TOO_DEEP) from None
    except ValueError:
        return None
