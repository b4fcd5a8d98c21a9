"""Reading one data file. JSON never passes through Arrow, whose type inference would change nested values."""

import codecs
import json
import re
from array import array
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from burnish.data.rows import ListRows, Row, Rows, require_object
from burnish.errors import InputError

_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")


class JsonLines(Rows):
    """A file with one object on each line. Only the lines' offsets are held in memory."""

    def __init__(self, path: Path, name: str) -> None:
        self._path, self._name = path.absolute(), name
        self._stamp = self._read_stamp()
        self._offsets, self._line_numbers = array("q"), array("q")
        with path.open("rb") as file:
            offset = _skip_bom(file)
            for number, line in enumerate(file, 1):
                if line.strip():
                    self._offsets.append(offset)
                    self._line_numbers.append(number)
                    require_object(_parse(line.rstrip(), name, number), self.label(-1))
                offset += len(line)

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, index: int) -> Row:
        with self._open() as file:
            return _read_at(file, self._offsets[index])

    def __iter__(self) -> Iterator[Row]:
        with self._open() as file:
            yield from (_read_at(file, offset) for offset in self._offsets)

    def label(self, index: int) -> str:
        return f"line {self._line_numbers[index]} of {self._name}"

    def _open(self) -> BinaryIO:
        if not self._path.exists() or self._read_stamp() != self._stamp:
            raise InputError(f"{self._name} changed while it was in use. Train on a copy that nothing writes to.")
        return self._path.open("rb")

    def _read_stamp(self) -> tuple[int, int]:
        status = self._path.stat()
        return status.st_size, status.st_mtime_ns


def read_json(path: Path, name: str) -> Rows:
    """An array of objects, or JSON lines. The content decides, since either suffix is used for both."""
    with path.open("rb") as file:
        start = _skip_bom(file)
        while (first := file.read(1)).isspace():
            pass
        if first != b"[":
            return JsonLines(path, name)
        file.seek(start)
        return ListRows(_parse(file.read(), name, 1), name)


READERS: dict[str, Callable[[Path, str], Rows]] = {".json": read_json, ".jsonl": read_json}


def read_file(path: Path, name: str) -> Rows:
    """The rows of a file, which messages call `name`."""
    reader = READERS.get(path.suffix.lower())
    if reader is None:
        raise InputError(
            f"Cannot read {name}: a data file must end in {' or '.join(READERS)}. Convert it, or name its folder."
        )
    try:
        rows = reader(path, name)
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror}.") from error
    if not len(rows):
        raise InputError(f"{name} is empty: it holds no rows.")
    return rows


def _skip_bom(file: BinaryIO) -> int:
    has_bom = file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8
    return file.seek(len(codecs.BOM_UTF8) if has_bom else 0)


def _read_at(file: BinaryIO, offset: int) -> Row:
    file.seek(offset)
    return json.loads(file.readline())


def _parse(data: bytes, name: str, first_line: int) -> Any:
    """Parse JSON that starts on line `first_line` of its file."""
    try:
        text = data.decode()
        value = json.loads(text)
        if _SURROGATE_ESCAPE.search(text):  # half of a pair is valid JSON, but no tokenizer takes it
            json.dumps(value, ensure_ascii=False).encode()
        return value
    except UnicodeDecodeError as error:
        line, fault = data.count(b"\n", 0, error.start), "the text is not UTF-8. Save the file as UTF-8."
    except UnicodeEncodeError as error:
        escape = f"\\u{ord(error.object[error.start]):04x}"
        line = text.count("\n", 0, _find_unpaired(text, escape))
        fault = f"{escape} is half of a character. Remove it."
    except json.JSONDecodeError as error:
        line = error.lineno - 1
        fault = (
            f"broken JSON at column {error.colno} ({error.msg}). "
            "The file must hold one object on each line, or one array of objects."
        )
    except (RecursionError, ValueError):
        line, fault = 0, "the JSON is nested too deeply, or holds a number that is too long."
    raise InputError(f"In line {first_line + line} of {name}: {fault}")


def _find_unpaired(text: str, escape: str) -> int:
    pair = r"\\ud[89ab]..\\ud[c-f].."
    matches = re.finditer(f"{pair}|({re.escape(escape)})", text, re.IGNORECASE)
    return next((match.start() for match in matches if match[1]), 0)
