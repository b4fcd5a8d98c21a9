"""Judges the keys and columns that nothing reads. Each is named to the user, or refused if it may change training."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

from burnish.errors import InputError
from burnish.runtime.logs import warn_once


def word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


# The words from which a name is judged. `data.schema.unread_columns` judges columns with them too.
MARKS = word_set("""loss mask masks masked unmasked train trained training trainable weight weights learn learnable
    supervise supervised ignore ignored skip exclude excluded label labels gradient grad backprop losses masking
    supervision weighted untrained gradients lossmask noloss notrain nograd""")
SOUNDS, VISUALS = word_set("audio audios speech"), word_set("image images img picture photo video videos")
_MEDIA = SOUNDS | VISUALS | word_set("pictures photos file files attachments")
_ARGUMENTS = word_set("args arguments params parameters input")
_CALLS = word_set("call calls function functions") | _ARGUMENTS
_METADATA = word_set("""id ids idx index uuid uid hash source sources origin dataset subset split category topic subject
    domain task type kind tag tags language lang score scores rating ratings quality difficulty level rank meta metadata
    info time timestamp date created updated version license url model author length count tokens status""")
# Within a message, these last words describe what comes before them: `call_time` is no call, nor `skip_reason` a mark.
_DESCRIPTIONS = word_set("""uuid hash count time timestamp date duration size width height version score author dataset
    split category language license reason note notes comment act signature usage annotations logprobs detail""")
# These words say what is trained only where the value is true or false.
_FLAGS = word_set("""target include included omit omitted drop discard keep predict optimize frozen freeze context
    finetune sft""")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+")
_TOOL_USE = re.compile(r"tools|tool (use|result|response|output|invocation)s?")
_BOOLEANS = ("true", "false", "yes", "no", "1", "0", "1.0", "0.0")

_names = ContextVar[dict[str, None] | None]("unread", default=None)


@lru_cache(maxsize=4096)
def words(key: str) -> tuple[str, ...]:
    """Split a name into lower-case words, so that `lossMask`, `loss_mask` and `Loss Mask` are alike."""
    return tuple(word.lower() for word in _WORD.findall(key))


def is_metadata(name: str) -> bool:
    """Return whether a name that was left out is known to be harmless, as `source` and `messages[].created_at` are."""
    said = [word for word in words(name.rpartition(".")[2]) if word != "at"]
    if said and "[]" in name and said[-1] in _DESCRIPTIONS and MARKS.isdisjoint(said):
        return True
    if not said or said[-1] not in _METADATA:
        return False
    if said[-1] == "ids":  # `label_ids` may be a mask, where `image_ids` holds no image.
        return MARKS.isdisjoint(said)
    return said[-1] == "id" or (MARKS | _CALLS | _MEDIA).isdisjoint(said)


def is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str | list | tuple | dict) and not value)


def leave_out(name: str) -> None:
    """Tell the user that a column, or a path such as `messages[].content[].cache_control`, is not read."""
    if (names := _names.get()) is not None:
        names[name[:80]] = None
    elif not is_metadata(name):
        warn_once(f"{name!r:.80} is read by neither burnish nor the chat template, and is left out.")


def check_key(key: Any, value: Any, within: str) -> None:
    """Name or refuse an unread key of a message, part or call. `within` is the path to it, such as `messages[]`."""
    if value is None:
        return
    if not is_metadata(key := str(key)) and not is_empty(value):
        if _may_mark(words(key), value):
            raise InputError(
                f"Its key {key!r:.60} may say what is trained, and is not known. Write weight: 0 on what is not to be "
                "trained, and remove that key."
            )
        if _may_hold(words(key), value, within):
            raise InputError(
                f"Its key {key!r:.60} may hold a tool call or media, and is not known. Move it into tool_calls or a "
                "content part, or remove it."
            )
    leave_out(f"{within}.{key}")


@contextmanager
def collecting() -> Iterator[dict[str, None]]:
    """Gather the names that are left out, in order, for a report that replaces their warnings."""
    names: dict[str, None] = {}
    token = _names.set(names)
    try:
        yield names
    finally:
        _names.reset(token)


def _may_mark(said: tuple[str, ...], value: Any) -> bool:
    is_boolean = isinstance(value, str | int | float) and str(value).strip().lower() in _BOOLEANS
    if not (marks := MARKS.intersection(said)):
        return is_boolean and not _FLAGS.isdisjoint(said)
    if marks <= {"label", "labels"}:  # More often than not they name a topic or an intent.
        return is_boolean or (isinstance(value, list) and isinstance(value[0], int))
    return is_boolean or isinstance(value, list | dict) or said[-1] not in _DESCRIPTIONS


def _may_hold(said: tuple[str, ...], value: Any, within: str) -> bool:
    if not (said and isinstance(value, str | bytes | list | dict)) or said[-1] in _DESCRIPTIONS:
        return False
    found = (_CALLS | _MEDIA).intersection(said)
    if len(said) > 1 and "call" not in within and "tool" not in said:  # as in `sampling_params`
        found -= _ARGUMENTS
    if not {"source", "origin", "name"}.isdisjoint(said):  # as in `source_file`
        found -= {"file", "files"}
    return bool(found or _TOOL_USE.fullmatch(" ".join(said)))
