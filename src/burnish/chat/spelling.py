"""Shows a stretch of a sequence to a person, token for token."""

from itertools import groupby

from burnish.chat.chat import Chat
from burnish.sequence import Sequence

_LONG_RUN = 4


def spelled(sequence: Sequence, start: int, end: int, chat: Chat) -> str:
    """The text of some tokens, with each run of an image's placeholders written once, beside its length."""
    text, done = "", start
    for media in sequence.media:
        place = max(media.start, start)
        for _, run in groupby(sequence.tokens[place : min(media.stop, end)]):
            if (length := len(list(run))) >= _LONG_RUN:
                text += chat.decode(sequence.tokens[done : place + 1], verbatim=True) + f"(x{length})"
                done = place + length
            place += length
    return text + chat.decode(sequence.tokens[done:end], verbatim=True)
