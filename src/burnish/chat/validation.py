"""Checks a conversation's keys and roles against what the template reads."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from burnish.chat import unread
from burnish.chat.dialect import Renderer, shows
from burnish.chat.messages import MESSAGE, REASONING_KEYS, ROLES, Message, Tools, Unread
from burnish.chat.probes import ANSWER, CALL, USER, Shape, sentinel
from burnish.errors import InputError

_NO_ROLE = sentinel("role", 0)
_PLACES = (((), (USER,)), ((USER,), ()), ((USER, ANSWER), ()), ((USER, CALL), ()))


def pass_over_unread(render: Renderer, messages: list[Message], tools: Tools, first: int, start: int | None) -> None:
    """For the messages from `first` on. Turns are trained from `start` on, and with None there are none."""
    shown: dict[tuple[str, str], bool] = {}
    calls = {(call.name, call.id) for message in messages for call in message.calls}
    for index, message in enumerate(messages[first:], first):
        left = list(message.unread)
        for key, value in _for_template(message, calls):
            if (message.role, key) not in shown:
                shown[message.role, key] = _has_effect(render, messages, tools, message.role, key)
            if not shown[message.role, key]:
                left.append(Unread(key, value, MESSAGE))
        is_trained = start is not None and index >= start and message.trained
        if message.reasoning and not (is_trained or message.inline or render.dialect.reasoning):
            left.append(Unread(REASONING_KEYS[0], message.reasoning, MESSAGE))
        for key, value, within in left:
            if (
                key == "invalid_tool_calls" and not is_trained
            ):  # `Chat.parse` writes it, and a model may write anything.
                unread.leave_out(f"{within}.{key}")
                continue
            try:
                unread.pass_over(key, value, within)
            except InputError as error:
                raise InputError(f"Message {index}: {error}") from None


def _for_template(message: Message, calls: set[tuple[str, str]]) -> Iterator[tuple[str, Any]]:
    """The keys that only a template could read. A result's name and id are read if they are those of its call."""
    yield from message.extra.items()
    if message.role != "tool" or (message.name, message.call_id) not in calls:
        yield from ((key, value) for key, value in (("name", message.name), ("tool_call_id", message.call_id)) if value)


def _has_effect(render: Renderer, messages: list[Message], tools: Tools, role: str, key: str) -> bool:
    """Whether the render changes once the messages of `role` lose `key`."""
    if key not in render.template.keys:
        return False
    bare = [_without(message, key) if message.role == role else message for message in messages]
    prompt = messages[-1].role != "assistant"
    try:
        return render(bare, tools, prompt=prompt) != render(messages, tools, prompt=prompt)
    except InputError:  # Either the template needs the key, or the conversation is about to be refused.
        return True


def _without(message: Message, key: str) -> Message:
    return replace(
        message,
        name=None if key == "name" else message.name,
        call_id=None if key == "tool_call_id" else message.call_id,
        extra={name: value for name, value in message.extra.items() if name != key},
    )


class Roles:
    def __init__(self, render: Renderer) -> None:
        self._render = render
        self._known = dict.fromkeys(ROLES, True)

    def served(self, message: Message, index: int) -> Message:
        if (role := message.role) not in self._known:
            self._known[role] = self._is_special(role)
        if self._known[role]:
            return message
        if role == "developer":
            return replace(message, role="system")
        raise InputError(
            f"Message {index} has the role {role!r:.60}, which the chat template does not know. "
            f"Use one of {', '.join(ROLES)}, or set chat_template_path to a template that knows it."
        )

    def _is_special(self, role: str) -> bool:
        """Whether the template somewhere writes such a message, and otherwise than one of a made-up role."""
        for before, after in _PLACES:
            text, other = (self._render.probe(*before, Shape(name), *after) for name in (role, _NO_ROLE))
            if shows(text, sentinel("text", len(before))) and text.lower() != other.lower().replace(_NO_ROLE, role):
                return True
        return False
