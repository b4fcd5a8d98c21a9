"""Walks a model's text along a turn graph. It never backtracks, so the time is linear, and it never raises.

Of the edges that fit, the longest is taken. Free text and strings run to the first place where an edge fits.
"""

import html
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from burnish.chat.parsing.arguments import Mismatch, Parameters, read_json, read_literal, skip_space, typed, unescape
from burnish.chat.parsing.replies import Reply, ReplyDecoder
from burnish.chat.parsing.turn_graph import (
    ARGUMENTS,
    CALL,
    END,
    ID,
    KEY,
    LITERAL,
    NAME,
    OUTSIDE_CALLS,
    START,
    STRING,
    TEXT,
    THOUGHT,
    Edge,
    TurnGraph,
)
from burnish.chat.probes import TAG, shared_length

MAX_MALFORMED = 16  # The last one takes the rest of the text, since each may cost a pass over it.

_WORDS = {NAME: r"[\w.:/-]{1,128}", ID: r"[\w.:-]{1,128}", KEY: r"[\w$@][\w$@. -]{0,127}(?<! )"}
_CLOSING_KEY = f"{KEY}'"
_ON_A_TIE = {END: 1, TEXT: -1, START: -1}  # Anything can be text, so that is the last resort.
_UNLIKE = "It is cut off, or is not written as the chat template writes a tool call."

Step = tuple[Edge, int]
"""An edge that was taken, and the position after it."""


@dataclass
class _PartialCall:
    """A call that is being read."""

    words: dict[str, str] = field(default_factory=dict)  # its NAME, its ID and the current KEY
    arguments: dict[str, Any] = field(default_factory=dict)


class Matcher:
    """Parses replies with the turn graph that was inferred from a template."""

    def __init__(self, graph: TurnGraph, decoder: ReplyDecoder) -> None:
        self._graph, self._decoder = graph, decoder
        self._leaving = {edge.source: [e for e in graph.edges if e.source == edge.source] for edge in graph.edges}
        self._patterns = {edge: re.compile(self._pattern(edge)) for edge in graph.edges}
        self._words = {
            node: re.compile(f"{word}(?=\\s*+(?:{_any(map(self._pattern, edges))}))")
            for node, edges in self._leaving.items()
            if (word := _WORDS.get(node.rstrip("'")))
        }
        opening = {to: {e.atoms for e in self._leaving.get(KEY, ()) if e.target == to} for to in (STRING, LITERAL)}
        self._quoted = opening[STRING] != opening[LITERAL]
        marks = [atoms[-1] for atoms in opening[STRING] if atoms and self._quoted and TAG.fullmatch(atoms[-1])]
        self._quote = marks[0] if marks else ""

        entries = [edge for edge in graph.edges if edge.begins_call]
        in_calls = [e for e in graph.edges if e.begins_call or e.source not in OUTSIDE_CALLS]
        own = _tags(in_calls) - _tags(edge for edge in graph.edges if edge not in in_calls)
        openers = {tag for e in entries if e.source in OUTSIDE_CALLS for tag in [a for a in e.atoms if a in own][:1]}
        self._call_tags = openers | set(filter(decoder.control_in, own))  # In text, these are an attempt at a call.
        self._opener = re.compile(_any(map(re.escape, openers)))
        self._frames = {e.atoms[0] for e in self._leaving.get(START, ()) if e.atoms} & _tags(graph.edges) - own
        self._entry = re.compile(_any(self._pattern(edge) for edge in entries if edge.source == TEXT))
        self._exits = {node: re.compile(_any(self._exit_patterns(node))) for node in (THOUGHT, TEXT, STRING)}

    def match(self, text: str, *, opened: str | None, parameters: Parameters) -> Reply:
        """Parse `text`. If the prompt left a reasoning block open, `opened` is the literal that precedes `text`."""
        reply = Reply()
        edge, at, began = Edge(START, START if opened is None else THOUGHT, opened or ""), 0, 0
        while edge.target != END:
            try:
                if edge.target in OUTSIDE_CALLS:
                    began, step = self._read_outside(text, edge, at, reply)
                    if step is None:
                        raise Mismatch(_UNLIKE, began)
                    edge, at = step
                else:
                    began, (edge, at) = self._read_call(text, (edge, at), parameters, reply)
            except Mismatch as error:
                room = len(reply.malformed) + 1 < MAX_MALFORMED
                entry = self._entry.search(text, max(error.at, skip_space(text, began) + 1)) if room else None
                at = entry.start() if entry else len(text)
                reply.malformed.append({"text": text[began:at].strip(), "error": str(error)})
                edge = Edge(TEXT, TEXT if entry else END, "")
        return reply

    def _read_outside(self, text: str, came: Edge, start: int, reply: Reply) -> tuple[int, Step | None]:
        """Read reasoning or text. Gives where it ends, and the next step, or None if a call goes wrong there."""
        if came.target == START:
            return start, self._from_start(text, start)
        node, end = came.target, len(text)
        step: Step | None = self._step(node, text, end) or (Edge(node, END, ""), end)
        for found in self._exits[node].finditer(text, start):
            taken = self._step(node, text, found.start()) or self._cut_off(node, text, found.start())
            if taken or node == THOUGHT or found[0] in self._call_tags or self._decoder.control_in(found[0]):
                end, step = found.start(), taken
                break
        if (piece := _trim(text[start:end], came, step[0] if step else came)).strip():
            if node == TEXT:
                reply.content = f"{reply.content}\n{piece}" if reply.content else piece
            else:
                reply.reasoning = f"{reply.reasoning}\n{piece}" if reply.reasoning else piece
        return end, step

    def _from_start(self, text: str, at: int) -> Step | None:
        step, tag = self._step(START, text, at), TAG.match(text, skip_space(text, at))
        if (tag or not step) and (cut_off := self._cut_off(START, text, at)):
            return cut_off
        # A model that ignores the frame around an answer has still answered.
        framed = step or tag or any(text.find(frame, at) >= 0 for frame in self._frames)
        return step if framed else (Edge(START, TEXT, ""), at)

    def _read_call(self, text: str, step: Step, parameters: Parameters, reply: Reply) -> tuple[int, Step]:
        """Read a call into `reply`. Return where any next call begins, and the step that leaves this one."""
        call = _PartialCall()
        while True:
            came, at = step
            node, schemas = came.target, parameters.get(call.words.get(NAME, ""), {})
            if node in self._words:
                end = self._read_word(node, text, at, call)
            elif node in (CALL, ARGUMENTS):
                end = self._read_object(node, text, at, call)
            elif node == LITERAL and self._quoted:
                call.arguments[call.words[KEY]], end = read_literal(text, at, self._quote)
            else:
                node, key = STRING, call.words.get(KEY, "")
                value, end = self._read_string(text, came, at, key, schemas)
                call.arguments[key] = value if self._quoted else typed(value, schemas.get(key))
            if (taken := self._step(node, text, end)) is None:
                raise Mismatch(_UNLIKE, end)
            step = taken
            if step[0].begins_call or step[0].target in OUTSIDE_CALLS:
                if NAME not in call.words:
                    raise Mismatch("It names no tool.", end)
                reply.add_call(call.words[NAME], call.arguments, call.words.get(ID))
                opener = self._opener.search(text, end, step[1])  # past the text that closes this call
                return opener.start() if opener else step[1], step

    def _read_word(self, node: str, text: str, at: int, call: _PartialCall) -> int:
        if not (word := self._words[node].match(text, skip_space(text, at))):
            raise Mismatch(_UNLIKE, at)
        kind = node.rstrip("'")
        if node == KEY and word[0] in call.arguments:
            raise Mismatch(f"It gives the argument {word[0]!r} twice.", at)
        if node != KEY and call.words.get(kind, word[0]) != word[0]:
            raise Mismatch(f"It names both {call.words[kind]!r} and {word[0]!r}.", at)
        call.words[kind] = word[0]
        return word.end()

    def _read_object(self, node: str, text: str, at: int, call: _PartialCall) -> int:
        arguments, end = read_json(text, at)
        if node == CALL:
            keys, whole = self._graph.keys, arguments
            name, arguments, identity = (whole.get(keys.get(kind)) for kind in (NAME, ARGUMENTS, ID))
            if not isinstance(name, str) or not name or call.words.setdefault(NAME, name) != name:
                raise Mismatch(f"It needs one tool's name under {keys[NAME]!r}.", end)
            if isinstance(identity, str):
                call.words[ID] = identity
            if isinstance(arguments, str):
                try:
                    decoded, length = read_json(arguments, 0)
                except Mismatch as error:
                    raise Mismatch(str(error), end) from None
                arguments = None if arguments[length:].strip() else decoded
            if not isinstance(arguments, dict):
                raise Mismatch(f"It needs a JSON object under {keys[ARGUMENTS]!r}.", end)
        call.arguments = arguments
        return end

    def _read_string(self, text: str, came: Edge, at: int, key: str, schemas: Any) -> tuple[str, int]:
        escaping = self._graph.escaping
        exits = (m for m in self._exits[STRING].finditer(text, at) if m.lastgroup != "escape")
        found = next((m for m in exits if not self._closes_another(text, m.start(), key)), None)
        if found is None or (step := self._step(STRING, text, found.start())) is None:
            raise Mismatch("A value is cut off, or is not closed as the chat template closes one.", at)
        edge, value = step[0], _trim(text[at : found.start()], came, step[0])
        if control := self._decoder.control_in(value):
            raise Mismatch(f"A value holds the token {control}.", at)
        if not escaping and edge.target == KEY and edge.atoms and edge.atoms[0] in value:
            following = self._words[KEY].match(text, skip_space(text, step[1]))
            if following and following[0] not in schemas:
                raise Mismatch(f"It is ambiguous: {following[0]!r} may be an argument, or part of the one before.", at)
        value = unescape(value) if escaping == "backslash" else html.unescape(value) if escaping else value
        return value, found.start()

    def _closes_another(self, text: str, at: int, key: str) -> bool:
        """Return whether the closing tag at `at` repeats another key than `key`, and so is part of the value."""
        if _CLOSING_KEY not in self._words or not (step := self._step(STRING, text, at)):
            return False
        word = self._words[_CLOSING_KEY].match(text, skip_space(text, step[1]))
        return step[0].target == _CLOSING_KEY and (word is None or word[0] != key)

    def _step(self, node: str, text: str, at: int) -> Step | None:
        start = skip_space(text, at)
        fits = [
            (edge, m.end()) for edge in self._leaving.get(node, ()) if (m := self._patterns[edge].match(text, start))
        ]
        # An edge without text leaves the whitespace to the field that follows.
        steps = [(edge, end if end > start else at) for edge, end in fits]
        return max(steps, key=lambda step: (step[1], _ON_A_TIE.get(step[0].target, 0)), default=None)

    def _cut_off(self, node: str, text: str, at: int) -> Step | None:
        """Return a step to the end, if the text ends partway through a literal that does not lead to a call."""
        literals = ["".join(edge.atoms) for edge in self._leaving.get(node, ()) if not edge.begins_call]
        if len(text) - at <= 1024 and any(literal.startswith("".join(text[at:].split())) for literal in literals):
            return Edge(node, END, ""), len(text)
        return None

    def _pattern(self, edge: Edge, *, look_past_word: bool = True) -> str:
        """Return the edge's literal, provided that what follows can start its target."""
        literal = r"\s*+".join(map(re.escape, edge.atoms))
        if edge.target == END:
            return rf"{literal}\s*+\Z"
        lookahead = r"\{" if edge.target in (CALL, ARGUMENTS) else ""
        if edge.target == CALL and edge.source in OUTSIDE_CALLS and not TAG.search(edge.literal):
            # With no marker, only its keys tell a call from an answer in JSON.
            name, arguments = (re.escape(f'"{self._graph.keys[kind]}"') for kind in (NAME, ARGUMENTS))
            lookahead += rf'\s*+(?:{name}\s*+:\s*+"[^"]{{1,128}}"\s*+,\s*+)?{arguments}\s*+:'
        if look_past_word and (word := _WORDS.get(edge.target.rstrip("'"))):
            after = (self._pattern(e, look_past_word=False) for e in self._leaving[edge.target])
            lookahead = rf"{word}\s*+(?:{_any(after)})"
        gap = r"\s*+" if literal else ""
        return f"{literal}(?={gap}{lookahead})" if lookahead else literal

    def _exit_patterns(self, node: str) -> Iterable[str]:
        """Return what may end a run of free text. The first of them is tried first."""
        edges = [edge for edge in self._leaving.get(node, ()) if edge.atoms or edge.begins_call]
        if node != STRING:
            firsts = [(edge, TAG.match(edge.literal.lstrip())) for edge in edges]
            tags = {tag[0] for _, tag in firsts if tag} | (self._call_tags if node == TEXT else set())
            return [*map(re.escape, tags), *(self._pattern(edge) for edge, tag in firsts if not tag)]
        if self._graph.escaping == "backslash" and self._quoted:
            return [r"(?P<escape>\\.)", *(re.escape(edge.atoms[0]) for edge in edges if edge.atoms)]
        # A value that runs into another call was never closed.
        return [*map(self._pattern, edges), self._opener.pattern]


def _any(patterns: Iterable[str]) -> str:
    return "|".join(dict.fromkeys(patterns)) or "(?!)"


def _tags(edges: Iterable[Edge]) -> set[str]:
    return {atom for edge in edges for atom in edge.atoms if TAG.fullmatch(atom)}


def _trim(text: str, before: Edge, after: Edge) -> str:
    """Strip from `text` the whitespace that the template itself puts at its ends."""
    lead = before.literal[len(before.literal.rstrip()) :]
    tail = after.literal[: len(after.literal) - len(after.literal.lstrip())]
    text = text[shared_length(text, lead) :]
    return text[: len(text) - shared_length(text[::-1], tail[::-1])]
