"""Converts messages as datasets spell them to transformers' form, by the table in `spellings`.

A key that is not known stays on its message, where the template may read it, and is otherwise named.
"""

import re
from collections.abc import Mapping
from itertools import groupby
from typing import Any

from burnish.chat import unread
from burnish.chat.messages import PLAIN_ROLES
from burnish.data.schema.columns import Messages, fold, from_json, is_null
from burnish.data.schema.marks import with_calls_unmarked, with_spans, with_weight
from burnish.data.schema.parts import is_same_call, kind_of, parts_of, read_calls, read_output, read_parts, read_text
from burnish.data.schema.spellings import (
    ENVELOPES,
    EXCHANGE,
    MESSAGE,
    ROLES,
    Item,
    check_keys,
    merge,
    normalize_key,
    unwrap,
    without,
)
from burnish.errors import InputError

_EXCHANGE_ORDER = ("system", "user", "assistant")
_PLAIN_SPEAKERS = {"human": "user", "gpt": "assistant", "system": "system"}
_SPEAKERS = "|".join(ROLES.spelt)
_OPENS_OBJECT = re.compile(r"\s*\[?\s*\{")
_NAMES_SPEAKER = re.compile(rf"""["'](?:role|from)["']\s*:\s*["']\s*(?:{_SPEAKERS})\s*["']""", re.IGNORECASE)
_FORM = '{"role": ..., "content": ...}'


def as_messages(value: Any, name: str) -> Messages:
    """Read a list of messages, a single one, or either as a JSON string."""
    value = from_json(value, name)
    value = _items(value) if isinstance(value, dict) else value
    if not isinstance(value, list | tuple) or not value:
        raise InputError(f"{name!r} must be a list of one or more messages, each {_FORM}.")
    messages: Messages = []
    is_open = False  # whether the last message is reasoning alone, which the assistant's next item completes
    for number, item in enumerate(value):
        if not is_open and type(item) is dict and len(item) == 2:  # Nearly every message, and worth a short cut.
            if type(item.get("content")) is str and item.get("role") in PLAIN_ROLES:
                messages.append(item)
                continue
            if type(item.get("value")) is str and type(item.get("from")) is str and item["from"] in _PLAIN_SPEAKERS:
                messages.append({"role": _PLAIN_SPEAKERS[item["from"]], "content": item["value"]})
                continue
        try:
            read, kind = _read_item(item, f"{name}[]")
            continues = is_open or kind == "tool_use"
            if continues and messages and messages[-1]["role"] == read[0]["role"] == "assistant":
                read[0] = _joined(messages.pop(), read[0], f"{name}[]")
        except InputError as error:
            raise InputError(f"message {number} of {name!r} {error}") from None
        messages += read
        is_open = kind == "thinking"
    return messages


def as_system(value: Any, name: str) -> str:
    """Read a system prompt from a string, blocks of text, or a message. A string is JSON only if it spells blocks."""
    if isinstance(value, str) and not _spells_blocks(value):
        return value
    if is_null(value := from_json(value, name)) or unread.is_empty(value):
        return ""
    texts = []
    try:
        for item in value if isinstance(value, list | tuple) else [value]:
            if isinstance(item, Mapping) and not kind_of(item) and "content" in (message := MESSAGE.respell(item)):
                check_keys(without(message, "role", "content"), name)  # Gemini takes any role here.
                item = message["content"]
            texts.append(read_text(item, f"{name}[]"))
    except InputError as error:
        raise InputError(f"{name!r} {error}") from None
    return "".join(texts)


def spells_messages(value: Any) -> bool:
    """Return whether a string that might be plain text is messages in JSON, each with a speaker and content.

    One that opens like messages and is broken counts too, so that it is refused rather than trained on as text.
    """
    if not (isinstance(value, str) and _OPENS_OBJECT.match(value) and _NAMES_SPEAKER.search(value)):
        return False
    try:
        parsed = from_json(value, "")
    except InputError:
        return value.lstrip().startswith("[") and value.rstrip().endswith("]")
    items = parsed if isinstance(parsed, list) else [parsed]
    keys = [set(map(fold, item)) if isinstance(item, dict) else set() for item in items]
    said = {"content", "value", "parts", "tool_calls", "function_call"}
    return all(key & {"role", "from"} and key & said for key in keys)


def as_text_or_messages(value: Any, name: str) -> str | Messages:
    if not isinstance(value, str | list | tuple | dict):
        raise InputError(f"{name!r} must be a string or a list of messages, not {type(value).__name__}.")
    return value if isinstance(value, str) else as_messages(value, name)


def turn(role: str, content: str) -> Messages:
    return [{"role": role, "content": content}]


def _spells_blocks(text: str) -> bool:
    try:
        parsed = from_json(text, "") if _OPENS_OBJECT.match(text) else None
    except InputError:
        return False
    blocks = parsed.get("parts") if isinstance(parsed, dict) else parsed
    if not (blocks and isinstance(blocks, list) and all(kind_of(block) in ("text", "cache_point") for block in blocks)):
        return False
    return all(
        normalize_key(key) in ("type", "text", "cachecontrol", "cachepoint") for block in blocks for key in block
    )


def _items(value: Item) -> list[Item]:
    """Return one message as a list, or unzip a list for each key, in which `datasets.Sequence` stores messages."""
    if isinstance(value.get("role", value.get("from")), list):
        lengths = {len(held) if isinstance(held, list) else None for held in value.values()}
        if len(lengths) == 1:
            return [dict(zip(value, held, strict=True)) for held in zip(*value.values(), strict=True)]
    return [value]


def _read_item(raw: Any, within: str) -> tuple[Messages, str | None]:
    """Return the messages in one item, and its kind if it is only a piece of a turn, such as a call."""
    if spells_messages(raw):
        raw = from_json(raw, within)
    if isinstance(raw, list | tuple) and len(raw) == 2 and ROLES.find(raw[0]):
        raw = {"role": raw[0], "content": raw[1]}
    if not isinstance(raw, Mapping):
        raise InputError(f"has no role: it is a {type(raw).__name__}, which does not say who speaks. Write {_FORM}.")
    raw = _unwrapped(dict(raw), within)
    message = MESSAGE.respell(raw)
    is_piece = "type" in message and "tool_calls" not in message and not ("role" in message and "content" in message)
    if is_piece and (kind := kind_of(raw)) in ("tool_use", "tool_result", "thinking"):
        # OpenAI's Responses API lists these beside the messages.
        return _read_message({"role": "assistant", "content": [without(raw, "role")]}, within), kind
    if (role := _read_role(message, raw)) is None:
        return _read_exchange(raw, within), None
    if role == "assistant" and message.get("ipython") is True and not message.get("tool_calls"):  # torchtune's call
        role, message["content"] = "function_call", read_text(message.get("content"), f"{within}.content[]")
    if role == "function_call":
        given = message.pop("content", None) or message.pop("tool_calls", None)
        if not (calls := read_calls(given, "function_call", f"{within}.tool_calls[]")):
            raise InputError('has an empty function call. Write {"name": ..., "arguments": ...}.')
        return _read_message(merge(message, {"tool_calls": calls}, within) | {"role": "assistant"}, within), "tool_use"
    if any(MESSAGE.find(key) == "content" for key in raw):
        message.setdefault("content", None)
    return _read_message(message | {"role": role}, within), None


def _unwrapped(raw: Item, within: str) -> Item:
    """Take a message out of LangChain's envelope, with what the provider sent in `additional_kwargs`."""
    key = next((key for key, value in raw.items() if isinstance(value, Mapping) and ENVELOPES.find(key)), None)
    if key and raw.get("content") is None and any(MESSAGE.find(inner) == "content" for inner in raw[key]):
        raw = unwrap(raw, key, within)
    if isinstance(sent := raw.get("additional_kwargs"), Mapping):
        parsed = [key for key in sent if MESSAGE.find(key) == "tool_calls" and sent[key] and raw.get("tool_calls")]
        for key in parsed:
            unread.leave_out(f"{within}.additional_kwargs.{key}")
        own = {key: value for key, value in without(raw, "additional_kwargs").items() if value or key not in sent}
        raw = merge(without(sent, *parsed), own, within)
    return raw


def _read_role(message: Item, raw: Item) -> str | None:
    """Find the speaker. An unknown `role` is left to the template, but any other key must name a known one."""
    given, typed = message.get("role"), ROLES.find(message.get("type"))
    role = typed if given is None else ROLES.find(given)
    if message.get("type") == "message" or (typed and typed == role):
        del message["type"]
    if given is None and not role and raw.get("parts"):
        return "user"  # as Gemini takes it
    if role or not isinstance(given, str):
        return role
    if any(normalize_key(key) == "role" and value is not None for key, value in raw.items()):
        return fold(given)
    raise InputError(f"is from {fold(given)!r:.60}. The speakers known are: {', '.join(ROLES.spelt)}.")


def _read_exchange(raw: Item, within: str) -> Messages:
    """Return a question with its answer, to which the other keys belong."""
    exchange = EXCHANGE.respell(raw)
    if "user" not in exchange:
        raise InputError(f"has no role, only the keys {sorted(map(str, raw))!s:.80}. Write {_FORM}.")
    if exchange["user"] == "":
        raise InputError("has an empty question. Fill it in, or give plain text in the column 'text'.")
    if exchange.get("system") == "":
        del exchange["system"]
    turns = [{"role": role, "content": exchange.pop(role)} for role in _EXCHANGE_ORDER if role in exchange]
    if key := next(filter(EXCHANGE.find, exchange), None):
        raise InputError(f"has {key!r} beside another key for the {EXCHANGE.find(key)}'s turn. Join them into one.")
    turns[-1] = merge(MESSAGE.respell(exchange), turns[-1], within)
    return [read for message in turns for read in _read_message(message, within)]


def _read_message(message: Item, within: str) -> Messages:
    """Return one message, or several if it holds tool results."""
    message = with_spans(with_weight(message), within)
    role, inside = message["role"], f"{within}.content[]"
    if "tool_calls" in message:
        message["tool_calls"] = read_calls(message["tool_calls"], "tool_calls", f"{within}.tool_calls[]")
    # torchtune's `eot` is false around calls, where the template chooses the stop.
    if message.get("eot") is False and role == "assistant" and not message.get("tool_calls"):
        raise InputError("has eot false, and calls no tool. Join it to the message that continues it, or remove `eot`.")
    message = without(message, *(key for key in ("eot", "ipython") if isinstance(message.get(key), bool)))
    if role == "tool" and not message.get("content") and isinstance(message.get("tool_results"), list):
        message["content"] = [{"tool_result": result} for result in message.pop("tool_results")]
    content = message.get("content")
    if role == "tool" and content is not None:
        message["content"] = read_output(content, inside)
    elif isinstance(content, list | tuple | Mapping):
        message["content"] = read_parts(content, inside)
    if not isinstance(message.get("content"), list):
        return [with_calls_unmarked(message)]
    if any(map(_is_result, message["content"])):
        return _split_at_results(message, within)
    return [_with_parts(message, within, given=content)]


def _split_at_results(message: Item, within: str) -> Messages:
    role, parts = message["role"], message["content"]
    if message.get("tool_calls"):
        raise InputError("has both tool_calls and tool results. Give each result a message of its own.")
    if role != "assistant":  # Results follow their calls at once, before anything that the user adds.
        parts = sorted(parts, key=lambda part: not _is_result(part))
    shared = without(message, "role", "content", "tool_calls")
    if role != "tool":
        check_keys({"name": shared.pop("name", None)}, within)
    messages: Messages = []
    for is_result, group in groupby(parts, _is_result):
        run = list(group)
        messages += [merge(shared, result, within) for result in run] if is_result else [message | {"content": run}]
    return [_with_parts(read, within) if isinstance(read["content"], list) else read for read in messages]


def _is_result(part: Item) -> bool:
    return "type" not in part


def _with_parts(message: Item, within: str, given: Any = None) -> Item:
    """Move calls to `tool_calls`. Plain text becomes a string, unless it was `given` in transformers' own parts."""
    if any(map(_is_result, message["content"])):
        raise InputError("has a tool result within a tool result. Give each a message of its own.")
    parts, listed = [], message.get("tool_calls", ())
    calls = list(listed)
    for part in message["content"]:
        if part["type"] != "function":
            parts.append(part)
        elif any(is_same_call(part, call) for call in listed):
            # LangChain keeps Anthropic's block beside the call that it parsed from it.
            check_keys(without(part, "id", "type", "function"), f"{within}.content[]")
        else:
            calls.append(part)
    message = with_calls_unmarked(message | {"content": parts} | ({"tool_calls": calls} if calls else {}))
    if all(part.keys() == {"type", "text"} and isinstance(part["text"], str) for part in parts) and parts != given:
        message["content"] = "".join(part["text"] for part in parts)
    return message


def _joined(first: Item, second: Item, within: str) -> Item:
    """Return one turn of the assistant, from two items that hold its reasoning, text or calls."""
    before, after = parts_of(first), parts_of(second)
    weight, later = first.get("weight"), second.get("weight")
    has_text = any(part["type"] == "text" for part in before)
    if not first.get("tool_calls") and (weight == 0 or not has_text):
        before = [part | {"weight": 0} for part in before] if weight == 0 and later != 0 else before
        weight = later
    elif later is not None and later != (1 if weight is None else weight):
        raise InputError("is one turn with the message before it, and their marks disagree. Mark both alike.")
    calls = [*first.get("tool_calls", ()), *second.get("tool_calls", ())]
    joined = {"content": before + after, "tool_calls": calls or None, "weight": weight}
    rest = merge(without(first, *joined), without(second, *joined), within)
    return _with_parts(merge(rest, joined, within), within)
