"""Shows a sequence to a person: what each token is for, and the text of a span."""

from collections.abc import Collection
from itertools import groupby
from typing import Literal, NamedTuple

from burnish.chat.chat import Chat
from burnish.sequence import Sequence

Kind = Literal["prompt", "trained", "stop", "bridge"]
_LONG_RUN = 4


class Span(NamedTuple):
    kind: Kind
    start: int
    end: int


def label_spans(sequence: Sequence, stop_tokens: Collection[int]) -> list[Span]:
    """Split a sequence into runs of one kind. A bridge is whatever is not trained between two trained spans."""
    trained = sequence.trained.tolist()
    first, last = (int(sequence.at.min()), int(sequence.at.max())) if len(sequence.at) else (0, 0)

    def kind(position: int) -> Kind:
        if trained[position]:
            return "stop" if sequence.tokens[position] in stop_tokens else "trained"
        return "bridge" if first < position <= last else "prompt"

    runs = ((name, list(positions)) for name, positions in groupby(range(len(trained)), kind))
    return [Span(name, positions[0], positions[-1] + 1) for name, positions in runs]


def span_text(sequence: Sequence, start: int, end: int, chat: Chat) -> str:
    """Return the text of some tokens, with each run of an image's placeholders written once, beside its length."""
    text, done = "", start
    for media in sequence.media:
        place = max(media.start, start)
        for _, run in groupby(sequence.tokens[place : min(media.stop, end)]):
            if (length := len(list(run))) >= _LONG_RUN:
                text += chat.decode(sequence.tokens[done : place + 1], verbatim=True) + f"(x{length})"
                done = place + length
            place += length
    return text + chat.decode(sequence.tokens[done:end], verbatim=True)
