"""Converts content parts, tool calls and tool results as datasets spell them to transformers' form.

A key that is not known stays on what is returned, where the template may read it, and is otherwise named.
"""

import json
import mimetypes
from collections.abc import Mapping
from typing import Any

from burnish.chat import unread
from burnish.data.schema import spellings
from burnish.data.schema.columns import from_json
from burnish.data.schema.marks import with_weight
from burnish.data.schema.spellings import KINDS, Item, check_keys, is_filled, merge, normalize_key, unwrap, without
from burnish.errors import InputError


def kind_of(part: Any) -> str | None:
    """Tell a part's kind by its type or, as in Bedrock and Gemini, by the key that holds it."""
    if not isinstance(part, Mapping):
        return None
    if (named := next((value for key, value in part.items() if normalize_key(key) == "type"), None)) is not None:
        return KINDS.find(named)
    keys = [key for key, value in part.items() if value is not None and KINDS.find(key)]
    return KINDS.find(min(keys, key=lambda key: (not is_filled(part[key]), normalize_key(key) != "text"), default=None))


def parts_of(message: Item) -> list[Any]:
    """Return a message's content as a list of parts."""
    content = message.get("content")
    return content if isinstance(content, list) else [{"type": "text", "text": content}] if content else []


def read_parts(content: Any, within: str) -> list[Item]:
    """Read text, thinking, images and videos, and any calls (of type `function`) and results (of role `tool`)."""
    parts = content if isinstance(content, list | tuple) else [content]
    return [read for part in parts if part is not None for read in _read_part(part, within)]


def read_calls(value: Any, key: str, within: str) -> list[Any]:
    """Read a list of calls, a single one, or any of those as a JSON string."""
    calls = _from_json(value, key) or []
    calls = calls if isinstance(calls, list | tuple) else [calls]
    return [_read_call(_from_json(call, key), within) for call in calls]


def is_same_call(first: Item, second: Item) -> bool:
    one, other = (
        call["function"] | {"arguments": _from_json(call["function"].get("arguments"), "arguments")}
        for call in (first, second)
    )
    return "id" in first and first["id"] == second.get("id") and one == other


def read_text(content: Any, within: str) -> str:
    """Return the text of parts that do not reach the template as parts."""
    parts = read_parts(content, within)
    if not all(part.get("type") == "text" and isinstance(part.get("text"), str) for part in parts):
        raise InputError("must be a string, or blocks of text.")
    for part in parts:
        check_keys(without(part, "type", "text"), within)
    return "".join(part["text"] for part in parts)


def read_output(value: Any, within: str, *, in_block: bool = False) -> str | list[Item]:
    """Read what a tool returned, as text or parts. Any other data is written as JSON.

    Outside a service's result block, records such as {"title": ..., "text": ...} are data, and not parts.
    """
    if isinstance(value, Mapping) and kind_of(value) and value.keys() in ({"type", "value"}, {"type", "text"}):
        value = [value]
    if isinstance(value, list | tuple) and (not value or any(map(kind_of if in_block else _is_surely_part, value))):
        return read_parts(value, within)
    return _as_text(value)


def _is_surely_part(item: Any) -> bool:
    if (kind := kind_of(item)) is None:
        return False
    keys = [normalize_key(key) for key, value in item.items() if value is not None]
    return kind == "tool_result" or "type" in keys or len(keys) == 1


def _read_part(raw: Any, within: str) -> list[Item]:
    if isinstance(raw, str):
        return [{"type": "text", "text": raw}]
    if not isinstance(raw, Mapping):
        raise InputError(f"has a part that is of type {type(raw).__name__}. Give a string or a list of parts.")
    part = {key: value for key, value in raw.items() if value is not None}
    match kind := kind_of(part):
        case "text":
            return [_read_text(_unwrapped(part, kind, within))]
        case "thinking":
            return _read_thinking(_unwrapped(part, kind, within), within)
        case "json":
            return [_read_data(part, within)]
        case "tool_use":
            return [_read_call(part, within)]
        case "tool_result":
            return [_read_result(_unwrapped(part, kind, within), within)]
        case "image" | "video" | "inline_data":
            return [_read_media(part, kind, within)]
        case "cache_point":
            unread.leave_out(f"{within}.{part.get('type') or next(filter(KINDS.find, part))}")
            check_keys(without(_unwrapped(part, kind, within), "type", "data"), within)
            return []
    if "type" not in part:
        raise InputError(f"has a part with no type, and the keys {sorted(map(str, part))!s:.80}. Give it a type.")
    raise InputError(f"has a part of type {part['type']!r:.60}. Only text, images and videos are served.")


def _unwrapped(part: Item, kind: str, within: str) -> Item:
    """Remove the envelopes that name a part's kind, such as `toolUse`, or `reasoningText` in `reasoningContent`."""
    while key := next((key for key in part if KINDS.find(key) == kind and isinstance(part[key], Mapping)), None):
        part = unwrap(part, key, within)
    return part


def _read_text(raw: Item) -> Item:
    part = with_weight(spellings.TEXT.respell(raw)) | {"type": "text"}
    if isinstance(part.get("thought"), bool) and part.pop("thought"):
        return {"thinking": part.pop("text", "")} | part | {"type": "thinking"}
    return part


def _read_thinking(raw: Item, within: str) -> list[Item]:
    part = with_weight(spellings.THINKING.respell(raw)) | {"type": "thinking"}
    if not isinstance(thought := part.get("thinking") or "", list | tuple):
        return [part | {"thinking": thought}]
    chunks = [spellings.THINKING.respell(chunk) for chunk in read_parts(thought, within)]
    if not all(chunk.get("type") in ("text", "thinking") for chunk in chunks):
        raise InputError("has reasoning that is not text. Remove the other parts from it.")
    return [merge(without(part, "thinking"), chunk | {"type": "thinking"}, within) for chunk in chunks]


def _read_data(raw: Item, within: str) -> Item:
    """Read Bedrock's `json`, or the `data` of Cohere's `document`. Any other document is a file."""
    part = spellings.DATA.respell(unwrap(raw, "document", within) if isinstance(raw.get("document"), Mapping) else raw)
    if "data" not in part or (raw.get("type") == "document" and "document" not in raw):
        raise InputError("has a document, and only text, images and videos are served. Give its text as a text part.")
    return with_weight({"text": _as_text(part.pop("data"))} | part | {"type": "text"})


def _read_call(raw: Any, within: str) -> Item:
    if not isinstance(raw, Mapping):
        raise InputError('has a tool call that is not {"name": ..., "arguments": ...}.')
    call = spellings.CALL.respell(_unwrapped(dict(raw), "tool_use", within))
    if "value" in call and call.keys().isdisjoint(("function", "name")):  # LLaMA-Factory holds the call as JSON.
        call["function"] = _from_json(call.pop("value"), "value")
    if isinstance(call.get("function"), Mapping):
        function = spellings.FUNCTION.respell(call.pop("function"))
    else:
        call = spellings.FUNCTION.respell(call)
        named = {"name": call.pop("function")} if "function" in call else {}
        function = merge(named, {key: call.pop(key, None) for key in ("name", "arguments")}, within)
    for key in list(filter(spellings.SETTINGS.find, call)):
        unread.leave_out(f"{within}.{key}")
        del call[key]
    call = spellings.CALL_ID.respell(call)
    call = merge(without(call, "call_id"), {"id": call.get("call_id")}, within)
    return with_weight(call) | {"type": "function", "function": function}


def _read_result(raw: Item, within: str) -> Item:
    result = without(with_weight(spellings.RESULT.respell(raw)), "type")
    if isinstance(call := result.get("call"), Mapping) and "name" in call:  # Cohere repeats the call in its result.
        unread.leave_out(f"{within}.call")
        result = merge(without(result, "call"), {"name": call["name"]}, within)
    if "content" in result:
        content = read_output(result.pop("content"), f"{within}.content[]", in_block=True)
    else:
        content = _as_text(result.pop("data", ""))
    return merge(result, {"role": "tool", "content": content}, within)


def _read_media(raw: Item, kind: str, within: str) -> Item:
    part = raw
    while key := next((key for key, value in part.items() if _is_media_envelope(key, value, kind)), None):
        part = unwrap(without(part, "type"), key, within)
    media = with_weight(spellings.MEDIA.respell(part))
    source, data = media.pop("location", None), media.get("base64")
    if kind == "inline_data":
        kind = str(media.get("media_type") or mimetypes.guess_type(str(source))[0]).partition("/")[0]
    if kind not in ("image", "video"):
        named = raw.get("type") or media.get("media_type") or next(filter(KINDS.find, raw))
        raise InputError(f"has a part of type {named!r:.60}. Only text, images and videos are served.")
    if unread.is_empty(source) and media.pop("base64", None):
        source = "data:;base64," + data.rpartition(",")[2] if isinstance(data, str) else data
    # Media are never trained, so a mark on them has nothing to say.
    check_keys(without(media, "type", "source_type", "media_type", "weight"), within)
    return {"type": kind} if unread.is_empty(source) else {"type": kind, kind: source}


def _is_media_envelope(key: str, value: Any, kind: str) -> bool:
    """Return whether `value` wraps media. The `bytes` and `path` that `datasets` holds are the image itself."""
    if not isinstance(value, Mapping):
        return False
    is_stored_image = value.keys() <= {"bytes", "path"}
    return bool(spellings.MEDIA_ENVELOPES.find(key)) or (KINDS.find(key) == kind and not is_stored_image)


def _as_text(value: Any) -> str:
    try:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError) as error:
        raise InputError(f"has a tool result that is neither text nor JSON data ({error}).") from None


def _from_json(value: Any, key: str) -> Any:
    try:
        return from_json(value, key)
    except InputError as error:
        raise InputError(f"cannot be read: {error}") from None
