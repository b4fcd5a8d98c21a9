"""What the text formats share: streaming, labels, a fingerprint and random access. No format is known here."""

import json
import mmap
import tempfile
from abc import abstractmethod
from array import array
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

from burnish.data.bounds import MAX_CHARACTERS, TOO_BIG
from burnish.data.rows import Chunk, Origin, Row, Rows, digest
from burnish.errors import InputError

Record = tuple[int, int, Any]  # its first line, its size in characters, and what `parse` makes a row of
_CHUNK_CHARACTERS = 4_000_000


class TextFile(Rows):
    """Rows in a UTF-8 file, read from the disk at every pass."""

    parse: Callable[[Any], Row]

    def __init__(self, path: Path, origin: Origin) -> None:
        self._path = path.absolute()
        self.origin = replace(origin, folder=self._path.parent)
        self._stamp = self._read_stamp()

    @abstractmethod
    def records(self, file: TextIO) -> Iterator[Record]: ...

    def chunks(self, size: int) -> Iterator[Chunk]:
        with self.open() as file:
            start, num_characters, lines, records = 0, 0, [], []
            for line, length, record in self.records(file):
                if length > MAX_CHARACTERS:
                    raise self.fault(line, TOO_BIG)
                lines.append(line)
                records.append(record)
                num_characters += length
                if len(records) == size or num_characters > _CHUNK_CHARACTERS:
                    yield Chunk(start, records, self.parse, self.origin, lines, file.buffer.tell() / self._stamp[0])
                    start, num_characters, lines, records = start + len(records), 0, [], []
            if records:
                yield Chunk(start, records, self.parse, self.origin, lines, 1.0)

    def fingerprint(self) -> str:
        with self.open() as file:
            return digest(chain([repr(self.origin).encode()], iter(partial(file.buffer.read, 1 << 20), b"")))

    @property
    def length(self) -> int | None:
        return len(self) if "_index" in vars(self) else None

    def __len__(self) -> int:
        return len(self._index.lines)

    def __getitem__(self, index: int) -> Row:
        return self._index.read(range(len(self))[index])

    def label(self, index: int) -> str:
        return self.origin.label(index, self._index.lines[index])

    def open(self) -> TextIO:
        """Every kind of line end reads as \\n. Bytes that are not UTF-8 are left for `check_text` to place."""
        if not self._path.exists() or self._read_stamp() != self._stamp:
            raise InputError(f"{self.origin.name} changed while it was in use. Train on a copy that nothing writes to.")
        return self._path.open(encoding="utf-8-sig", errors="surrogateescape")

    def read_lines(self, file: TextIO) -> Iterator[str]:
        """The file's lines, none of which is read beyond the size limit."""
        for number, line in enumerate(iter(partial(file.readline, MAX_CHARACTERS + 1), ""), 1):
            if not line.isascii():
                self.check_text(line, number)
            if len(line) > MAX_CHARACTERS:
                raise self.fault(number, TOO_BIG)
            yield line

    def check_text(self, text: str, first_line: int) -> None:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            line = first_line + text.count("\n", 0, error.start)
            raise self.fault(line, "the text is not UTF-8. Save the file as UTF-8.") from None

    def fault(self, line: int, message: str) -> InputError:
        return InputError(f"In line {line} of {self.origin.name}: {message}")

    @cached_property
    def _index(self) -> "_Index":
        return _Index(self.chunks(1024))

    def _read_stamp(self) -> tuple[int, int]:
        status = self._path.stat()
        return status.st_size, status.st_mtime_ns


class _Index:
    """Rows copied to a temporary file, so that any one can be read at once, whatever its format was."""

    def __init__(self, chunks: Iterator[Chunk]) -> None:
        self.lines, self._offsets = array("q"), array("q", [0])
        with tempfile.TemporaryFile() as file:
            for chunk in chunks:
                self.lines.extend(chunk.lines)
                for row in chunk:
                    self._offsets.append(self._offsets[-1] + file.write(json.dumps(row).encode()))
            file.flush()
            self._data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def read(self, index: int) -> Row:
        return json.loads(self._data[self._offsets[index] : self._offsets[index + 1]])
