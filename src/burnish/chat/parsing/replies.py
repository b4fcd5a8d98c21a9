"""Decodes what a model wrote, holds the parsed reply, and parses with a `response_template` where there is one."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from burnish.chat.messages import REASONING_KEYS, Tools, escape_all, read_messages
from burnish.chat.probes import TAG
from burnish.chat.vocabulary import Vocabulary

# A noncharacter, which Unicode reserves for internal use. Inside a spelt-out marker it keeps any pattern from matching.
_BREAK = "\ufdd0"


@dataclass
class Reply:
    """A sampled turn, parsed into its content, reasoning and tool calls."""

    content: str = ""
    reasoning: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)  # in transformers' form
    malformed: list[dict[str, str]] = field(default_factory=list)  # the "text" and "error" of each unreadable call

    @property
    def message(self) -> dict[str, Any]:
        """The reply in transformers' form, without the fields that are empty, except its content."""
        optional = {REASONING_KEYS[0]: self.reasoning, "tool_calls": self.calls, "invalid_tool_calls": self.malformed}
        return {"role": "assistant", "content": self.content} | {key: v for key, v in optional.items() if v}

    def add_call(self, name: str, arguments: dict[str, Any], identity: str | None = None) -> None:
        call = {"type": "function", "function": {"name": name, "arguments": arguments}}
        self.calls.append(call if identity is None else call | {"id": identity})

    def restored(self) -> "Reply":
        """Return the reply with the markers that the model spelt out made whole again."""
        return Reply(**{name: escape_all(value, _restore) for name, value in vars(self).items()})


class ReplyDecoder:
    """Turns ids into text for matching. Tags that the vocabulary has a token for count only as that token."""

    def __init__(self, vocabulary: Vocabulary, stops: Collection[int]) -> None:
        self.vocabulary, self._stops = vocabulary, stops
        self._markers = {i: m for m, i in vocabulary.markers.items() if m in vocabulary.control or TAG.fullmatch(m)}
        self._control = set(vocabulary.control.values())

    def turn(self, ids: list[int]) -> tuple[str, str]:
        """Return the text before the first stop, and that stop, which is empty if the turn is cut off."""
        end = next((i for i, token in enumerate(ids) if token in self._stops), len(ids))
        return self.text(ids[:end]), self.text(ids[end : end + 1])

    def tail(self, ids: list[int]) -> str:
        """Return the text from the last control token on, which no message of the history can reach into."""
        return self.text(ids[next((i for i in reversed(range(len(ids))) if ids[i] in self._control), 0) :])

    def text(self, ids: list[int]) -> str:
        pieces = []
        for start, end in pairwise([0, *(i for i, token in enumerate(ids) if token in self._markers), len(ids)]):
            if start < end:
                # Decoded behind its marker, a run keeps the leading space that some tokenizers would drop.
                marker, run = self._markers.get(ids[start], ""), ids[start:end]
                text = self.vocabulary.tokenizer.decode(run, clean_up_tokenization_spaces=False)
                pieces += [marker, self._break_spelt_markers(text.removeprefix(marker))]
        return "".join(pieces)

    def control_in(self, text: str) -> str | None:
        """Return the first control token of a decoded text that was written as its id."""
        return next((m[0] for m in self.vocabulary.find_markers(text) if m[0] in self.vocabulary.control), None)

    def _break_spelt_markers(self, text: str) -> str:
        spelt = [m for m in self.vocabulary.find_markers(text) if self.vocabulary.markers[m[0]] in self._markers]
        return _BREAK.join(text[a:b] for a, b in pairwise([0, *(m.start() + 1 for m in spelt), len(text)]))


def match_template(spec: Mapping[str, Any], text: str, *, stop: str, prompt: str, tools: Tools) -> Reply:
    """Parse `text` with a description in transformers' format, which comes with a model or from the user.

    `stop` is the token that ended it, if one did, which a template may use as a delimiter.
    """
    try:
        from transformers.utils.chat_parsing import parse_response

        parsed = parse_response(text + stop, dict(spec), prefix=prompt, tools=tools)
        (message,) = read_messages([{"content": "", **parsed, "role": "assistant"}], str)
    except Exception as error:  # The template is a program of patterns and transforms, and can fail in any way.
        return Reply(malformed=[{"text": text, "error": f"The response template cannot read it: {error}"}])
    reply = Reply(message.content.removesuffix(stop), message.reasoning.removesuffix(stop))
    for call, written in zip(message.calls, parsed.get("tool_calls") or (), strict=False):
        reply.add_call(call.name, call.arguments, call.id if "id" in written else None)
    if reply.calls and not stop:  # Transformers closes whatever is open, so the last call may lack arguments.
        reply.calls.pop()
        reply.malformed.append({"text": text, "error": "The turn is cut off, so its last call may be incomplete."})
    return reply


def _restore(text: str) -> str:
    return text.replace(_BREAK, "")
