"""Infers how a template writes an assistant turn, as a graph whose nodes are fields and whose edges are literal text.

Each combination of reasoning, text and calls is rendered with sentinels. The sentinels become the nodes, and whatever
lies between two of them becomes an edge. XML parameters, Python calls and channels are all such graphs.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise, product
from typing import Any, Literal, NamedTuple

from burnish.chat import probes
from burnish.chat.grammar import Grammar
from burnish.chat.messages import Call, Message, call_id
from burnish.chat.parsing.arguments import Mismatch, read_json
from burnish.chat.probes import TAG, USER, between, sentinel
from burnish.chat.thinking import ReasoningBlock, find_mode
from burnish.chat.turns import Turn, TurnCutter
from burnish.errors import InputError

START, THOUGHT, TEXT, END = OUTSIDE_CALLS = "start", "thought", "text", "end"
NAME, ID, KEY, STRING, LITERAL = "name", "id", "key", "value", "literal"
ARGUMENTS, CALL = "arguments", "call"  # JSON objects: the arguments alone, or together with the name

ATOM = re.compile(rf"{TAG.pattern}|\w+|\S")
"""The pieces of a literal, between which whitespace is free."""

_NUMBER = "9182736"
_FORMS = ("ssnns", "n", "")  # strings and numbers, so that a call ends on each, and on neither


@dataclass(frozen=True)
class Edge:
    source: str
    target: str
    literal: str
    begins_call: bool = False

    @property
    def atoms(self) -> tuple[str, ...]:
        return tuple(ATOM.findall(self.literal))


@dataclass(frozen=True)
class TurnGraph:
    """Every way in which a template writes an assistant turn, as fields joined by literal text."""

    edges: tuple[Edge, ...]
    keys: dict[str, str]  # under which keys a CALL holds its NAME, ARGUMENTS and ID
    escaping: Literal["backslash", "entity", None]  # in a STRING


class _Slot(NamedTuple):
    node: str
    start: int
    end: int
    call: int | None = None


def find_turn_graph(grammar: Grammar) -> TurnGraph:
    keys: dict[str, str] = {}
    paths = []
    for message, cutter in _probes(grammar):
        if turn := cut(cutter, message):
            text = cutter.stop.split(turn.completion)[0]
            first = THOUGHT if grammar.channel and grammar.channel.is_open(turn.prompt) else START
            paths.append(_path(first, text, _slots(text, message, keys)))
    # Where text is written just as reasoning is, reasoning wins. A printed None is a spelling that the template lacks.
    thoughts = {(edge.source, edge.atoms) for path in paths for edge in path if edge.target == THOUGHT and edge.atoms}
    edges = [
        edge
        for path in paths
        if not any("None" in e.atoms or (e.target == TEXT and (e.source, e.atoms) in thoughts) for e in path)
        for edge in path
    ]
    if grammar.channel:
        edges += _around_reasoning(edges, grammar.channel)
    edges += _around_calls(edges, grammar.channel)
    # Nothing tells where one free text ends and the next begins if no literal parts them, and a walk would not advance.
    edges = [e for e in edges if e.atoms or not {e.source, e.target} <= {THOUGHT, TEXT, STRING, LITERAL}]
    distinct = {(e.source, e.target, e.atoms, e.begins_call): e for e in sorted(edges, key=lambda e: len(e.literal))}
    return TurnGraph(tuple(distinct.values()), keys, _find_escaping(grammar.cutter(grammar.render)))


def cut(cutter: TurnCutter, message: Message) -> Turn | None:
    """Render `message` as the answer to one question. Returns None if the template cannot write it."""
    try:
        return cutter.cut([*probes.conversation([USER]), message], 1, probes.tools() if message.calls else None)
    except InputError:
        return None


def cutters(grammar: Grammar) -> dict[bool, TurnCutter]:
    """Return the cutter for turns without reasoning, and with it."""
    thinking = grammar.render.with_variables(find_mode(grammar.render, grammar.channel))
    return {False: grammar.cutter(grammar.render), True: grammar.cutter(thinking)}


def _probes(grammar: Grammar) -> Iterator[tuple[Message, TurnCutter]]:
    cutter = cutters(grammar)
    calls = [tuple(_call(n, form) for n in range(count)) for count, form in product((1, 2), _FORMS)]
    for thinks, speaks, made in product((False, True), (False, True), [(), *calls]):
        content, reasoning = sentinel("text", 1) * speaks, sentinel("thought", 1) * thinks
        if content or made:
            yield Message("assistant", content, reasoning, made), cutter[thinks]
    # Some templates frame even an empty text, where a model may go straight to its call.
    yield Message("assistant", calls=calls[0]), grammar.cutter(grammar.render.with_dialect(empty="null"))


def _call(n: int, form: str) -> Call:
    arguments = {
        f"{sentinel(KEY, 1, n)}{i}": sentinel(STRING, 1, n) if kind == "s" else int(f"{_NUMBER}{n}")
        for i, kind in enumerate(form)
    }
    return Call(sentinel(NAME, 1, n), arguments, call_id(1, n))


def _slots(text: str, message: Message, keys: dict[str, str]) -> list[_Slot]:
    """Find the fields of `message` in its render. `keys` is filled in from any call written as one object."""
    slots: list[_Slot] = []
    salt, identity = probes.SALT, call_id(1, 0)[:-1]
    for match in re.finditer(rf"{salt}1([a-z]+)(\d){salt}\d?|({_NUMBER}|{identity})(\d)|\{{", text):
        if slots and match.start() < slots[-1].end:
            continue
        if match[0] != "{":
            node = match[1] or (LITERAL if match[3] == _NUMBER else ID)
            slots.append(_Slot(node, *match.span(), None if node in OUTSIDE_CALLS else int(match[2] or match[4])))
            continue
        with suppress(Mismatch):
            value, end = read_json(text, match.start())
            for n, call in enumerate(message.calls):
                fields = {NAME: call.name, ARGUMENTS: call.arguments, ID: call.id}
                found = {node: key for node, part in fields.items() for key in value if _holds(value[key], part)}
                if NAME in found and ARGUMENTS in found:
                    keys |= found
                    slots.append(_Slot(CALL, match.start(), end, n))
                elif value == call.arguments and slots and slots[-1].call == n and (value or ARGUMENTS in keys):
                    keys.setdefault(ARGUMENTS, "")  # From here on, `{}` is known to be JSON and not punctuation.
                    slots.append(_Slot(ARGUMENTS, match.start(), end, n))
    return slots


def _holds(value: Any, part: Any) -> bool:
    """Return whether `value` is `part`, or `part` as a JSON string."""
    with suppress(TypeError, ValueError):
        return part == value or part == json.loads(value)
    return False


def _path(first: str, text: str, slots: list[_Slot]) -> list[Edge]:
    """Return the edges between consecutive slots. A name or key that a closing tag repeats is a node of its own."""
    words = [text[slot.start : slot.end] for slot in slots]
    slots = [
        slot._replace(node=slot.node + "'" * words[:i].count(words[i])) if slot.node in (NAME, KEY) else slot
        for i, slot in enumerate(slots)
    ]
    return [
        Edge(a.node, b.node, text[a.end : b.start], b.call not in (None, a.call))
        for a, b in pairwise([_Slot(first, 0, 0), *slots, _Slot(END, len(text), len(text))])
    ]


def _around_reasoning(edges: list[Edge], channel: ReasoningBlock) -> list[Edge]:
    """Return the edges by which a model opens, closes or skips a block, even if the template never shows them."""
    seen = {(edge.source, edge.target) for edge in edges}
    block = [Edge(START, THOUGHT, channel.opening), Edge(THOUGHT, TEXT, channel.closing)]
    added = [edge for edge in block if (edge.source, edge.target) not in seen]
    return added + [
        replace(edge, source=START, literal=edge.literal.partition(channel.closer)[2])
        for edge in edges + added
        if edge.source == THOUGHT and channel.closer in edge.literal
    ]


def _around_calls(edges: list[Edge], channel: ReasoningBlock | None) -> list[Edge]:
    """Return the edges for text before a call that starts with a tag, and after one that ends with a tag."""
    unframed = any((e.source, e.target, e.atoms) == (START, TEXT, ()) for e in edges)
    before = [e for e in edges if unframed and e.source == START and e.begins_call and TAG.match(e.literal.lstrip())]
    before = [edge for edge in before if not (channel and channel.closer in edge.literal)]  # Reasoning comes first.
    after = [e for e in edges if e.source not in OUTSIDE_CALLS and e.target == END and e.atoms]
    return [replace(edge, source=TEXT) for edge in before] + [
        replace(edge, target=START, literal=edge.literal + "\n") for edge in after if TAG.fullmatch(edge.atoms[-1])
    ]


def _find_escaping(cutter: TurnCutter) -> Literal["backslash", "entity", None]:
    first, last = sentinel(STRING, 1, 0), sentinel(STRING, 1, 1)
    call = Call(sentinel(NAME, 1), {sentinel(KEY, 1): f"{first}\\\n&{last}"}, call_id(1, 0))
    turn = cut(cutter, Message("assistant", calls=(call,)))
    written = between(turn.completion, first, last) if turn else ""
    return "backslash" if written.startswith("\\\\") else "entity" if "&amp;" in written else None
