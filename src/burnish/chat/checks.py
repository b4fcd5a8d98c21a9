"""Runs a conversation of sentinels through the template, and refuses it unless every field lands where it should.

Real text cannot be followed through a template, which may trim or quote it. Sentinels can, and one such probe stands
for every conversation of the same shape.
"""

from collections.abc import Callable, Iterable, Iterator

from burnish.chat.bridges import Bridger
from burnish.chat.dialect import Renderer
from burnish.chat.messages import Message, Tools
from burnish.chat.probes import ANSWER, CALL, USER, excerpt, sentinel
from burnish.chat.turns import Turn, TurnCutter
from burnish.errors import InputError

Warn = Callable[[str], None]
_CALL_TEXT_DROPPED = "The chat template leaves out the text of a turn that calls a tool, so that text is not trained."


def check_context(render: Renderer, text: str, messages: list[Message], tools: Tools, warn: Warn) -> None:
    """Refuse a render that drops history. It may drop old reasoning, and the text beside a call."""
    fields = [
        field for i, message in enumerate(messages) for field in _fields(message, i, whole=False, reasoning=False)
    ]
    if tools and (tool := sentinel("tool", 0)) not in text:
        called = render.probe(USER, CALL)
        if sentinel("value", 1) in called and tool not in called:
            warn("The chat template writes tool calls but never the list of tools. Describe them in a system message.")
        else:
            fields.append((tool, "the list of tools"))
    _require(text, fields)


def check_transcript(render: Renderer, messages: list[Message], tools: Tools, warn: Warn) -> None:
    text = render(messages, tools)
    check_context(render, text, messages, tools, warn)
    for index, message in enumerate(messages):
        may_forget = index < len(messages) - 1 and render.dialect.reasoning is not None
        if may_forget and message.reasoning and message.reasoning not in text:
            warn(
                "The chat template leaves the reasoning of earlier turns out of a conversation, so it is not trained. "
                "Set assistant_only_loss=True to train every turn with its reasoning."
            )
        if message.calls and message.content not in text:
            warn(_CALL_TEXT_DROPPED)
        _require(text, _fields(message, index, whole=False, reasoning=not may_forget))


def check_turn(cutter: TurnCutter, messages: list[Message], index: int, tools: Tools, warn: Warn) -> Turn:
    """Return the turn. Refuse it unless it holds all of this message and no other, and ends with a stop."""
    turn, message = cutter.cut(messages, index, tools), messages[index]
    _require(turn.completion, _fields(message, index, whole=False, reasoning=True), after=turn.prompt)
    check_context(cutter.render, turn.prompt, messages[:index], tools, warn)
    others = (mark for i in range(index) for mark, _ in _fields(messages[i], i, whole=True, reasoning=True))
    fault = None
    if not turn.prompt:
        fault = "has an empty prompt"
    elif not cutter.stop.search(turn.completion) or (message.calls and cutter.call is None):
        fault = "does not end with a stop token"
    elif any(mark in turn.completion for mark in others):
        fault = "holds part of another message"
    elif cutter.header.strip() and turn.completion.lstrip().startswith(cutter.header.strip()):
        fault = "starts with a role header that its prompt lacks"
    if fault:
        raise InputError(
            f"Under this chat template the turn of message {index} {fault}. The prompt ends {excerpt(turn.prompt)}, "
            f"and the turn is {excerpt(turn.completion)}. Set chat_template_path to another template."
        )
    if message.content not in turn.completion:
        warn(_CALL_TEXT_DROPPED)
    return turn


def check_bridge(bridger: Bridger, messages: list[Message], index: int, tools: Tools) -> None:
    """Refuse unless each message after the turn at `index` comes once, and after that turn's terminator."""
    bridge = bridger.bridge(messages, index, tools)
    turn = bridger.render.probe(USER, CALL if messages[index].calls else ANSWER)
    for i in range(index + 1, len(messages)):
        if messages[i].content and not messages[i].calls and (count := bridge.text.count(messages[i].content)) != 1:
            raise InputError(
                f"The chat template {'repeats' if count else 'drops'} the text of message {i} ({messages[i].role}) "
                f"after the turn of message {index}. It ends such a turn {excerpt(turn)}, and goes on "
                f"{excerpt(bridge.terminator + bridge.text)}. Set chat_template_path to another template."
            )
        _require(bridge.text, _fields(messages[i], i, whole=False, reasoning=False), after=turn)


def _fields(message: Message, index: int, *, whole: bool, reasoning: bool) -> Iterator[tuple[str, str]]:
    """Yield each sentinel of a message, and what it stands for."""
    for n, call in enumerate(message.calls):
        what = f"tool call {n + 1}" if len(message.calls) > 1 else "the tool call"
        for mark in (call.name, *call.arguments.values()):
            yield mark, f"{what} of message {index}"
    if message.content and (whole or not message.calls):
        yield message.content, f"the text of message {index} ({message.role})"
    if message.reasoning and reasoning:
        yield message.reasoning, f"the reasoning of message {index}"


def _require(text: str, fields: Iterable[tuple[str, str]], after: str = "") -> None:
    if vanished := list(dict.fromkeys(what for mark, what in fields if mark not in text)):
        where = f"after {excerpt(after)} " if after else ""
        raise InputError(
            f"The chat template drops {' and '.join(vanished[:3])}: {where}it writes {excerpt(text)}. "
            "Remove that from the data, or set chat_template_path to a template that renders it."
        )
