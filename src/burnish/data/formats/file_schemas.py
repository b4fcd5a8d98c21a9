"""Recognises the schema of each file of a dataset, since files that are trained together may differ in columns."""

from collections.abc import Callable
from contextlib import suppress
from copy import copy
from dataclasses import replace
from itertools import islice
from typing import TypeVar

from burnish.chat import Chat, unread
from burnish.data.formats.base import Format
from burnish.data.readers.media_files import MediaLoader
from burnish.data.readers.rows import Chunk, Rows
from burnish.data.schema.row_schemas import RowSchema
from burnish.errors import InputError

T = TypeVar("T")
_TRIED_ROWS = 100  # that may stand in for a first row with a fault


class FileSchemas:
    """The schema of each file or part of a dataset."""

    def __init__(self, rows: Rows, chat: Chat, format: Format, finder: MediaLoader) -> None:
        self._schemas: dict[int, RowSchema] = {}
        self._refusals: dict[int, tuple[str, InputError]] = {}
        parts = dict(enumerate(rows.parts()))
        if len(parts) > 1:  # an empty file has no schema, and is refused only if all are empty
            parts = {number: part for number, part in parts.items() if next(part.chunks(1), None)} or {0: rows}
        with unread.collecting() as self.left_out:
            for number, part in parts.items():
                schema, refusal = by_first_row(part, lambda view: format.schema(view, chat))
                self._schemas[number] = replace(schema, finder=finder)
                if refusal:
                    self._refusals[number] = part.first_chunk.label(0), refusal

    def __repr__(self) -> str:
        """Describe the schemas for the cache's key."""
        return repr(self._schemas)

    @property
    def name(self) -> str:
        return "; ".join(dict.fromkeys(schema.name for schema in self._schemas.values()))

    def of_chunk(self, chunk: Chunk) -> RowSchema:
        return self._schemas[chunk.part].relative_to(chunk.origin.folder)

    def of_row(self, rows: Rows, index: int) -> RowSchema:
        return self._schemas[rows.part_of(index)].relative_to(rows.folder(index))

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
