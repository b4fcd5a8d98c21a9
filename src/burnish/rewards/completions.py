"""Reads the model's reply out of a completion, in every form in which reward functions are given one."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

THINK, END_THINK = "<think>", "</think>"

# The rest of a plain-text prompt may hold worked examples, so only these count as the start of the reply.
_BEGUN = re.compile(rf"({THINK}|\\boxed\{{)\s*\Z")


class Content(str):
    """A completion's text where that is not just the last turn, as when the prompt wrote its `<think>`.

    It is the plain text to a user's function, and keeps `turn` when that function hands it on to a stock reward.
    """

    turn: str


def with_turn(text: str, turn: str) -> str:
    if text == turn:
        return text
    content = Content(text)
    content.turn = turn
    return content


@dataclass(frozen=True)
class FinalTurn:
    """The assistant's last turn, from its very start."""

    text: str  # with any reasoning, between its tags
    answer: str | None = None  # of a parsed message that has reasoning: its content. Empty if the reasoning never ends


def read_replies(completions: list[Any], prompts: list[Any] | None = None) -> list[FinalTurn]:
    return [_read(*pair) for pair in zip(completions, prompts or [""] * len(completions), strict=True)]


def prefill_of(prompt: Any) -> Mapping[str, Any] | None:
    """Return the assistant's message that ends a conversation, and that the completion continues."""
    return prompt[-1] if isinstance(prompt, list) and prompt and prompt[-1].get("role") == "assistant" else None


def text_of(content: Any) -> str:
    """Return the text of a string or a list of parts."""
    if isinstance(content, str):
        return content.turn if isinstance(content, Content) else content
    return "".join(part.get("text") or "" for part in content or ())


def _read(completion: Any, prompt: Any) -> FinalTurn:
    if isinstance(completion, str):
        completion = {"content": completion}
    messages = [completion] if isinstance(completion, Mapping) else completion
    turns = [message for message in messages if message.get("role", "assistant") == "assistant"]
    if not turns:
        return FinalTurn("")
    reply, begun = _turn(turns[-1]), _begun(prompt) if len(turns) == 1 else ""
    if reply.answer is not None and THINK in begun:  # the parser has read on in the block that the prompt opened
        return FinalTurn(begun + reply.text.removeprefix(THINK), reply.answer)
    return FinalTurn(begun + reply.text, reply.answer)


def _turn(message: Mapping[str, Any]) -> FinalTurn:
    content = text_of(message.get("content"))
    if not (reasoning := message.get("reasoning_content")):
        return FinalTurn(content)
    # A parser keeps the reasoning of a block that is never closed, so only what follows shows that it was.
    has_ended = content or message.get("tool_calls") or message.get("invalid_tool_calls")
    return FinalTurn(THINK + reasoning + (END_THINK if has_ended else "") + content, content)


def _begun(prompt: Any) -> str:
    if isinstance(prompt, str):
        return found[0] if (found := _BEGUN.search(prompt)) else ""
    prefill = prefill_of(prompt) or {}
    reasoning = prefill.get("reasoning_content")  # which templates close, since it is the content that is continued
    return (THINK + reasoning + END_THINK if reasoning else "") + text_of(prefill.get("content"))
