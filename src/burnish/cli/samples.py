"""Draws the data report and some sequences. Each span's kind is named in a margin, which no row's text can imitate."""

from collections.abc import Iterable, Iterator

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from burnish.chat import Chat
from burnish.chat.display import label_spans, span_text
from burnish.data import Examples, Rows
from burnish.runtime.redaction import without_secrets
from burnish.runtime.terminal import printable, visible
from burnish.sequence import Sequence

_STYLES = {"prompt": "dim", "trained": "green", "stop": "bold red", "bridge": "yellow"}
_LEGEND = {
    "prompt": "only read",
    "trained": "in the loss",
    "stop": "trained, ends a turn",
    "bridge": "read, between turns",
}
_END_CHARACTERS = 300  # shown at each end of a long span


def show_samples(
    examples: Examples, chosen: Iterable[int], rows: Rows, chat: Chat, *, sides: tuple[str, ...], whole: bool
) -> Iterator[str]:
    """The text for stdout, in colour if that is a terminal. Unless `whole`, long spans lose their middle."""
    console = Console(highlight=False, markup=False, emoji=False)

    def drawn(thing: RenderableType, *, wrap: bool = True) -> str:
        with console.capture() as capture:
            console.print(thing, soft_wrap=not wrap)
        return "".join(line.rstrip(" ") + "\n" for line in capture.get().splitlines())

    yield drawn(Text("\n".join(map(printable, _header(examples, chat)))), wrap=False)
    legend = (Text.assemble((kind, _STYLES[kind]), f": {meaning}") for kind, meaning in _LEGEND.items())
    yield "\n" + drawn(Text("; ").join(legend), wrap=False)
    numbers = examples.row_numbers
    for index in chosen:
        unit = examples[index]
        for position, sequence in enumerate(unit):
            part = sides[position] if sides else f"sequence {position + 1} of {len(unit)}" if len(unit) > 1 else ""
            facts = [rows.label(int(numbers[index])), part, *(f"{k} {v:g}" for k, v in sequence.columns.items())]
            heading = f"{', '.join(filter(None, facts))}: {len(sequence.tokens):,} tokens, {len(sequence.at):,} trained"
            yield "\n" + drawn(Text(printable(heading), "bold")) + drawn(_spans(sequence, chat, whole))


def _header(examples: Examples, chat: Chat) -> list[str]:
    lines = str(examples.report).split("\n")
    if facts := chat.describe():
        if refusals := chat.refusals:  # the reasons are long, and are given to whoever needs one of these
            facts["cannot serve"] = ", ".join(refusals)
        lines += ["The chat template:", *(f"  {label}: {text}" for label, text in facts.items())]
    return lines


def _spans(sequence: Sequence, chat: Chat, whole: bool) -> Table:
    table = Table.grid(padding=(0, 1))
    table.add_column(justify="right", width=9, no_wrap=True)
    table.add_column(overflow="fold")
    for kind, start, end in label_spans(sequence, chat.stop_tokens):
        text = without_secrets(span_text(sequence, start, end, chat))  # before it is cut
        parts = [text]
        if not whole and len(text) > 3 * _END_CHARACTERS:
            parts = [text[:_END_CHARACTERS], text[-_END_CHARACTERS:]]
        for number, part in enumerate(parts):
            if number:
                table.add_row(
                    "...", Text(f"{len(text) - 2 * _END_CHARACTERS:,} characters; --rows shows all", "italic")
                )
            *lines, last = part.split("\n")
            for line in [line + "\n" for line in lines] + [last] * bool(last):
                table.add_row(Text(f"{kind} |", _STYLES[kind]), Text(visible(line, keep=""), _STYLES[kind]))
    return table
