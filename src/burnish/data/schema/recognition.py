"""Recognises a dataset's schema by its columns.

The first row chooses the schema for a whole file, so a later row that lacks a column is an error and never something
else.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from itertools import islice
from typing import TypeVar

from burnish.chat import Chat, unread
from burnish.data.readers.media_files import MediaLoader
from burnish.data.readers.rows import Chunk, Rows
from burnish.data.schema import canonical
from burnish.data.schema.canonical import HEAD, normalized
from burnish.data.schema.columns import (
    ANSWERS,
    CONTEXTS,
    CONVERSATIONS,
    LABELS,
    QUESTIONS,
    REFERENCES,
    REJECTED_ENDINGS,
    RESPONSES,
    SIDES,
    SYSTEMS,
    TOKENIZED_SIDES,
    TOOLS,
    Columns,
    fold,
    is_label,
    is_null,
)
from burnish.data.schema.conversations import as_messages, spells_messages
from burnish.data.schema.row_schemas import OTHER_SCHEMAS, SCHEMAS, RowSchema, Use
from burnish.errors import InputError
from burnish.runtime.logs import warn_once

T = TypeVar("T")
_TRIED_ROWS = 100  # that may stand in for a first row with a fault
_SIDES = SIDES[0]
_TEXT_OR_MESSAGES = {"prompt", "completion", *(name for sides in SIDES for name in sides)}
# `Dataset.map` leaves the columns that it started from beside the one that it makes for TRL, so these come first.
_MADE_FOR_TRAINING = {"input_ids", "text", *(sides[0] for sides in TOKENIZED_SIDES)}  # so they leave no doubt
_PREFERRED = {*_MADE_FOR_TRAINING, "prompt", "messages", "chosen", "question"}


def recognise(rows: Rows, use: Use, chat: Chat | None = None, *, text_field: str = "text") -> RowSchema:
    """Return the schema in which `rows` serve `use`. Other data is refused, naming the command that takes it."""
    first = Columns(rows.first())
    with rows.first_chunk.blame(0), unread.collecting():  # what is left out is named when the row is read
        if use is Use.SUPERVISED and text_field != "text":
            schema = RowSchema((fold(text_field),), canonical.named_text)
            if schema.columns[0] not in first:
                raise InputError(
                    f"{_describe_columns(first, [schema])} Set dataset_text_field to one of the columns found."
                )
        else:
            schema = _choose(first, use)
            schema = replace(schema, encoded=_encoded(first, schema.columns))
    # A question that a template has rendered already is not put into a turn again.
    opening = first[schema.columns[0]]
    is_rendered = chat is not None and isinstance(opening, str) and chat.is_rendered(opening)
    return replace(schema, as_chat=chat is None or (chat.has_template and not is_rendered))


def natural_use(rows: Rows) -> Use:
    """Return what the data was made for. If it has no known schema, `recognise` says so for the use returned."""
    first = Columns(rows.first())
    with rows.first_chunk.blame(0), unread.collecting():  # what is left out is named when the row is read
        return _natural_use(first) or Use.SUPERVISED


class FileSchemas:
    """The schema of each file or part of a dataset, since files that are trained together may differ in columns."""

    def __init__(self, rows: Rows, schema_of: Callable[[Rows], RowSchema], media_loader: MediaLoader) -> None:
        self._schemas: dict[int, RowSchema] = {}
        self._refusals: dict[int, tuple[str, InputError]] = {}
        parts = dict(enumerate(rows.parts()))
        if len(parts) > 1:  # an empty file has no schema, and is refused only if all are empty
            parts = {number: part for number, part in parts.items() if next(part.chunks(1), None)} or {0: rows}
        with unread.collecting() as self.left_out:
            for number, part in parts.items():
                schema, refusal = by_first_row(part, schema_of)
                self._schemas[number] = replace(schema, media_loader=replace(media_loader, folder=part.origin.folder))
                if refusal:
                    self._refusals[number] = part.first_chunk.label(0), refusal

    def __repr__(self) -> str:
        """Describe the schemas for the cache's key."""
        return repr(self._schemas)

    @property
    def name(self) -> str:
        return "; ".join(dict.fromkeys(schema.name for schema in self._schemas.values()))

    def __getitem__(self, part: int) -> RowSchema:
        return self._schemas[part]

    def refused_rows(self, chunk: Chunk) -> dict[int, InputError]:
        """Return the fault of a file's first row, by its number, if the schema had to be taken from a later row."""
        if chunk.start > chunk.num_before + _TRIED_ROWS or chunk.part not in self._refusals:
            return {}
        label, refusal = self._refusals[chunk.part]
        unlabelled = refusal.__cause__ if isinstance(refusal.__cause__, InputError) else refusal
        return {n: unlabelled for n in range(chunk.start, chunk.start + len(chunk)) if chunk.label(n) == label}


def by_first_row(rows: Rows, decide: Callable[[Rows], T]) -> tuple[T, InputError | None]:
    """Call `decide` on the first row, or else on the first one that it accepts. Also returns the first's refusal."""
    try:
        return decide(rows), None
    except InputError as refusal:
        view = copy(rows)
        with suppress(InputError):  # the file may be unreadable from some line on
            for chunk in islice(rows.chunks(1), 1, _TRIED_ROWS):
                view.first_chunk = replace(chunk, start=0, num_before=0)
                with suppress(InputError):
                    return decide(view), refusal
        raise


def _natural_use(first: Columns) -> Use | None:
    is_labelled = any(is_label(first.get(name)) for name in LABELS)
    for use in (Use.PREFERENCE, *[Use.UNPAIRED] * is_labelled, Use.SUPERVISED, Use.REWARD, Use.PROMPTS):
        # An answer beside TRL's prompt is there for a reward.
        if any(schema.columns != ("prompt", "answer") for schema in _fitting(first, use)):
            return use
    return None


def _choose(first: Columns, use: Use) -> RowSchema:
    found = _describe_columns(first, SCHEMAS[use])
    if not (fitting := _fitting(first, use)):
        raise InputError(f"{found} {_remedy(first, use)}")
    schema, names = fitting[0], "; ".join(schema.name for schema in fitting)
    if clashes := first.clashes.intersection(schema.columns):
        raise InputError(f"{found} Two columns spell {min(clashes)!r}. Remove or rename one.")
    if len(fitting) > 1 and schema.columns[0] not in _PREFERRED:
        raise InputError(f"{found} More than one fits ({names}). Remove or rename the columns not to be used.")
    if len(fitting) > 1 and use is not Use.PROMPTS and schema.columns[0] not in _MADE_FOR_TRAINING:
        warn_once(f"In the data, {found} More than one fits ({names}), and the first is used.")
    return schema


def _remedy(first: Columns, use: Use) -> str:
    """Say what to do about data that no schema fits, naming no command that would ignore a column of answers."""
    if (other := _natural_use(first)) is None:
        options = ", or set dataset_text_field or formatting_func" if use is Use.SUPERVISED else ""
        return f"Rename the columns, as with --column question=NAME{options}."
    schema = _fitting(first, other)[0]
    if other is Use.PROMPTS and (texts := [name for name in first if _may_answer(first, name, schema)]):
        if use in (Use.PREFERENCE, Use.REWARD):
            return "It needs two answers. Name their columns, as with --column chosen=NAME rejected=NAME."
        # TRL's `completion` would have to be messages too.
        wanted = "answer" if isinstance(first.get("prompt"), list) else "completion"
        name = max(texts, key=lambda name: (any(word in name for word in ANSWERS), len(str(first[name]))))
        needs_label = use is Use.UNPAIRED and not first.first_of(LABELS)
        step = "rename it" if isinstance(first[name], str) else "make it a string and rename it"
        return (
            f"{schema.columns[0]!r} has no answer, and {name!r} is not known to be one. "
            f"If it is, {step}, as with --column {wanted}={name!r}{' label=NAME' * needs_label}."
        )
    lack = "It has no assistant turn. " * (other is Use.PROMPTS and schema.columns[0] in CONVERSATIONS)
    return f"{lack}This data ({schema.name}) is for `{other.value}`."


def _may_answer(first: Columns, name: str, schema: RowSchema) -> bool:
    is_known = name in (*schema.columns, *REFERENCES, *SYSTEMS, *CONTEXTS, *TOOLS, "input", "history", "ground_truth")
    is_named_so = any(word in name for word in ANSWERS)
    is_text = isinstance(first[name], str | list) or (is_named_so and isinstance(first[name], dict))
    return is_text and bool(first[name]) and not (is_known or unread.is_metadata(name))


def _fitting(first: Columns, use: Use) -> list[RowSchema]:
    """Return the schemas that fit, without those that only use fewer of another's columns."""
    usual, others = (
        [schema for schema in table[use] if {*schema.columns} <= first.keys() and _has_right_shape(first, schema, use)]
        for table in (SCHEMAS, OTHER_SCHEMAS)
    )
    others = [schema for schema in others if _is_plausible(first, schema.columns)]
    every = [*usual, *others]
    usual, others = ([each for each in some if not _is_part_of(each, every, first)] for some in (usual, others))
    if usual or not others:
        return usual
    if others[0].columns[1:2] == ("solution",) and not str(first["solution"]).strip():  # then there is only an answer
        others = others[1:] or others
    # Two responses that differ leave a choice, which is the user's.
    answer = others[0].columns[1:2]
    rivals = [each for each in others if each.columns[0] == others[0].columns[0] and len(each.columns) == 2]
    rivals = [each for each in rivals if each.columns[1] in RESPONSES and first[each.columns[1]] != first[answer[0]]]
    return [others[0], *rivals]


def _is_part_of(schema: RowSchema, schemas: list[RowSchema], first: Columns) -> bool:
    if schema.columns == ("text",):  # unless it was made from them, it is what a question and its answer are about
        exchanges = (other.columns for other in schemas if other.columns[0] in QUESTIONS)
        names = next((names for names in exchanges if not names[1].startswith("target")), None)
        return names is not None and not _is_made_from(first, *names)
    return any({*schema.columns} < {*other.columns} for other in schemas)


def _is_made_from(first: Columns, question: str, answer: str) -> bool:
    """Return whether `text` holds both columns. A long answer may have been tidied, and is then told by its length."""
    if (rest := canonical.text_after_question(first, question)) is None:
        return False
    asked, said = normalized(first[question]), normalized(first[answer])
    return said[:HEAD] in rest or (len(said) > HEAD and len(rest) - len(asked[HEAD:]) > max(len(said) / 2, HEAD))


def _is_plausible(first: Columns, names: tuple[str, ...]) -> bool:
    """Return whether the first column holds the right type, since the names are common words with other uses."""
    value = first[names[0]]
    if names[0] in CONVERSATIONS or names[0] == "segments":
        return isinstance(value, list) or str(value).lstrip().startswith("[")
    return isinstance(value, str | list | dict)


def _has_right_shape(first: Columns, schema: RowSchema, use: Use) -> bool:
    """Tell by the values whether columns hold a prompt or a conversation, and two answers or two conversations."""
    name, *rest = schema.columns
    if name in CONVERSATIONS:
        try:
            messages = as_messages(first[name], name)
        except InputError:  # reported when the row is read, if this schema is the one used
            return True
        if not rest and use is Use.SUPERVISED and not all(side in first for side in _SIDES):
            return any(message["role"] not in ("system", "developer", "user") for message in messages)
        if rest and rest[0] in LABELS and not all(side in first for side in _SIDES):
            return True
        is_whole = use is not Use.PROMPTS and (not rest or rest[0] in (*LABELS, *REJECTED_ENDINGS))
        return canonical.awaits_answer(messages) != is_whole
    is_question = name in QUESTIONS or (name == "prompt" and tuple(rest) != _SIDES)
    if is_question and tuple(rest) in SIDES and isinstance(first[name], str):
        if isinstance(first[rest[0]], str | int | float) and not _encoded(first, tuple(rest)):
            return not all(first[name] in str(first[side]) for side in rest) or not first[name]
        return as_messages(first[rest[0]], rest[0])[0]["role"] == "assistant"
    return True


def _encoded(first: Columns, names: tuple[str, ...]) -> tuple[str, ...]:
    """Return the columns that hold messages as JSON. Beside plain text, such a column is text that quotes JSON."""
    parts = [name for name in names if name in _TEXT_OR_MESSAGES and isinstance(first[name], str)]
    texts = [name for name in parts if not spells_messages(first[name])]
    if not texts or (texts == ["prompt"] and "chosen" in names):
        return tuple(name for name in parts if name not in texts)
    if "prompt" in parts and "prompt" not in texts:
        warn_once(f"'prompt' looks like messages, but {texts[0]!r} is plain text, so both are read as plain text.")
    return ()


def _describe_columns(first: Columns, schemas: Sequence[RowSchema]) -> str:
    found = ", ".join(f"{name} (null)" if is_null(value) else f"{name!s:.60}" for name, value in first.row.items())
    return f"found the columns [{found}]. The layouts known are: {'; '.join(schema.name for schema in schemas)}."
