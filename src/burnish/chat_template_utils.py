"""TRL's helpers for chat templates, as thin wrappers over `Chat`."""

import copy
import json
from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar

from burnish.chat import Chat
from burnish.chat.loading import tokenizer_of
from burnish.chat.parsing.replies import store_template, stored_template
from burnish.errors import InputError

__all__ = ["add_response_schema", "get_training_chat_template", "is_chat_template_prefix_preserving", "parse_response"]

T = TypeVar("T")


def parse_response(
    tokenizer: Any,
    ids: list[int],
    prefix: list[int],
    tools: list[dict[str, Any] | Callable[..., Any]] | None = None,
) -> dict[str, Any]:
    """Return the message that `ids` spell after the prompt `prefix`, as `Chat.parse` gives it."""
    template = stored_template(tokenizer) or tokenizer.chat_template
    tokenizer = tokenizer_of(tokenizer)
    settings = [template, len(tokenizer), tokenizer.eos_token, getattr(tokenizer, "response_template", None)]
    return _chat(tokenizer, json.dumps(settings)).parse(ids, tools=tools, prompt=prefix)


def add_response_schema(processing_class: T) -> T:
    """Have `parse_response` follow the template of this tokenizer or processor, or raise why it cannot."""
    _require(processing_class, "parsing")
    store_template(processing_class)
    return processing_class


def is_chat_template_prefix_preserving(processing_class: Any) -> bool:
    """Return whether a tool result, or without tools a user message, leaves the text before it unchanged."""
    chat = _require(processing_class, "chat")
    question = {"role": "user", "content": "What is the time?"}
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "clock", "arguments": {"zone": "UTC"}}}]}

    def preserves(turn: dict[str, Any], following: dict[str, Any]) -> bool:
        before, after = chat.transcript([question, turn]), chat.prompt([question, turn, following])
        return chat.decode(after.tokens, verbatim=True).startswith(chat.decode(before.tokens, verbatim=True))

    try:
        return preserves(call, {"role": "tool", "content": "12:00"})
    except InputError:
        return preserves({"role": "assistant", "content": "Noon."}, question)


def get_training_chat_template(
    processing_class: Any = None, tokenizer: Any = None, require_prefix_preservation: bool = True
) -> str | None:
    """Return None, since a template that `Chat` serves needs no patch. For any other, raise the refusal.

    Bridges never render a sampled turn again, so training does not depend on `require_prefix_preservation`.
    """
    if (processing_class is None) == (tokenizer is None):
        raise InputError("Give a tokenizer or processor, either as processing_class or as tokenizer.")
    _require(tokenizer if processing_class is None else processing_class, "chat")
    return None


def _require(processing_class: Any, capability: str) -> Chat:
    chat = Chat(processing_class)
    if refusal := chat.refusals.get(capability):
        raise InputError(refusal)
    return chat


@lru_cache(maxsize=4)
def _chat(tokenizer: Any, settings: str) -> Chat:
    """Return the `Chat` for a tokenizer and `settings`, built on a copy so that the tokenizer keeps its template."""
    return Chat(copy.copy(tokenizer), chat_template=json.loads(settings)[0])
