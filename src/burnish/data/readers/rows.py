"""A dataset as `Rows`: numbered dicts that can say where they came from, within bounds on size and depth."""

import json
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, islice
from pathlib import Path
from typing import Any

import xxhash

from burnish.chat.messages import MAX_DEPTH
from burnish.errors import InputError

MAX_CHARACTERS = 16_000_000
TOO_BIG = f"the row is longer than the limit of {MAX_CHARACTERS:,} characters. Split it or remove it."
TOO_DEEP = f"the row is nested too deeply: the limit is {MAX_DEPTH} levels. Flatten it or remove it."
Row = dict[str, Any]
_CHUNK_SIZE = 256
_NUM_TRIED = 100  # rows, for one that can be parsed


class _Labelled(ABC):
    @abstractmethod
    def label(self, index: int) -> str:
        """Return how a message names this row."""

    @contextmanager
    def blame(self, index: int) -> Iterator[None]:
        """Put this row's label on any `InputError` raised inside."""
        try:
            yield
        except InputError as error:
            raise InputError(f"In {self.label(index)}: {error}") from error


@dataclass(frozen=True)
class Origin:
    """Where rows come from, as messages spell it."""

    name: str | None = None  # of the file
    by_line: bool = False  # whether a line's number is enough to find a row
    folder: Path = field(default=Path(), repr=False)  # what a path in a row is relative to

    def label(self, row: int, line: int = 0) -> str:
        if self.by_line:
            return f"line {line} of {self.name}"
        return f"row {row}" + (f" of {self.name}" if self.name else "") + (f" (line {line})" if line > 1 else "")


@dataclass(frozen=True)
class Chunk(_Labelled):
    """Consecutive rows as they are stored. They are parsed and checked by whichever process iterates over them."""

    start: int  # the number of the first row in the dataset
    records: Sequence[Any]
    parse: Callable[[Any], Row]
    origin: Origin = Origin()
    lines: Sequence[int] = ()
    progress: float | None = None  # the share of the source that has been read, this chunk included
    num_before: int = 0  # rows of the dataset in earlier files
    part: int = 0  # which of the dataset's `parts` the rows are from
    numbers: Sequence[int] = ()  # the rows' own numbers in their file, if some were left out

    def __len__(self) -> int:
        return len(self.records)

    def __iter__(self) -> Iterator[Row]:
        for index, record in enumerate(self.records, self.start):
            with self.blame(index):
                row = self.parse(record)
            yield row

    def label(self, index: int) -> str:
        place = index - self.start
        return self.origin.label(self._number(place), self.lines[place] if self.lines else 0)

    def only(self, places: Sequence[int]) -> "Chunk":
        """Return the rows at these places in the chunk, with the labels that they had."""
        return replace(
            self,
            records=[self.records[place] for place in places],
            lines=[self.lines[place] for place in places] if self.lines else (),
            numbers=[self._number(place) for place in places],
        )

    def _number(self, place: int) -> int:
        return self.numbers[place] if self.numbers else self.start + place - self.num_before


class Rows(_Labelled):
    """A dataset. Every read gives fresh dicts and lists, so no reader can change the user's data."""

    origin = Origin()
    is_stream = False  # if so it may be endless, and has no length or indexing
    is_transformed = False  # if so the user's code makes each row as it is read, perhaps differently each time
    is_prepared = False  # if so its `input_ids` and `labels` are trained as they are, whatever else it holds
    stored_columns: tuple[str, ...] = ()  # the names that its first rows had, if the user chose among them

    @abstractmethod
    def chunks(self, size: int) -> Iterator[Chunk]:
        """Return all rows in order, lazily, at most `size` at a time."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, index: int) -> Row: ...

    def as_given(self, index: int) -> Row:
        """Return a row as the user's own code would read it from the dataset, with its images decoded."""
        return self[index]

    def by_number(self, count: int | None) -> "Rows":
        """Return rows that can be read by number: these, or the first `count` or more of a stream, held in memory."""
        if not self.is_stream:
            return self
        taken = self.holder()
        for chunk in self.chunks(min(count or _CHUNK_SIZE, _CHUNK_SIZE)):
            taken.keep(chunk)
            if count and chunk.start + len(chunk) >= count:
                break
        return taken

    def holder(self) -> "TakenRows":
        """Return a place to keep this stream's chunks, whose rows can then be read by number."""
        return TakenRows()

    @property
    def length(self) -> int | None:
        """The number of rows, if it is known without reading them."""
        return None if self.is_stream else len(self)

    @property
    def name(self) -> str | None:
        """The files or the hub dataset that the rows come from, if they know."""
        return self.origin.name

    def fingerprint(self) -> str | None:
        """Return a hash of all that the rows and their labels depend on, or None where that cannot be known."""
        return None

    def __iter__(self) -> Iterator[Row]:
        return (row for chunk in self.chunks(_CHUNK_SIZE) for row in chunk)

    def first(self) -> Row:
        [row] = self.first_chunk
        return row

    @cached_property
    def first_chunk(self) -> Chunk:
        """The first row that can be parsed, alone, with its label and the number 0. Failing that, the first row."""
        first = None
        for chunk in islice(self.chunks(1), _NUM_TRIED):
            first = first or chunk
            with suppress(InputError):
                chunk.parse(chunk.records[0])
                return replace(chunk.only([0]), start=0)
        if first:
            return first
        raise InputError(f"{self.origin.name or 'The dataset'} is empty: it holds no rows.")

    def label(self, index: int) -> str:
        return self.origin.label(index)

    def parts(self) -> list["Rows"]:
        """Return the files or datasets that were joined to make this one. Each may have columns of its own."""
        return [self]

    def part_of(self, index: int) -> int:
        """Return which of `parts` this row is from."""
        return 0


class ListRows(Rows):
    """The rows of a list of dicts."""

    def __init__(self, rows: Sequence[Any]) -> None:
        self._rows = rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Row:
        row = self._rows[index]
        with self.blame(index):
            return fresh_row(row)

    def chunks(self, size: int) -> Iterator[Chunk]:
        for start in range(0, len(self), size):
            yield Chunk(start, self._rows[start : start + size], fresh_row, progress=min((start + size) / len(self), 1))

    def fingerprint(self) -> str | None:
        try:
            return digest(json.dumps(chunk.records).encode() for chunk in self.chunks(_CHUNK_SIZE))
        except (TypeError, ValueError, RecursionError):
            return None


class JoinedRows(Rows):
    """Files or datasets end to end, whose rows keep their labels. `streaming` reads no more than a run needs."""

    def __init__(self, parts: Sequence[Rows], *, streaming: bool = False) -> None:
        self._parts = [part for rows in parts for part in rows.parts()]
        self.is_stream = streaming or any(rows.is_stream for rows in parts)
        self._reached: dict[int, int] = {}  # where each part starts, as far as they have been read

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Row:
        part, offset = self._place(index)
        return self._parts[part][offset]

    @property
    def length(self) -> int | None:
        return None if self.is_stream or any(part.length is None for part in self._parts) else len(self)

    def chunks(self, size: int) -> Iterator[Chunk]:
        start = 0
        for number, part in enumerate(self._parts):
            num_before = self._reached[number] = start
            for chunk in part.chunks(size):
                progress = (number + (chunk.progress or 0)) / len(self._parts)
                yield replace(chunk, start=start, num_before=num_before, progress=progress, part=number)
                start += len(chunk)

    @property
    def name(self) -> str | None:
        return ", ".join(filter(None, (part.name for part in self._parts))) or None

    def fingerprint(self) -> str | None:
        parts = [None if self.is_stream else part.fingerprint() for part in self._parts]
        return None if None in parts else digest([repr(parts).encode()])

    def label(self, index: int) -> str:
        part, offset = self._place(index)
        return self._parts[part].label(offset)

    def parts(self) -> list[Rows]:
        return self._parts

    def part_of(self, index: int) -> int:
        return self._place(index)[0]

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *accumulate(map(len, self._parts))]

    def _place(self, index: int) -> tuple[int, int]:
        """Return a row's part and its number there. In a stream, only rows that have been read can be placed."""
        starts = [*self._reached.values()] or [0] if self.is_stream else self._starts
        index = index if self.is_stream else range(len(self))[index]
        number = bisect_right(starts, index) - 1
        return number, index - starts[number]


class TakenRows(Rows):
    """Chunks of a stream that are kept, in order, so that their rows can be read by number."""

    def __init__(self, decode: Callable[[Any], Row] | None = None) -> None:
        self._chunks: list[Chunk] = []
        self._decode = decode  # makes of a stored record the row that the user's own code would read

    def keep(self, chunk: Chunk) -> None:
        self._chunks.append(chunk)

    def __len__(self) -> int:
        return sum(map(len, self._chunks))

    def __getitem__(self, index: int) -> Row:
        chunk = self._holding(index)
        with chunk.blame(index):
            return chunk.parse(chunk.records[index - chunk.start])

    def as_given(self, index: int) -> Row:
        chunk = self._holding(index)
        return self._decode(chunk.records[index - chunk.start]) if self._decode else self[index]

    def chunks(self, size: int) -> Iterator[Chunk]:
        raise TypeError("These rows are read only by number.")

    def label(self, index: int) -> str:
        return self._holding(index).label(index)

    def part_of(self, index: int) -> int:
        return self._holding(index).part

    def _holding(self, index: int) -> Chunk:
        return self._chunks[bisect_right(self._chunks, index, key=lambda chunk: chunk.start) - 1]


def digest(blocks: Iterable[bytes]) -> str:
    state = xxhash.xxh3_128()
    for block in blocks:
        state.update(block)
    return state.hexdigest()


def check_bounds(value: Any) -> None:
    """Refuse a value past either bound. Each item of a list or dict counts as a character, so cycles end too."""
    level, size = [value], 0
    for _ in range(MAX_DEPTH + 1):
        below: list[Any] = []
        for item in level:
            if isinstance(item, str):
                size += len(item)
            elif isinstance(item, dict | list | tuple):
                size += len(item)
                below += item.values() if isinstance(item, dict) else item
            if size > MAX_CHARACTERS:
                raise InputError(TOO_BIG)
        if not below:
            return
        level = below
    raise InputError(TOO_DEEP)


def require_object(row: Any) -> None:
    if not isinstance(row, dict | Mapping):
        raise InputError(f'a row must be an object such as {{"text": "..."}}, not {type(row).__name__}.')


def fresh_row(row: Any) -> Row:
    """Return a checked copy of a row that the user holds."""
    require_object(row)
    row = dict(row)
    check_bounds(row)
    return _copied(row)


def _copied(value: Any) -> Any:
    """Return a copy of the dicts and lists in `value`. Other objects are shared, since they may not bear copying."""
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    if type(value) is list:
        return [_copied(item) for item in value]
    return value
