"""Finds the tokens of text that has weight 0, by rendering it again between marks."""

import re
from collections.abc import Callable
from dataclasses import replace

from burnish.chat.messages import Message, Untrained
from burnish.chat.probes import shared_length
from burnish.chat.vocabulary import Vocabulary
from burnish.errors import InputError

_MARK = "x7kq9wgt"
_MARKS = re.compile(rf"{_MARK}(\d+)([ab])")


def untrained_text(
    messages: list[Message], text: str, render: Callable[[list[Message]], str]
) -> list[tuple[int, int, int]]:
    """Return the message, start and end of each part of weight 0 in `text`, the `render` of `messages`."""
    parts: list[tuple[int, Untrained]] = []
    marked = render([_marked(message, index, parts) for index, message in enumerate(messages)])
    if _MARKS.sub("", marked) != text:
        raise InputError(
            "The chat template rewrites a text of weight 0, so its tokens cannot be told from the others. "
            "Remove that weight, or give it to a whole turn of the assistant's."
        )
    spans, start, removed = [], 0, 0
    for mark in _MARKS.finditer(marked):
        (index, part), place = parts[int(mark[1])], mark.start() - removed
        removed += len(mark[0])
        if mark[2] == "a":
            start = place - shared_length(text[max(place - len(part.before), 0) : place][::-1], part.before[::-1])
        else:
            spans.append((index, start, place + shared_length(text[place : place + len(part.after)], part.after)))
    return spans


def tokens_from_end(vocabulary: Vocabulary, text: str, start: int, end: int) -> tuple[int, int]:
    """Return how many tokens before the end of `text` those of `text[start:end]` start and end.

    A token that straddles an edge counts as inside, unless all that it has from there is the space before a word.
    """
    ids = vocabulary.encode(text)
    head, words, rest = map(vocabulary.encode, (text[:start], text[:end].rstrip(), text[end:]))
    own = vocabulary.encode(text[start:])
    first = len(own) if _ends_with(ids, own) else len(ids) - shared_length(head, ids)
    if _ends_with(ids, rest):
        return first, len(rest)
    last = len(ids) - shared_length(vocabulary.encode(text[:end]), ids)
    if ids[: len(words)] != words:
        last = max(min(last - 1, shared_length(rest[::-1], ids[::-1])), 0)
    return first, last


def _ends_with(ids: list[int], end: list[int]) -> bool:
    return ids[len(ids) - len(end) :] == end


def _marked(message: Message, index: int, parts: list[tuple[int, Untrained]]) -> Message:
    """Mark the untrained parts and add them to `parts`. Marks go inside outer spaces, which a template may trim."""
    if not message.untrained:
        return message
    fields = {"content": message.content, "reasoning": message.reasoning}
    for part in sorted(message.untrained, reverse=True):
        text = fields[part.field]
        if (span := _words(text, part)) is not None:
            (start, end), mark = span, f"{_MARK}{len(parts)}"
            fields[part.field] = f"{text[:start]}{mark}a{text[start:end]}{mark}b{text[end:]}"
            before, after = part.before + text[part.start : start], text[end : part.end] + part.after
            parts.append((index, part._replace(before=before, after=after)))
    head, found, tail = message.inline.partition(message.reasoning) if message.reasoning else (message.inline, "", "")
    inline = head + (fields["reasoning"] if found else "") + tail
    return replace(message, content=fields["content"], reasoning=fields["reasoning"], inline=inline)


def _words(text: str, part: Untrained) -> tuple[int, int] | None:
    """Return a part's span without its outer spaces. A blank part is placed by the word after it, or else before it."""
    piece, start = text[part.start : part.end], len(text) - len(text[part.start :].lstrip())
    if piece and start < len(text):
        return start, start + len(piece.strip())
    return (part.start, part.start) if piece and text[: part.start][-1:].strip() else None
