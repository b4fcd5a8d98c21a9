"""Parses with a `response_template`, which a model may ship or a user may give. Transformers does the matching."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from burnish.chat.messages import Tools, read_messages
from burnish.chat.replies import Malformed, Reply


@dataclass(frozen=True)
class ResponseTemplate:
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
