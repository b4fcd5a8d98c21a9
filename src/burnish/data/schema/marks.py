"""Reads the marks by which other tools say which rows, messages and parts are trained."""

from contextlib import suppress
from typing import Any

from burnish.data.report import DroppedRowError, Finding
from burnish.data.schema.columns import LABELS, ROW_SWITCHES, ROW_WEIGHTS, Columns, as_label, fold, is_label, is_null
from burnish.data.schema.spellings import MARKS, SPANS, Item, check_keys, without
from burnish.errors import InputError

_MARKS = frozenset((*ROW_WEIGHTS, *ROW_SWITCHES))
_BAD_OR_CLASS = ("0", "0.0", "-1", "-1.0")
VERDICTS = ("true", "false", "1", "1.0", *_BAD_OR_CLASS)
_SPAN_FORM = '{"begin_offset": ..., "end_offset": ..., "train": ...}'


def check_row_weight(row: Columns) -> None:
    """Drop a row of weight 0, and refuse one that is scaled. A weight of "5 kg" or a loss of 0.3 is other data."""
    for name in sorted(_MARKS.intersection(row)):
        weight = _weight(name, fold(row[name]))
        if weight is None:
            continue
        row.read(name)
        if weight == 0:
            raise DroppedRowError(Finding.MARKED_OFF)
        if weight != 1:
            raise InputError(
                f"{name!r} is {weight:g}, and a row is either trained (1) or not (0). If that column is no weight of "
                f"the loss, remove it (--ignore_columns {name})."
            )


def check_row_label(row: Columns) -> None:
    """Drop a supervised row whose label marks its answer as one to avoid, and refuse a label that may be a class."""
    for name in LABELS:
        if name in row and (label := fold(row[name])) in VERDICTS:
            row.read(name)
            if label == "false":
                raise DroppedRowError(Finding.LABELLED_FALSE)
            if label in _BAD_OR_CLASS:
                raise InputError(
                    f"{name!r} is {label.removesuffix('.0')}, which may mark a bad answer or name a class. Write true "
                    "and false to train only on the good answers, or remove the column to train on all."
                )


def with_weight(item: Item) -> Item:
    """Return a message, part or call with one `weight` of 0 or 1 in place of all its marks."""
    marks = {key: name for key in item if (name := MARKS.find(key)) and (name != "prefix" or is_label(item[key]))}
    if not marks:
        return item
    weights = {}
    for key, name in marks.items():
        if is_null(value := item[key]) or (isinstance(value, str) and not value.strip()):
            continue
        if not is_label(value):
            raise InputError(f"has {key} {value!r:.40}. A mark is true, false, 1 or 0, since no turn is scaled.")
        if name != "prefix" or as_label(value):
            weights[key] = int(as_label(value) == (name == "weight"))
    if len(set(weights.values())) > 1:
        raise InputError(f"has the marks {' and '.join(map(repr, weights))}, which disagree. Remove one.")
    return without(item, *marks) | ({"weight": min(weights.values())} if weights else {})


def with_spans(message: Item, within: str) -> Item:
    """Turn Axolotl's offsets into parts. A span includes its last character, and text in no span is not trained."""
    if not any(map(SPANS.find, message)):
        return message
    message = SPANS.respell(message)
    spans, text = message.pop("train_detail", None), message.get("content")
    if not spans:
        return message
    if not (isinstance(text, str) and isinstance(spans, list | tuple)):
        raise InputError(f"has a train_detail, which needs a string as content, and a list of {_SPAN_FORM}.")
    pieces, done = [], 0
    for begin, end, weight in sorted(_read_span(span, f"{within}.train_detail[]") for span in spans):
        if not done <= begin <= min(end, len(text) - 1):
            raise InputError(f"has a train_detail from {begin} to {end}, which overlaps another or is not in its text.")
        pieces += [(text[done:begin], 0), (text[begin : end + 1], weight)]
        done = end + 1
    pieces.append((text[done:], 0))
    return message | {"content": [{"type": "text", "text": text, "weight": weight} for text, weight in pieces if text]}


def with_calls_unmarked(message: Item) -> Item:
    """Move the calls' marks to their message, since a call cannot be left out of a turn that is trained."""
    weights = {call.pop("weight", None) for call in message.get("tool_calls", ())}
    if weights <= {None, message.get("weight", 1)}:
        return message
    content = message.get("content") or []
    weights |= {part.get("weight") for part in content} if isinstance(content, list) else {None}
    if weights != {0} or "weight" in message:
        raise InputError("has a tool call whose mark differs from the rest of the turn. Mark the whole message.")
    return message | {"weight": 0}


def _weight(name: str, spelt: str) -> float | None:
    if spelt in ("true", "false"):
        return float(spelt == "true")
    if name in ROW_WEIGHTS or spelt in ("0", "1"):
        with suppress(ValueError):
            return float(spelt)
    return None


def _read_span(span: Any, within: str) -> tuple[int, int, int]:
    span = with_weight(dict(span)) if isinstance(span, dict) else {}
    begin, end, weight = (span.pop(key, None) for key in ("begin_offset", "end_offset", "weight"))
    if not (isinstance(begin, int) and isinstance(end, int)) or weight is None:
        raise InputError(f"has a train_detail that is not a list of {_SPAN_FORM}.")
    check_keys(span, within)
    return begin, end, weight
