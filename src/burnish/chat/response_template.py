"""What a tokenizer can carry about parsing: a `response_template`, or the chat template to infer a parser from."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedTokenizerBase

from burnish.chat.messages import Tools, read_messages
from burnish.chat.replies import Malformed, Reply
from burnish.errors import InputError

_STORED, _VERSION = "response_parser", 1


def tokenizer_of(processing_class: Any) -> Any:
    return processing_class if isinstance(processing_class, PreTrainedTokenizerBase) else processing_class.tokenizer


def store_template(processing_class: Any) -> None:
    """Note the chat template among the tokenizer's settings, which are plain data and are saved along with it."""
    stored = {"version": _VERSION, "chat_template": processing_class.chat_template}
    tokenizer_of(processing_class).init_kwargs[_STORED] = stored


def stored_template(processing_class: Any) -> str | dict[str, str] | None:
    stored = tokenizer_of(processing_class).init_kwargs.get(_STORED)
    if stored and stored.get("version") != _VERSION:
        raise InputError(f"The tokenizer's {_STORED} has an unknown version. Call add_response_schema on it again.")
    return stored["chat_template"] if stored else None


@dataclass(frozen=True)
class ResponseTemplate:
    """A description of replies in transformers' format, which a model may ship or a user may give."""

    spec: Mapping[str, Any]

    def match(self, text: str, *, stop: str, prompt: str, tools: Tools) -> Reply:
        """`stop` is the token that ended `text`, if one did. A template may use it as a delimiter."""
        try:
            from transformers.utils.chat_parsing import parse_response

            parsed = parse_response(text + stop, dict(self.spec), prefix=prompt, tools=tools)
            (message,) = read_messages([{"content": "", **parsed, "role": "assistant"}], str)
        except Exception as error:  # The template is a program of patterns and transforms, and can fail in any way.
            return Reply(malformed=[Malformed(text, f"The response template cannot read it: {error}")])
        reply = Reply(message.content.removesuffix(stop), message.reasoning.removesuffix(stop))
        for call, written in zip(message.calls, parsed.get("tool_calls") or (), strict=False):
            reply.add_call(call.name, call.arguments, call.id if "id" in written else None)
        if reply.calls and not stop:  # Transformers closes whatever is open, so the last call may lack arguments.
            reply.calls.pop()
            reply.malformed.append(Malformed(text, "The turn is cut off, so its last call may be incomplete."))
        return reply
