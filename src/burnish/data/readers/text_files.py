"""Streams, labels and indexes the lines of a text file, for every text format, and reads plain text as rows."""

import gzip
import mmap
import os
import pickle
import re
import tempfile
import zlib
from array import array
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from burnish.chat.unread import is_metadata
from burnish.data.readers.rows import MAX_CHARACTERS, TOO_BIG, Chunk, Origin, Row, Rows, digest
from burnish.data.readers.selection import ColumnChoice
from burnish.errors import InputError
from burnish.runtime.logs import warn_once

# A row's first line, its size in characters, and either what `parse` takes or the row's fault.
Record = tuple[int, int, Any]
_CHUNK_CHARACTERS = 4_000_000
_NUM_SURVEYED = 1000  # rows, for the names of their columns
_NOT_UTF8 = "the text is not UTF-8. Save the file as UTF-8."
_FIRST_OBJECT = re.compile(r'\s*\[?\s*\{\s*"')
_KEY = re.compile(r'"([^"\\]+)"\s*:')


class TextFile(Rows):
    """Rows in a UTF-8 file, read from the disk at every pass. `parse` turns a record into a row."""

    def __init__(self, path: Path, origin: Origin, parse: Callable[[Any], Row]) -> None:
        self.parse = parse
        self._path = path.absolute()
        self.origin = replace(origin, folder=self._path.parent)
        self._stamp = self._read_stamp()
        self._columns = ColumnChoice()
        self._check_start()

    def records(self, file: TextIO) -> Iterator[Record]:
        """Yield the record of each row. Unless a format says otherwise, a row is a line that is not blank."""
        for number, line in enumerate(self.read_lines(file), 1):
            if line.isascii():
                if not line.isspace():
                    yield number, len(line), line
            elif line.lstrip("\ufeff").strip():  # Files that were joined each bring their byte-order mark.
                yield checked(number, line, line.lstrip("\ufeff"))

    def choose(self, columns: ColumnChoice) -> None:
        """Read the rows with these columns from now on."""
        names: Row = {}
        with self.open() as file:
            for _, _, record in islice(self.records(file), _NUM_SURVEYED):
                with suppress(InputError):
                    names |= dict.fromkeys(_parse(self.parse, None, record))
        self.stored_columns, self._columns = tuple(names), columns

    def chunks(self, size: int) -> Iterator[Chunk]:
        parse = self._parser()
        with self.open() as file:
            start, num_characters, lines, records = 0, 0, [], []
            for line, length, record in self.records(file):
                lines.append(line)
                records.append(record if length <= MAX_CHARACTERS else InputError(TOO_BIG))
                num_characters += length
                if len(records) == size or num_characters > _CHUNK_CHARACTERS:
                    progress = os.lseek(file.fileno(), 0, os.SEEK_CUR) / self._stamp[0]  # of the packed bytes
                    yield Chunk(start, records, parse, self.origin, lines, progress)
                    start, num_characters, lines, records = start + len(records), 0, [], []
            if records:
                yield Chunk(start, records, parse, self.origin, lines, 1.0)

    def fingerprint(self) -> str:
        described = repr(self.origin) + (repr(self._columns) if self._columns else "")
        with self.open() as file:
            return digest(chain([described.encode()], iter(partial(file.buffer.read, 1 << 20), b"")))

    @property
    def length(self) -> int | None:
        return len(self) if "_lines" in vars(self) else None

    def __len__(self) -> int:
        return len(self._lines)

    def __getitem__(self, index: int) -> Row:
        index = range(len(self))[index]
        data, offsets = self._index
        record = pickle.loads(data[offsets[index] : offsets[index + 1]])
        with self.blame(index):
            return self._parser()(record)

    def label(self, index: int) -> str:
        return self.origin.label(index, self._lines[index])

    @contextmanager
    def open(self) -> Iterator[TextIO]:
        """Open the file as text with universal line ends. Bytes that are not UTF-8 are left for `checked` to place."""
        if not self._path.exists() or self._read_stamp() != self._stamp:
            raise InputError(f"{self.origin.name} changed while it was in use. Train on a copy that nothing writes to.")
        opener: Any = gzip.open if self._path.suffix.lower() == ".gz" else open
        try:
            with opener(self._path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
                yield file
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise InputError(f"Cannot unpack {self.origin.name}: it is not gzip, or is damaged ({error}).") from None

    def read_lines(self, file: TextIO) -> Iterator[str]:
        """Yield the file's lines. Of one that is past the size limit, only enough is kept to show that."""
        read = partial(file.readline, MAX_CHARACTERS + 1)
        for line in iter(read, ""):
            yield line
            while len(line) > MAX_CHARACTERS and not line.endswith("\n"):
                line = read()

    def fault(self, line: int, message: str) -> InputError:
        return InputError(f"In line {line} of {self.origin.name}: {message}")

    def _check_start(self) -> None:
        """Refuse a file that is UTF-16, which can pass for UTF-8 with NULs, or that is in a Markdown code fence."""
        with self.open() as file:
            start = file.read(16)
        if "\0" in start[:2] or start.startswith(("\udcff\udcfe", "\udcfe\udcff")):
            raise self.fault(1, f"{_NOT_UTF8} It looks like UTF-16, which Windows calls Unicode.")
        if start.startswith("```"):
            raise self.fault(1, "the file starts with a Markdown code fence (```). Remove it and the closing one.")

    def _parser(self) -> Callable[[Any], Row]:
        return partial(_parse, self.parse, self._columns or None)

    @cached_property
    def _lines(self) -> Sequence[int]:
        with self.open() as file:
            return array("q", (line for line, _, _ in self.records(file)))

    @cached_property
    def _index(self) -> tuple[mmap.mmap, Sequence[int]]:
        """The records copied to a temporary file, and their offsets, so that any one can be read at once."""
        offsets = array("q", [0])
        with tempfile.TemporaryFile() as file:
            for chunk in self.chunks(1024):
                for record in chunk.records:
                    offsets.append(offsets[-1] + file.write(pickle.dumps(record)))
            file.flush()
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), offsets

    def _read_stamp(self) -> tuple[int, int]:
        status = self._path.stat()
        return status.st_size, status.st_mtime_ns


def _parse_line(line: str) -> Row:
    return {"text": line.removesuffix("\n")}


def read_text(path: Path, name: str, known: Collection[str]) -> TextFile:
    """Open plain text. JSON or a table with `known` columns is refused, as Notepad and Excel name those .txt too."""
    rows = TextFile(path, Origin(name, by_line=True), _parse_line)
    with rows.open() as file:
        start = file.read(4096).lower()
    cells = [cell.strip('" ') for cell in re.split(r"[,;|\t]", start.lstrip().partition("\n")[0])]
    if _FIRST_OBJECT.match(start) and any(key in known for key in _KEY.findall(start)):
        raise InputError(f"{name} holds JSON, but each line of a .txt file is plain text. Rename it to end in .jsonl.")
    if len(cells) > 1 and sum(cell in known for cell in cells) >= max(len(cells) / 3, 1 if "text" in cells else 2):
        raise InputError(f"{name} holds a table, but each line of a .txt file is plain text. Rename it to end in .csv.")
    return rows


def checked(line: int, text: str, record: Any) -> Record:
    """Return the record that `text` gave, or a fault at the line that has bytes which are not UTF-8."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return line + text.count("\n", 0, error.start), len(text), InputError(_NOT_UTF8)
    return line, len(text), record


def check_repeat(name: str, fault: str) -> None:
    """Refuse a name that is given twice, since one value would be lost. Metadata only gets a warning."""
    if not is_metadata(name):
        raise InputError(fault)
    warn_once(f"The data gives {name!r:.60} twice, and the later value is used.")


def _parse(parse: Callable[[Any], Row], columns: ColumnChoice | None, record: Any) -> Row:
    if isinstance(record, InputError):
        raise record
    return parse(record) if columns is None else columns.apply(parse(record))
