"""Reads and checks messages, tools and calls into the one form that they have inside this package."""

import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, NamedTuple

from transformers.utils import get_json_schema

from burnish.chat import unread
from burnish.chat.vocabulary import VISUAL
from burnish.errors import InputError
from burnish.runtime.logs import warn_once

MAX_DEPTH = 100
ROLES = ("system", "user", "assistant", "tool")
KINDS = ("image", "video")
UNNAMED = "unknown"  # the name that burnish gives to a result of no call, such as its complaint about a malformed one
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_KNOWN_KEYS = {"role", "content", "tool_calls", "tool_call_id", "name", "weight", *REASONING_KEYS}
PLAIN_ROLES = ("user", "assistant", "system")
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant"}
MESSAGE, PART, CALL = "messages[]", "messages[].content[]", "messages[].tool_calls[]"
_TOO_DEEP = f"A value is nested too deeply: the limit is {MAX_DEPTH} levels. Flatten it or remove it."

Escape = Callable[[str], str]
Tools = list[dict[str, Any]] | None
STRIDE = 6
"""How many trained turns share a window. A conversation with no more than these is always rendered whole."""


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]
    id: str


@dataclass(frozen=True, eq=False)
class Visual:
    """An image or a video in a message."""

    kind: str  # one of KINDS
    source: Any = field(repr=False)  # as it was given. It is decoded only if its ids are needed


class Unread(NamedTuple):
    """A key that neither this package nor the template is given."""

    key: Any
    value: Any
    within: str


class Untrained(NamedTuple):
    """The characters of a part of weight 0."""

    field: str  # "content" or "reasoning"
    start: int
    end: int
    before: str = ""  # what the part had around them, and a template may respell or trim
    after: str = ""


@dataclass(slots=True)
class Message:
    """A checked message, whose text is escaped so that it cannot mark a turn. Never change one: freezing is slow."""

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
    untrained: tuple[Untrained, ...] = ()
    unread: tuple[Unread, ...] = ()


def read_messages(messages: Any, escape: Escape, template_keys: Collection[str] = ()) -> list[Message]:
    """Check and escape a conversation. Of the keys that are not known here, `template_keys` are kept as `extra`."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError("A conversation must be a list of one or more messages, each with a role and content.")
    read = []
    for index, raw in enumerate(messages):
        try:
            read.append(_read_message(raw, index, escape, template_keys))
        except InputError as error:
            raise InputError(f"Message {index}: {error}") from None
    return read


def read_tools(tools: Any, escape: Escape) -> Tools:
    """Return JSON schemas, given a list of schemas or functions, or that list as a JSON string."""
    if isinstance(tools, str) and tools:
        tools = _from_json(tools)
    elif not tools:
        return None
    if not isinstance(tools, list | tuple) or not all(isinstance(tool, Mapping) or callable(tool) for tool in tools):
        raise InputError("`tools` must be a list of JSON schemas or functions.")
    return [escape_all(get_json_schema(tool) if callable(tool) else tool, escape) for tool in tools] or None


def read_visual(part: Any) -> Visual | None:
    """Return the image or video of a content part in transformers' spelling or OpenAI's. None for any other part."""
    if not isinstance(part, Mapping) or (kind := str(part.get("type")).removesuffix("_url")) not in KINDS:
        return None
    source = next((part[key] for key in (kind, f"{kind}_url", "url", "path") if part.get(key) is not None), None)
    if source is None and isinstance(part.get("base64"), str):
        source = "data:;base64," + part["base64"].rpartition(",")[2]
    return Visual(kind, source["url"] if isinstance(source, Mapping) and "url" in source else source)


def escape_all(value: Any, escape: Escape, depth: int = 0) -> Any:
    """Copy JSON data with every string escaped. Other objects are refused, as a template could call their methods."""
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
    """Make an id of nine letters and digits, the one form that every template accepts."""
    return f"c{message:05d}{call:03d}"


def pair_results(messages: list[Message]) -> list[Message]:
    """Give each result the name and id of the call that it answers, and put it in the order of the calls."""
    paired: list[Message] = []
    waiting: list[Call] = []
    turn, called = 0, set[str]()
    for is_result, run in groupby(messages, lambda message: message.role == "tool"):
        if is_result:
            results = list(run)
            calls = _match(results, waiting, called)
            for number, (result, call) in enumerate(zip(results, calls, strict=True), len(paired)):
                if call and result.call_id and result.call_id != call.id:
                    _check_guess(result, number, messages[turn].calls, turn)
            paired += _in_order(results, calls, messages[turn].calls)
            continue
        for message in run:
            if message.role == "assistant":
                turn, waiting = len(paired), list(message.calls)
                called.update(call.id for call in waiting)
            paired.append(message)
    return paired


def window(messages: list[Message], turn: int, end: int) -> tuple[list[Message], int]:
    """Return what precedes the first answer and `messages[turn:end]`, with the number of messages skipped between."""
    opening = next(index for index, message in enumerate(messages) if message.role == "assistant")
    return messages[:opening] + messages[turn:end], turn - opening


def _read_message(raw: Any, index: int, escape: Escape, template_keys: Collection[str]) -> Message:
    if type(raw) is dict and len(raw) == 2 and type(raw.get("content")) is str and raw.get("role") in PLAIN_ROLES:
        return Message(raw["role"], escape(raw["content"]))  # Nearly every message, and worth a short cut.
    if not isinstance(raw, Mapping) or not isinstance(raw.get("role"), str):
        raise InputError('It must be a mapping with a "role" and "content".')
    given = {key: value for key, value in raw.items() if value is not None}
    role = given["role"].strip().lower()
    role = _ROLES.get(role, role)
    extra = {key: value for key, value in given.items() if key not in _KNOWN_KEYS and key in template_keys}
    trained, left = _is_trained(given), _others(given, _KNOWN_KEYS.union(extra), MESSAGE)
    parts = _read_content(given.get("content", ""), escape, trained, left)
    reasoning = next((given[key] for key in REASONING_KEYS if given.get(key)), parts.thought)
    calls = given.get("tool_calls") or ()
    calls = _from_json(calls) if isinstance(calls, str) else calls
    if not isinstance(reasoning, str) or not isinstance(calls, list | tuple):
        raise InputError("It needs its reasoning as a string, and its tool_calls as a list.")
    if (reasoning or calls) and role != "assistant":
        raise InputError(f"It has reasoning or tool calls, but its role is {role!r}. Only the assistant may have them.")
    if parts.visuals and role == "assistant":
        raise InputError("It has an image or a video, which a model cannot write. Move that to a user message.")
    if "content" not in raw and not (calls or reasoning):
        raise InputError(f'It has no "content", only {sorted(map(str, raw))}.')
    if role == "assistant" and "content" not in given and not (calls or reasoning) and trained:
        raise InputError('Its "content" is null. Fill it in, or write "" if the answer is meant to be empty.')
    left += [Unread(key, given[key], MESSAGE) for key in REASONING_KEYS if given.get(key) and given[key] != reasoning]
    if parts.thought and parts.thought != reasoning:
        left.append(Unread("thinking", parts.thought, PART))
        parts.untrained = [span for span in parts.untrained if span.field == "content"]
    # A turn with nothing left to train would teach the model only to stop.
    if parts.untrained and not (parts.any_trained or calls or reasoning != parts.thought):
        trained = False
    if trained and parts.untrained and parts.visuals:
        raise InputError("It has an image or a video, and a part of weight 0. Give the weight to the whole message.")
    return Message(
        role=escape(role),
        content=VISUAL.join(map(escape, parts.texts)),
        visuals=tuple(parts.visuals),
        reasoning=escape(reasoning),
        calls=tuple(_read_call(call, call_id(index, n), escape, left) for n, call in enumerate(calls)),
        name=escape_all(given.get("name"), escape),
        call_id=_read_id(given.get("tool_call_id"), escape),
        trained=trained,
        extra={key: escape_all(value, escape) for key, value in extra.items()},
        untrained=tuple(parts.untrained) if trained else (),
        unread=tuple(left),
    )


@dataclass
class _Parts:
    texts: list[str]  # on either side of each visual
    thought: str = ""
    visuals: list[Visual] = field(default_factory=list)
    untrained: list[Untrained] = field(default_factory=list)
    any_trained: bool = False


def _read_content(content: Any, escape: Escape, trained: bool, left: list[Unread]) -> _Parts:
    """Read a message's parts. The caller escapes the joined text, since two parts could spell a control token."""
    if isinstance(content, str):
        return _Parts([content])
    if not isinstance(content, list | tuple):
        raise InputError(f"It has content of type {type(content).__name__}. Give a string or a list of parts.")
    parts = _Parts([""])
    for part in content:
        kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
        if visual := read_visual(part):
            if visual.source is None:
                raise InputError(f"It has an empty part of type {kind!r}. Give the {visual.kind} under {kind!r}.")
            parts.texts.append("")
            parts.visuals.append(visual)
            left += _others_of_visual(part, visual.kind)
            continue
        if kind not in ("text", "thinking") or not isinstance(part.get(kind), str):
            raise InputError(
                f'It has a part of type {kind!r}. Only {{"type": "text", "text": ...}}, images and videos are served.'
            )
        left += _others(part, ("type", kind, "weight"), PART)
        name, earlier = ("content", parts.texts[-1]) if kind == "text" else ("reasoning", parts.thought)
        joined = earlier + part[kind]
        if not _is_trained(part):
            parts.untrained.append(Untrained(name, len(escape(earlier)), len(escape(joined))))
        elif not trained and part.get("weight") is not None:
            raise InputError("It has weight 0, and a part of weight 1. Remove the weight of one or the other.")
        elif part[kind].strip():
            parts.any_trained = True
        if kind == "text":
            parts.texts[-1] = joined
        else:
            parts.thought = joined
    return parts


def _is_trained(item: Mapping[str, Any]) -> bool:
    if (weight := item.get("weight")) not in (None, 0, 1):
        raise InputError(f"It has weight {weight!r}. Use 1 to train on a turn or a part, and 0 to leave it out.")
    return weight is None or bool(weight)


def _read_call(raw: Any, default_id: str, escape: Escape, left: list[Unread]) -> Call:
    function = (raw.get("function") or raw) if isinstance(raw, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InputError('It has a tool call that is not {"function": {"name": ..., "arguments": ...}}.')
    if function is raw:
        others = _others(raw, ("id", "type", "name", "arguments"), CALL)
    else:
        others = _others(raw, ("id", "type", "function"), CALL)
        others += _others(function, ("name", "arguments"), f"{CALL}.function")
    left += others
    if unread.is_empty(arguments := function.get("arguments")):
        arguments = {}
        for key, value, _ in others:
            if key != "name" and not (unread.is_empty(value) or unread.is_metadata(str(key))):
                raise InputError(
                    f'It calls {function["name"]} with no "arguments", but with the key {key!r:.60}, which is not '
                    'known. Move what that holds into the function\'s "arguments", or remove it.'
                )
    arguments = _from_json(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, Mapping):
        raise InputError(f"It calls {function['name']} with arguments that are not a JSON object.")
    return Call(escape(function["name"]), escape_all(arguments, escape), _read_id(raw.get("id"), escape) or default_id)


def _read_id(value: Any, escape: Escape) -> str | None:
    return None if value is None else escape(str(value))


def _others(item: Mapping[Any, Any], known: Collection[str], within: str) -> list[Unread]:
    return [Unread(key, value, within) for key, value in item.items() if key not in known and value is not None]


def _others_of_visual(part: Mapping[str, Any], kind: str) -> list[Unread]:
    source = next(key for key in (kind, f"{kind}_url", "url", "path", "base64") if part.get(key) is not None)
    others = _others(part, ("type", "weight", source), PART)  # Media are never trained, whatever their weight.
    if isinstance(part[source], Mapping) and "url" in part[source]:
        others += _others(part[source], ("url",), f"{PART}.{source}")
    return others


def _from_json(text: str) -> Any:
    """Parse JSON, or return None, which the caller refuses like any other wrong type."""
    try:
        return json.loads(text)
    except RecursionError:
        raise InputError(_TOO_DEEP) from None
    except ValueError:
        return None


def _match(results: list[Message], waiting: list[Call], called: set[str]) -> list[Call | None]:
    """Take each result's call out of `waiting`: by id, then by name, then by place."""
    rules = (
        lambda result, call: result.call_id == call.id,
        lambda result, call: result.call_id not in called and result.name == call.name,
        lambda result, _: result.call_id not in called,
    )
    calls: list[Call | None] = [None] * len(results)
    for rule in rules:
        for number, result in enumerate(results):
            if calls[number] is None and (call := next((call for call in waiting if rule(result, call)), None)):
                calls[number] = call
                waiting.remove(call)
    return calls


def _check_guess(result: Message, index: int, calls: tuple[Call, ...], turn: int) -> None:
    """Name, warn about or refuse a result that was paired with a call although its id matches none."""
    if all(call.id == call_id(turn, number) for number, call in enumerate(calls)):  # The calls were given no ids.
        unread.leave_out(f"{MESSAGE}.tool_call_id")
    elif len(calls) == 1 or [call.name for call in calls].count(result.name or "") == 1:
        warn_once("A tool result has a tool_call_id that matches no call. It is paired with the only call that fits.")
    else:
        raise InputError(
            f"Message {index} has the tool_call_id {result.call_id!r:.60}, which matches no call of message {turn}: "
            f"{[call.id for call in calls]!r:.200}. Correct it."
        )


def _in_order(results: list[Message], matched: list[Call | None], calls: tuple[Call, ...]) -> list[Message]:
    """Sort results by their calls. A second result of a call follows the first, and one of no call comes last."""
    places = {call.id: number for number, call in reversed(list(enumerate(calls)))}
    named = [
        replace(result, name=result.name or call.name, call_id=call.id) if call else result
        for result, call in zip(results, matched, strict=True)
    ]
    if len(places) < len(calls):  # Ids that repeat say nothing of the order.
        return named
    return sorted(named, key=lambda result: places.get(result.call_id or "", len(calls)))
