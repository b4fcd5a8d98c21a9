"""Reads JSON lines and JSON arrays, without Arrow, whose type inference would change nested values."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

from burnish.chat.messages import MAX_DEPTH
from burnish.data.readers.rows import MAX_CHARACTERS, TOO_BIG, TOO_DEEP, Origin, Row, check_bounds, require_object
from burnish.data.readers.text_files import Record, TextFile, check_repeat, checked
from burnish.errors import InputError

_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_NOT_SPACE = re.compile(r"\S")
_BLOCK_SIZE = 1 << 20
_SHAPES = "The file must hold one object on each line, or one array of objects."


def _as_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        for key, item in pairs:
            if item is not value[key] and item != value[key]:
                check_repeat(key, f"an object has the key {key!r:.60} twice, with different values. Keep one.")
    return value


_DECODER = json.JSONDecoder(object_pairs_hook=_as_object)
_SCANNER = json.JSONDecoder()  # only finds where a value ends


def read_json(path: Path, name: str) -> TextFile:
    """Open a JSON file. Its content decides between the shapes, since either suffix is used for all of them."""
    lines = TextFile(path, Origin(name, by_line=True), _parse_row)
    with lines.open() as file:
        window = _Window(file)
        if window.peek() == "[":
            return JsonArray(path, Origin(name), _parse_row)
        with suppress(InputError):
            if "\n" in window.take_value():
                return JsonObjects(path, Origin(name), _parse_row)
    return lines


def parse_json(text: str) -> Any:
    """Parse JSON within the bounds on nesting. Bad syntax raises a `JSONDecodeError`, for the caller to word."""
    value, end = _decode(_DECODER, text, len(text) - len(text.lstrip()))
    if text[end:].strip():
        raise json.JSONDecodeError("Extra data", text, end)
    if text.count("[") + text.count("{") > MAX_DEPTH:
        check_bounds(value)
    if _SURROGATE_ESCAPE.search(text):  # half of a pair is valid JSON, but no tokenizer takes it
        try:
            json.dumps(value, ensure_ascii=False).encode()
        except UnicodeEncodeError as error:
            raise InputError(f"\\u{ord(error.object[error.start]):04x} is half of a character. Remove it.") from None
    return value


def _decode(decoder: json.JSONDecoder, text: str, start: int) -> tuple[Any, int]:
    try:
        return decoder.raw_decode(text, start)
    except (json.JSONDecodeError, InputError):
        raise
    except RecursionError:
        raise InputError(TOO_DEEP) from None
    except ValueError:
        raise InputError("a number has too many digits. Write it as a string.") from None


def _parse_row(text: str) -> Row:
    try:
        row = parse_json(text)
    except json.JSONDecodeError as error:
        start = text[max(error.pos - 20, 0) : error.pos + 20].strip()
        raise InputError(f"broken JSON at column {error.pos + 1}, near {start!r} ({error.msg}). {_SHAPES}") from None
    require_object(row)
    return row


class JsonObjects(TextFile):
    """Indented objects one after another, as jq prints them."""

    def records(self, file: TextIO) -> Iterator[Record]:
        window = _Window(file)
        while window.peek():
            yield self._take(window)

    def _take(self, window: "_Window") -> Record:
        line = window.line
        try:
            text = window.take_value()
        except InputError as error:
            raise self.fault(window.line, str(error)) from None
        return checked(line, text, text)


class JsonArray(JsonObjects):
    def records(self, file: TextIO) -> Iterator[Record]:
        window = _Window(file)
        window.take("[")
        while window.peek() not in ("]", ""):
            yield self._take(window)
            if not window.take(","):
                break
        if not window.take("]"):
            what = "a comma is missing before this row" if window.peek() else "the file ends before the array's ]"
            raise self.fault(window.line, f"broken JSON: {what}. {_SHAPES}")
        if window.peek():
            raise self.fault(window.line, f"there is more after the array's end. {_SHAPES}")


class _Window:
    """The part of a file around the reading position, so that an array of any size is taken a value at a time."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._text, self._at = file, "", 0
        self.line = 1

    def peek(self) -> str:
        """Return the next character that is not a space, or nothing at the file's end."""
        while not (match := _NOT_SPACE.search(self._text, self._at)):
            self._move_to(len(self._text))
            if not self._extend():
                return ""
        self._move_to(match.start())
        return match[0]

    def take(self, mark: str) -> bool:
        found = self.peek() == mark
        self._at += found
        return found

    def take_value(self) -> str:
        while True:
            try:
                start, (_, end) = self._at, _decode(_SCANNER, self._text, self._at)
            except json.JSONDecodeError as error:
                # A value that the window cuts short fails in a string, or within its last word or escape.
                may_be_cut = error.msg.startswith("Unterminated") or len(self._text) - error.pos < 16
                if may_be_cut and len(self._text) - self._at > MAX_CHARACTERS:
                    raise InputError(TOO_BIG) from None
                if not (may_be_cut and self._extend()):
                    near = self._text[max(error.pos - 20, self._at) : error.pos + 20].strip()
                    self._move_to(error.pos)
                    raise InputError(f"broken JSON near {near!r} ({error.msg}). {_SHAPES}") from None
            else:
                self._move_to(end)
                return self._text[start:end]

    def _move_to(self, position: int) -> None:
        self.line += self._text.count("\n", self._at, position)
        self._at = position

    def _extend(self) -> bool:
        """Read at least as much again as is unread, so that a long value is parsed only a few times."""
        if more := self._file.read(max(_BLOCK_SIZE, len(self._text) - self._at)):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)
