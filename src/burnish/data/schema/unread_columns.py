"""Checks the columns that a schema has not read. Each is named, or refused if the answer may depend on it.

`chat.unread` judges a message's keys by their names. A column is also compared with the prompt, which may hold it.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

from burnish.chat import unread
from burnish.chat.unread import MARKS, SOUNDS, VISUALS, word_set
from burnish.data.readers.rows import Row
from burnish.data.schema.canonical import normalized
from burnish.data.schema.columns import QUESTIONS, SYSTEMS, TOOLS, Columns, fold, from_json, is_label, is_null
from burnish.errors import InputError

_BACKGROUND = word_set("context contexts passage passages document documents history")
_SCENARIOS = word_set("""article paragraph paragraphs story scenario background evidence premise table schema dialogue
    dialog""")
_FORMS = word_set("text texts content body str json list")
_ORIGINS = word_set("source seed original profile author thumbnail")
_CHOICES = re.compile(r"(answer |multiple |mc )?(choices|options|endings|(choice|option) ?[a-j0-9])( text)?|(op)?[a-d]")
_NAME = re.compile(r"[\w./:-]+", re.ASCII)
_CALLS = (*TOOLS, "tool_call", "tool_calls", "function_call", "function_calls", "tool_results", "tool_responses")
_MEDIA_FILE = re.compile(r"^data:|\.(png|jpe?g|gif|webp|bmp|tiff?|wav|mp3|flac|ogg|m4a|mp4|mov|avi|webm|mkv)\b", re.I)
_BOUNDARIES = ("cu_seqlens", "doc_ids", "document_ids", "segment_ids", "sequence_ids", "seq_idx", "shift_labels")
_BESIDE_IDS = ("token_type_ids", "special_tokens_mask")  # a tokenizer adds these, and no causal model reads them
_NO_MARKS = word_set("attention special label labels skip")  # alone, these are rarely about the loss
# The words of a flag that is about this row. With the first kind alone, true asks for what happens anyway.
_AFFIRMING = word_set("""train trainable training learn loss weight is do should use compute include enable apply has
    for in on this row sample example""")
_QUALIFYING = word_set("""no not dont never from disable omit only last turn input inputs prompt response completion
    answer user assistant history""")
_HEAD = 24  # characters, by which a text is found in a prompt that may have shortened it
_ADVICE = {
    "background": "looks like part of the question, and the prompt does not hold it. Join it to the prompt",
    "call": "holds tools or calls that the model would not see. Write the row as `messages`, with those in it",
    "visual": "holds an image or a video that the model would not see. Name the column `images` or `videos`",
    "sound": "holds audio, which burnish cannot train on. Remove such rows",
    "mark": "may say what is trained, and is not known. Mark turns with weight: 0, and ids with `loss_mask`",
}


def check_unread_columns(columns: Columns, values: Row) -> None:
    """Name or refuse each unread column. Those that the canonical row `values` hands to the rewards count as read."""
    for key, value in columns.row.items():
        if fold(key) in columns.used or is_null(value):
            continue
        loss = None if unread.is_empty(value) else _what_is_lost(str(key), value, values)
        if "columns" not in values:
            if loss:
                raise _refusal(key, loss)
            unread.leave_out(str(key))
        elif loss == "sound" or (loss == "visual" and _has_place_for_media(values["prompt"])):
            raise _refusal(key, loss)
        elif loss in ("background", "visual") and fold(key) != "privileged_context":
            unread.leave_out(f"{key} (not in the prompt)")


def _refusal(key: Any, loss: str) -> InputError:
    return InputError(f"the column {key!r:.60} {_ADVICE[loss]}, or remove the column (--ignore_columns).")


def _what_is_lost(key: str, value: Any, values: Row) -> str | None:
    """Return a key of `_ADVICE`, or None. Text that the row holds elsewhere, as after `Dataset.map`, is not lost."""
    kind = _kind(key, is_whole="messages" in values)
    if kind == "mark":
        return kind if _is_mark(key, value) else None
    if "input_ids" in values:
        return "mark" if fold(key) not in _BESIDE_IDS and _is_mask(value, values["input_ids"]) else None
    if kind is None or isinstance(value, int | float) or "tokenized_sides" in values:
        return None
    # One word under "document" or "function_call" is a name, where under "choice_a" it is a choice.
    if kind in ("background", "call") and isinstance(value, str) and _NAME.fullmatch(value):
        return None
    if kind == "call":
        return None if _is_within(value, values) else kind
    if not (asked := values.get("prompt") or values.get("messages")):  # plain text asks nothing
        return None
    if kind in ("visual", "sound"):
        return kind if _is_media(value) and not (kind == "visual" and _shows_media(asked)) else None
    if isinstance(asked, list) and fold(key) != "history":
        asked = [message for message in asked if message["role"] != "assistant"]
    return None if _is_within(value, asked) else "background"


@lru_cache(maxsize=4096)
def _kind(key: str, *, is_whole: bool) -> str | None:
    """Guess what a column holds from its name. A whole conversation has its own question, and often notes on it."""
    name, words = fold(key), unread.words(key)
    if name in _CALLS:
        return "call"
    if name in _BOUNDARIES or name == "skip" or (MARKS.intersection(words) and _NO_MARKS.isdisjoint(words)):
        return "mark"
    if unread.is_metadata(key) or (is_whole and not _ORIGINS.isdisjoint(words)):
        return None
    if not (SOUNDS | VISUALS).isdisjoint(words):
        return "visual" if SOUNDS.isdisjoint(words) else "sound"
    if _CHOICES.fullmatch(" ".join(words)):
        return "choice"
    # The last word says what it is: `document_title` is no document.
    last = next((word for word in reversed(words) if word.isalpha() and word[1:] and word not in _FORMS), "")
    if last in _BACKGROUND or (last in _SCENARIOS and not is_whole):
        return "background"
    return "question" if name in (*QUESTIONS, *SYSTEMS) and not is_whole else None


def _is_mark(key: str, value: Any) -> bool:
    """Return whether a column may say what is trained. Scores do not, nor does a flag such as `in_gsm8k_train`."""
    leaves, words = list(_leaves(value)), {*unread.words(key)}
    if len(leaves) != 1 or leaves[0] is not value:
        are_weights = not words.isdisjoint(("weight", "weights", "scale", "scales"))
        return all(isinstance(leaf, int | float) and (are_weights or leaf % 1 == 0) for leaf in leaves)
    if words <= _AFFIRMING:
        return fold(value) in ("false", "0", "0.0")
    return words <= MARKS | _AFFIRMING | _QUALIFYING and is_label(value)


def _is_mask(value: Any, ids: Any) -> bool:
    """Return whether `value` has a 0 or 1 for each token, or holds -100, which makes it a mask under any name."""
    leaves = list(_leaves(value))
    if len(leaves) < 2 or not all(isinstance(leaf, int | float) for leaf in leaves):
        return False
    return -100 in leaves or ({*leaves} == {0, 1} and len(leaves) == sum(1 for _ in _leaves(ids)))


def _is_media(value: Any) -> bool:
    """Return whether `value` is decoded media, the samples of a sound, or the name of a media file."""
    if isinstance(value, dict) and "array" in value:
        return True
    return any(not isinstance(leaf, str | int | float) or _MEDIA_FILE.search(str(leaf)) for leaf in _leaves(value))


def _has_place_for_media(prompt: Any) -> bool:
    return any(mark in str(leaf) for leaf in _leaves(prompt) for mark in ("<image>", "<video>"))


def _shows_media(asked: Any) -> bool:
    contents = (message.get("content") for message in asked) if isinstance(asked, list) else ()
    parts = (part for content in contents if isinstance(content, list) for part in content)
    return any(isinstance(part, dict) and part.get("type") in ("image", "video") for part in parts)


def _is_within(value: Any, whole: Any) -> bool:
    text = normalized(" ".join(map(str, _leaves(whole, parse=False))))
    return all(normalized(leaf)[:_HEAD] in text for leaf in _leaves(value))


def _leaves(value: Any, *, parse: bool = True) -> Iterator[Any]:
    """Yield the scalars in `value`. `parse` looks into JSON strings, in which a table holds its lists and objects."""
    if parse and isinstance(value, str) and value.startswith(("[", "{")):
        with suppress(InputError):
            value = from_json(value, "")
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item, parse=False)
    elif value is not None:
        yield value
