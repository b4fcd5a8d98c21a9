"""Says what was derived from a template, and what each token of a sequence is for. It draws nothing."""

from collections.abc import Collection
from itertools import groupby
from typing import Literal, NamedTuple

from burnish.chat.dialect import Dialect
from burnish.chat.grammar import Grammar
from burnish.chat.thinking import find_mode
from burnish.sequence import Sequence

Kind = Literal["prompt", "trained", "stop", "bridge"]


class Span(NamedTuple):
    kind: Kind
    start: int
    end: int


def label_spans(sequence: Sequence, stop_tokens: Collection[int]) -> list[Span]:
    """Runs of tokens that cover the sequence. A bridge is whatever is not trained between two trained spans."""
    trained = sequence.trained.tolist()
    first, last = (int(sequence.at.min()), int(sequence.at.max())) if len(sequence.at) else (0, 0)

    def kind(position: int) -> Kind:
        if trained[position]:
            return "stop" if sequence.tokens[position] in stop_tokens else "trained"
        return "bridge" if first < position <= last else "prompt"

    runs = ((name, list(positions)) for name, positions in groupby(range(len(trained)), kind))
    return [Span(name, positions[0], positions[-1] + 1) for name, positions in runs]


def describe(grammar: Grammar) -> dict[str, str]:
    facts = {"messages": _describe_dialect(grammar.render.dialect, tools=grammar.call is not None)}
    if channel := grammar.channel:
        source = " (given)" if channel.given else " (the closer is assumed)" if channel.assumed else ""
        facts["reasoning markers"] = f"{channel.opening.strip()!r} and {channel.closer!r}{source}"
    if mode := find_mode(grammar.render, grammar.channel):
        facts["thinking mode"] = ", ".join(f"{k}={v}" for k, v in mode.items()) + " for conversations with reasoning"
    for name, ending in (("an answer ends with", grammar.text), ("a call ends with", grammar.call)):
        if ending:
            facts[name] = ending.stop + (f" ({ending.history} in history)" if ending.history else "")
    if dates := grammar.render.template.dates():
        facts["date"] = ", ".join(dates)
    return facts


def _describe_dialect(dialect: Dialect, *, tools: bool) -> str:
    facts = ["content as a list of parts" if "user" in dialect.parts else "content as a string"]
    if not dialect.system:
        facts.append("system text before the first user message")
    if dialect.reasoning:
        facts.append("reasoning as a part" if dialect.reasoning == "part" else f"reasoning in {dialect.reasoning}")
    if tools:
        facts.append("arguments as a JSON string" if dialect.json_arguments else "arguments as a mapping")
    return ", ".join(facts)
