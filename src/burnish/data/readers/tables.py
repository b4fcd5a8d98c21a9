"""Reads CSV and TSV files as spreadsheets and scripts write them. Every cell stays text."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from burnish.data.readers.rows import MAX_CHARACTERS, TOO_BIG, Origin, Row
from burnish.data.readers.text_files import Record, TextFile, check_repeat, checked
from burnish.errors import InputError
from burnish.runtime.logs import log

_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\udfff"  # for a table of one column: no decoded text holds it
_NUM_SEARCHED = 20  # lines, for the header
_RULE = re.compile(r"[-:+|\s]*---[-:+|\s]*")  # as under the header of a Markdown table
_QUOTING = 'Put quotes around a cell that holds a separator, a line break or a quote, and write its own quotes as "".'


@dataclass(frozen=True)
class _Header:
    num_above: int
    separator: str
    cells: list[str]

    @property
    def names(self) -> list[str]:
        return [name for cell in self.cells if (name := cell.strip())]

    def reader(self, lines: Iterator[str]) -> Any:
        """Return a CSV reader. A space after a separator belongs to the cell, unless the header has one after each."""
        rest = [cell for cell in self.cells[1:] if cell]
        is_padded = bool(rest) and all(cell.startswith(" ") for cell in rest)
        separator = self.separator if len(self.cells) > 1 else _NO_SEPARATOR
        return csv.reader(lines, delimiter=separator, skipinitialspace=is_padded, strict=True)


class Table(TextFile):
    """A CSV or TSV file. `known` holds column names in lower case, which tell a header from a title above it."""

    def __init__(self, path: Path, name: str, known: Collection[str]) -> None:
        super().__init__(path, Origin(name, by_line=True), partial(_parse_row, []))  # the header is not read yet
        csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
        with self.open() as file:
            lines = list(islice(self.read_lines(file), _NUM_SEARCHED))
        self._header = _find_header(lines, known)
        self._first_line = self._header.num_above + 1
        if any(line.strip(_SEPARATORS + " \n") for line in lines[: self._header.num_above]):
            log.info("The header of %s is on line %d. The lines above it are skipped.", name, self._first_line)
        with self.open() as file:
            line, _, cells = next(self._split(file), (0, 0, []))
        if isinstance(cells, InputError):
            raise self.fault(line, str(cells))
        below = lines[self._first_line :]
        if len(cells) > 1 and below and _RULE.fullmatch(below[0]):
            raise self.fault(line + 1, "the table is drawn with dashes, as in Markdown. Export it as CSV.")
        self.parse = partial(_parse_row, self._name_columns(cells))

    def records(self, file: TextIO) -> Iterator[Record]:
        return islice(self._split(file), 1, None)

    def _split(self, file: TextIO) -> Iterator[Record]:
        """Yield each row that is not empty, from the header on, with the line on which it starts."""
        line, taken = self._first_line, list[str]()  # the lines of the row that is being read

        def take(text: str) -> str:
            if len(text) > MAX_CHARACTERS:
                raise self.fault(line, TOO_BIG)
            taken.append(text)
            return text

        reader = self._header.reader(map(take, islice(self.read_lines(file), self._header.num_above, None)))
        while True:
            try:
                if (cells := next(reader, None)) is None:
                    return
                if any(map(str.strip, cells)):
                    yield checked(line, "".join(taken), cells)
            except csv.Error as error:
                if "field limit" in str(error):
                    raise self.fault(line, f"a quote is never closed, or {TOO_BIG}") from None
                fault = f"a quote is never closed, or text follows its close. {_QUOTING}"
                if len(taken) > 1 or taken[0].count('"') % 2:  # Nothing then tells where the next row starts.
                    raise self.fault(line, fault) from None
                yield line, 0, InputError(fault)
            line += len(taken)
            taken.clear()

    def _name_columns(self, cells: list[str]) -> list[str]:
        """Name the columns. Those with no name are padding at the end, and elsewhere get pandas' name for them."""
        names = [cell.strip() for cell in cells]
        while names and not names[-1]:
            names.pop()
        names = [name or f"Unnamed: {number}" for number, name in enumerate(names)]
        fault = self.fault(self._first_line, f"the header [{', '.join(names)}] repeats a name. Rename a column.")
        for name, count in Counter(names).items():
            if count > 1:
                check_repeat(name, str(fault))
        return names


def _parse_row(names: list[str], cells: list[str]) -> Row:
    if len(cells) < len(names) or any(map(str.strip, cells[len(names) :])):
        raise InputError(f"the header is [{', '.join(names)}], but the row's cells number {len(cells)}. {_QUOTING}")
    if len(names) > 1 and all(cell.strip("\ufeff ") == name for name, cell in zip(names, cells, strict=False)):
        raise InputError("the row repeats the header, as happens when files are joined. Remove it.")
    return dict(zip(names, cells, strict=False))


def _find_header(lines: list[str], known: Collection[str]) -> _Header:
    """Choose the line and separator with the most known names, or else the first line, split into the most cells."""
    candidates = [
        header
        for number, line in enumerate(lines)
        if line.strip(_SEPARATORS + " \n")
        for separator in _SEPARATORS
        if (header := _Header(number, separator, _cells([line], separator))).names
    ]

    def rank(header: _Header) -> tuple[int, bool, int]:
        width, num_known = len(header.names), sum(name.strip('"').lower() in known for name in header.names)
        above = [other for other in candidates if other.num_above < header.num_above]
        # One known word below a line that is just as wide is a value, in a table whose own names are unknown.
        is_value = num_known == 1 < width and any(len(other.names) >= width for other in above)
        if is_value or not num_known:
            return 0, not above, 0 if above else len(header.cells)
        below = _cells(lines[header.num_above + 1 :], header.separator)
        return num_known, width == 1 or len(below) == len(header.cells), len(header.cells)

    return max(candidates, key=rank, default=_Header(0, ",", []))


def _cells(lines: list[str], separator: str) -> list[str]:
    """Return the first row of `lines` that is not empty."""
    try:
        return next(filter(any, csv.reader(lines, delimiter=separator)), [])
    except csv.Error:
        return []
