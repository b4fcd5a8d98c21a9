"""Chooses the parser for sampled ids, and trusts it only once it has read back what the template writes.

It prefers the user's `response_template`, then the model's own, then the turn graph found by probing.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from burnish.chat.grammar import Grammar
from burnish.chat.messages import Call, Message, Tools, call_id, read_tools
from burnish.chat.parsing.arguments import parameters_of
from burnish.chat.parsing.matching import Matcher
from burnish.chat.parsing.replies import Reply, ReplyDecoder, match_template
from burnish.chat.parsing.turn_graph import cut, cutters, find_turn_graph
from burnish.chat.probes import TAG, USER
from burnish.errors import InputError
from burnish.runtime.logs import log

PARSING, TOOL_PARSING = "parsing", "tool parsing"

_THOUGHT, _TEXT = "Ponder it,\nthen answer.", 'Behold:\n"42", or so.'
_ARGUMENTS = {
    "code": "print('a\\n')\n\t\"é\"",
    "count": 3,
    "deep": {"a": [1.5, "b", False]},
    "on": True,
    "zip": "10115",
}
_TYPES = {"code": "string", "count": "integer", "deep": "object", "on": "boolean", "zip": "string"}
_PROPERTIES = {key: {"type": kind} for key, kind in _TYPES.items()}
_CALLS = (
    Call("run_it", _ARGUMENTS, call_id(7, 0)),
    Call("wait", {}, call_id(7, 1)),
    Call("step_back", {"count": -1}, call_id(7, 2)),
)
_TOOLS = [{"function": {"name": call.name, "parameters": {"properties": _PROPERTIES}}} for call in _CALLS]


class Parser:
    """Turns sampled ids into a message. `refusals` says why PARSING or TOOL_PARSING failed its round trip."""

    def __init__(self, grammar: Grammar, decoder: ReplyDecoder, response_template: Mapping[str, Any] | None) -> None:
        self._grammar, self._decoder, self._vocabulary = grammar, decoder, decoder.vocabulary
        self._prompt = self._vocabulary.encode(grammar.render.probe(USER, prompt=True))
        self._reader: Matcher | Mapping[str, Any]
        if spec := response_template or getattr(self._vocabulary.tokenizer, "response_template", None):
            self._reader = spec
            self.refusals = self._check("The response_template", "Correct it, or leave it out.")
            if response_template or not self.refusals:
                return
            log.info("The model's response_template misreads its chat template, so the parser is inferred instead.")
        self._reader = Matcher(find_turn_graph(grammar), self._decoder)
        self.refusals = self._check("The parser inferred from the chat template", "Give a response_template.")

    def parse(self, tokens: ArrayLike, tools: Any = None, prompt: ArrayLike | None = None) -> dict[str, Any]:
        schemas = read_tools(tools, str)
        if refusal := self.refusals.get(PARSING) or (schemas and self.refusals.get(TOOL_PARSING)):
            raise InputError(refusal)
        reply = self._read(self._ids(tokens), schemas, self._prompt if prompt is None else self._ids(prompt))
        if refusal := self.refusals.get(TOOL_PARSING):
            reply.malformed += [{"text": json.dumps(call), "error": refusal} for call in reply.calls]
            reply.calls = []
        return reply.message

    def _ids(self, tokens: ArrayLike) -> list[int]:
        ids = np.asarray(tokens)
        if ids.ndim != 1 or (ids.size and (ids.dtype.kind not in "iu" or ids.min() < 0)):
            raise InputError("Parsing takes one flat list of token ids, not text or a batch.")
        return ids.tolist()

    def _read(self, ids: list[int], tools: Tools, prompt: list[int]) -> Reply:
        text, stop = self._decoder.turn(ids)
        if isinstance(self._reader, Matcher):
            return self._reader.match(text, opened=self._opened(prompt), parameters=parameters_of(tools)).restored()
        return match_template(self._reader, text, stop=stop, prompt=self._decoder.text(prompt), tools=tools).restored()

    def _opened(self, prompt: list[int]) -> str | None:
        """Return the opening of a reasoning block that the prompt leaves open, be it empty or begun."""
        if channel := self._grammar.channel:
            _, found, begun = self._decoder.tail(prompt).rpartition(channel.opening.strip())
            if found and channel.closer not in begun and not TAG.search(begun):
                return "" if begun else channel.opening
        return None

    def _check(self, reader: str, remedy: str) -> dict[str, str]:
        refusals, renders_calls = dict[str, str](), False
        for message, prompt, completion in self._samples():
            ids = self._vocabulary.encode(prompt)
            reply = self._read(self._vocabulary.encode_after(prompt, ids, completion), _TOOLS, ids)
            calls = [call for call in message.calls if call.name in completion]  # Some templates keep only the first.
            renders_calls |= bool(calls)
            if not _agrees(reply, message, calls, completion):
                fault = f"{reader} reads {completion!r} as {reply.message}. {remedy}"
                refusals.setdefault(TOOL_PARSING if message.calls else PARSING, fault)
        if not renders_calls:
            refusals[TOOL_PARSING] = (
                "The chat template does not write tool calls, so they cannot be parsed. "
                "Set chat_template_path to a template that does."
            )
        return dict.fromkeys((PARSING, TOOL_PARSING), refusals[PARSING]) if PARSING in refusals else refusals

    def _samples(self) -> Iterator[tuple[Message, str, str]]:
        """Yield messages unlike the probes, each with the prompt and the completion that the template gives it."""
        for thinks, cutter in cutters(self._grammar).items():
            for content, calls in ((_TEXT, ()), ("", _CALLS[:1]), (_TEXT, _CALLS[1:2]), (_TEXT, _CALLS), ("", _CALLS)):
                message = Message("assistant", content, _THOUGHT * thinks, calls)
                if turn := cut(cutter, message):
                    yield message, turn.prompt, turn.completion


def _agrees(reply: Reply, message: Message, calls: list[Call], completion: str) -> bool:
    """Return whether `reply` is all that was rendered of `message`. Text beside a call may come as reasoning."""
    content, reasoning = (text if text[:6] in completion else "" for text in (message.content, message.reasoning))
    read = (reply.content, reply.reasoning)
    as_reasoning = bool(calls) and not reasoning and read == ("", content)
    functions = [{"name": call.name, "arguments": call.arguments} for call in calls]
    # As JSON, 1 differs from 1.0 and from true.
    wanted, found = (json.dumps(f, sort_keys=True) for f in (functions, [call["function"] for call in reply.calls]))
    return (read == (content, reasoning) or as_reasoning) and wanted == found and not reply.malformed
