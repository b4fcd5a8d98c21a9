"""The layout of each file of a dataset, since files that are trained together need not have the same columns."""

from collections.abc import Callable
from contextlib import suppress
from copy import copy
from dataclasses import replace
from itertools import islice
from typing import TypeVar

from burnish.chat import Chat, unread
from burnish.data.formats.base import Format
from burnish.data.readers.media_files import Finder
from burnish.data.readers.rows import Chunk, Rows
from burnish.data.schema.row_schemas import RowSchema
from burnish.errors import InputError

T = TypeVar("T")
_TRIED_ROWS = 100  # that may stand in for a first row with a fault


class FileSchemas:
    def __init__(self, rows: Rows, chat: Chat, format: Format, finder: Finder) -> None:
        self._layouts: dict[int, RowSchema] = {}
        self._refusals: dict[int, tuple[str, InputError]] = {}
        parts = dict(enumerate(rows.parts()))
        if len(parts) > 1:  # an empty file has no layout, and is refused only if all are empty
            parts = {number: part for number, part in parts.items() if next(part.chunks(1), None)} or {0: rows}
        with unread.collecting() as self.left_out:
            for number, part in parts.items():
                layout, refusal = by_first_row(part, lambda view: format.layout(view, chat))
                self._layouts[number] = replace(layout, finder=finder)
                if refusal:
                    self._refusals[number] = part.first_chunk.label(0), refusal

    def __repr__(self) -> str:
        """The cache knows the layouts by this."""
        return repr(self._layouts)

    @property
    def name(self) -> str:
        return "; ".join(dict.fromkeys(layout.name for layout in self._layouts.values()))

    def of_chunk(self, chunk: Chunk) -> RowSchema:
        return self._layouts[chunk.part].beside(chunk.origin.folder)

    def of_row(self, rows: Rows, index: int) -> RowSchema:
        return self._layouts[rows.part_of(index)].beside(rows.folder(index))

    def refused_rows(self, chunk: Chunk) -> dict[int, InputError]:
        """By its number, a file's first row if the layout had to be told from a later one."""
        if chunk.start > chunk.num_before + _TRIED_ROWS or chunk.part not in self._refusals:
            return {}
        label, refusal = self._refusals[chunk.part]
        unlabelled = refusal.__cause__ if isinstance(refusal.__cause__, InputError) else refusal
        return {n: unlabelled for n in range(chunk.start, chunk.start + len(chunk)) if chunk.label(n) == label}


def by_first_row(rows: Rows, decide: Callable[[Rows], T]) -> tuple[T, InputError | None]:
    """What `decide` makes of the first row, or else of the first that it takes, beside its refusal of the first."""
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
