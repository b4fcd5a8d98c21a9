"""Stores encoded rows in one memory-mapped file, at four bytes a token, and finds rows with the same tokens."""

import json
import mmap
import struct
import zlib
from bisect import bisect_left
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from itertools import pairwise
from typing import IO, Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from burnish.data.readers.rows import Row, Rows
from burnish.data.report import Report
from burnish.errors import InputError
from burnish.sequence import FloatArray, IntArray, Sequence, Unit

FORMAT_VERSION = 1
Hashes = NDArray[np.uint64]
_UNKNOWN = 0  # the hash of a row with images or videos, which its tokens say nothing of
_RECENT_ROWS = 2  # a row's sequences are asked for one by one, and KTO's mismatch takes from the row before
_FOOTER = struct.Struct("<IQQI")
_HASHED_AT_ONCE = 256  # rows
_VALUE = np.dtype("<u4")
# `labels` is where the targets are among the values, or -1 in the usual case that they are the sequence's own tokens.
_ENTRY = [("row", "<i8"), ("start", "<i8"), ("length", "<i4"), ("num_targets", "<i4"), ("labels", "<i8")]


class MediaRows:
    """Encodes the rows with these `numbers` again when a step needs their pixels, which are not stored."""

    def __init__(self, rows: Rows, numbers: Iterable[int], encode: Callable[[Row, int], Unit]) -> None:
        self._rows, self.numbers = rows, frozenset(numbers)
        self._encode = encode
        self._made = lru_cache(_RECENT_ROWS)(self._make)

    def with_media(self, stored: Sequence, row: int, position: int) -> Sequence:
        """Return `stored`, which is the row's sequence at `position`, with its media."""
        made = self._made(row)[position : position + 1]
        if not made or not np.array_equal(made[0].tokens, stored.tokens):
            raise InputError(
                f"In {self._rows.label(row)}: the row, its images or the processor changed after it was prepared. "
                "Train on data that nothing writes to, and that no random transform resizes."
            )
        return replace(stored, media=made[0].media)

    def _make(self, number: int) -> Unit:
        row = self._rows[number]
        with self._rows.blame(number):
            return self._encode(row, number)


class Examples:
    """The sequences of each row that was kept. They stay readable once the file is closed, replaced or deleted."""

    def __init__(self, file: IO[bytes]) -> None:
        data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        _, values_size, table_size, _ = _FOOTER.unpack(data[-_FOOTER.size :])
        summary: dict[str, Any] = json.loads(bytes(data[values_size + table_size : -_FOOTER.size]))
        self.report = Report(**summary["report"])
        self.columns: tuple[str, ...] = tuple(summary["columns"])  # every name in any row's `Encoded.columns`
        self.notices: list[tuple[int, str]] = summary["notices"]  # the level and text of what encoding logged
        self.highest_token: int = summary["highest"]
        self._numbers = tuple(summary["numbers"])
        self._values = np.frombuffer(data[:values_size], _VALUE)
        self._table = np.frombuffer(data[values_size : values_size + table_size], _entry_type(self._numbers))
        self._starts = np.flatnonzero(np.diff(self._table["row"], prepend=-1, append=-1))
        self.media_rows: MediaRows | None = None  # set if some rows have images or videos

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, index: int) -> Unit:
        index = range(len(self))[index]
        return tuple(map(self.sequence, range(self._starts[index], self._starts[index + 1])))

    def __iter__(self) -> Iterator[Unit]:
        return (self[index] for index in range(len(self)))

    @property
    def row_numbers(self) -> IntArray:
        """Which row of the dataset each example came from."""
        return self._table["row"][self._starts[:-1]]

    def sequence(self, index: int) -> Sequence:
        """Return one sequence, counting through those of all examples."""
        row, start, length, num_targets, labels, numbers = self._table[index].tolist()
        values = self._values[start : start + length]
        stored = Sequence.from_mask(values >> 1, values & 1)
        if labels >= 0:
            targets = (self._values[labels : labels + num_targets] >> 1).astype(np.int64)
            stored = Sequence(stored.tokens, stored.at, targets)
        if self._numbers:
            stored = stored.with_columns(**dict(zip(self._numbers, numbers, strict=True)))
        if self.media_rows is None or row not in self.media_rows.numbers:
            return stored
        return self.media_rows.with_media(stored, row, int(index) - bisect_left(self.owners, row))

    def stored_tokens(self, index: int) -> IntArray:
        """Return the token ids of `sequence(index)` without opening any image."""
        entry = self._table[index]
        return (self._values[entry["start"] : entry["start"] + entry["length"]] >> 1).astype(np.int64)

    def first_with_media(self) -> tuple[int, Sequence] | None:
        """Return the first sequence that has images or videos, and its row."""
        numbers = np.flatnonzero(np.isin(self.owners, [*self.media_rows.numbers])).tolist() if self.media_rows else []
        return next(((int(self.owners[n]), s) for n in numbers if (s := self.sequence(n)).media), None)

    def column(self, name: str) -> FloatArray:
        """Return the number that each sequence holds under `name`."""
        return self._table["numbers"][:, self._numbers.index(name)]

    @property
    def owners(self) -> IntArray:
        """Which row of the dataset each sequence came from."""
        return self._table["row"]

    @property
    def lengths(self) -> IntArray:
        return self._table["length"]

    @property
    def num_targets(self) -> IntArray:
        return self._table["num_targets"]

    def holding(self, row: int) -> list[int]:
        """Return the examples that have tokens of this row of the dataset."""
        return np.flatnonzero(self.row_numbers == row).tolist()

    def digest(self, count: int) -> str:
        """Return a hash of the first `count` sequences, equal however far a stream was read after them."""
        table = self._table[:count]
        state = xxhash.xxh3_64(b"".join(table[name].tobytes() for name in ("row", "length", "numbers")))
        ends = table["start"] + table["length"]
        breaks = np.flatnonzero(table["start"][1:] != ends[:-1])  # where a block's labels lie between
        for start, stop in zip(table["start"][np.r_[0, breaks + 1]], ends[np.r_[breaks, -1]], strict=True):
            state.update(self._values[start:stop].data)
        return state.hexdigest()

    def row_hashes(self) -> tuple[IntArray, Hashes]:
        """Return the number of each row that was kept, and a hash of its tokens."""
        edges = [*self._starts[:-1:_HASHED_AT_ONCE].tolist(), len(self._table)]
        with_media = self.media_rows.numbers if self.media_rows else ()
        parts = [hash_rows(self._values, self._table[a:b], with_media) for a, b in pairwise(edges)]
        return self.owners[self._starts[:-1]], np.concatenate(parts)

    def longest(self) -> tuple[int, int]:
        """Return the row number and the length of the longest sequence."""
        entry = self._table[self._table["length"].argmax()]
        return int(entry["row"]), int(entry["length"])

    def longest_prompt(self, member: int = 0) -> int:
        """Return the most tokens before the targets, among the sequences at this place in their examples."""
        indices = self._starts[:-1] + member
        untrained = self._table["length"][indices] - self.num_targets[indices]
        return len(self.sequence(indices[untrained.argmax()]).prompt.tokens)


@dataclass(frozen=True, eq=False)
class Block:
    """Some sequences as they are stored, with offsets into their own values."""

    values: NDArray[np.uint32]
    table: np.ndarray

    @classmethod
    def pack(cls, rows: list[int], sequences: list[Sequence], numbers: tuple[str, ...]) -> "Block":
        """Pack sequences, of which `sequences[i]` came from the row with the number `rows[i]`."""
        table = np.zeros(len(sequences), _entry_type(numbers))
        if not sequences:
            return cls(np.zeros(0, _VALUE), table)
        lengths, counts = np.array([(len(sequence.tokens), len(sequence.at)) for sequence in sequences]).T
        table["row"], table["length"], table["num_targets"], table["labels"] = rows, lengths, counts, -1
        table["start"] = lengths.cumsum() - lengths
        table["numbers"] = [[sequence.columns[name] for name in numbers] for sequence in sequences]
        values = np.concatenate([sequence.tokens for sequence in sequences]) << 1
        targets = np.concatenate([sequence.targets for sequence in sequences]) << 1
        trained = np.concatenate([sequence.at for sequence in sequences]) + np.repeat(table["start"], counts) + 1
        if not np.array_equal(values[trained], targets):
            table["labels"] = len(values) + counts.cumsum() - counts
            values = np.concatenate([values, targets])
        values[trained] |= 1
        return cls(values.astype(_VALUE), table)


class StoreWriter:
    """Fills a file block by block. Only the table stays in memory, at 32 bytes a sequence."""

    def __init__(self, file: IO[bytes], numbers: tuple[str, ...]) -> None:
        self._file, self._numbers = file, numbers
        self._table = bytearray()
        self._num_values = self._checksum = self._highest = 0

    def append(self, block: Block) -> None:
        table = block.table.copy()
        table["start"] += self._num_values
        table["labels"][table["labels"] >= 0] += self._num_values
        self._table += table.tobytes()
        self._num_values += len(block.values)
        self._highest = max(self._highest, int(block.values.max(initial=0)) >> 1)
        self._write(block.values.tobytes())

    def row_numbers(self, places: IntArray) -> IntArray:
        """Return the dataset's numbers of the kept rows at these places."""
        owners = np.frombuffer(self._table, _entry_type(self._numbers))["row"]
        return owners[np.r_[True, owners[1:] != owners[:-1]]][places] if len(places) else places

    def finish(self, report: Report, columns: list[str], notices: list[tuple[int, str]]) -> None:
        table = np.frombuffer(self._table, _entry_type(self._numbers))
        report.measure(table["length"], table["num_targets"])
        summary = {"numbers": self._numbers, "highest": self._highest, "columns": columns, "notices": notices}
        self._write(self._table)
        self._write(json.dumps(summary | {"report": asdict(report)}).encode())
        sizes = self._num_values * _VALUE.itemsize, len(self._table)
        self._file.write(_FOOTER.pack(FORMAT_VERSION, *sizes, self._checksum))
        self._file.flush()

    def _write(self, data: bytes | bytearray) -> None:
        self._checksum = zlib.crc32(data, self._checksum)
        self._file.write(data)


def verify(file: IO[bytes]) -> None:
    """Raise a `ValueError` unless the file is whole, and of this format."""
    left = file.seek(0, 2) - _FOOTER.size
    file.seek(0)
    checksum = 0
    while left > 0 and (piece := file.read(min(left, 1 << 20))):
        checksum, left = zlib.crc32(piece, checksum), left - len(piece)
    if left or _FOOTER.unpack(file.read())[::3] != (FORMAT_VERSION, checksum):
        raise ValueError("it is damaged")


def hash_rows(values: NDArray[np.uint32], table: np.ndarray, with_media: Container[int]) -> Hashes:
    """Return one hash for each row in `table`, which is a store's table or a part of it."""
    if not len(table):
        return np.zeros(0, np.uint64)
    firsts = np.flatnonzero(np.diff(table["row"], prepend=-1, append=-1))
    offset, ends = table["start"][0], table["start"] + table["length"]
    tokens = (values[offset : ends[-1]] >> 1).data
    spans = table["row"][firsts[:-1]], table["start"][firsts[:-1]] - offset, ends[firsts[1:] - 1] - offset
    hashes = [
        _UNKNOWN if row in with_media else xxhash.xxh3_64_intdigest(tokens[start:stop])
        for row, start, stop in zip(*(span.tolist() for span in spans), strict=True)
    ]
    return np.array(hashes, np.uint64)


def repeated(hashes: Hashes) -> IntArray:
    """Return the places of the hashes that also stand earlier."""
    ordered = np.sort(hashes)
    shared = ordered[1:][ordered[1:] == ordered[:-1]]
    places = found_in(hashes, shared)  # usually few, so that only these are sorted with their places
    return np.delete(places, np.unique(hashes[places], return_index=True)[1])


def found_in(hashes: Hashes, ordered: Hashes) -> IntArray:
    """Return the places of the hashes that are among `ordered`, which ascend."""
    if not len(ordered):
        return np.zeros(0, np.int64)
    nearest = ordered.take(ordered.searchsorted(hashes), mode="clip")
    return np.flatnonzero((nearest == hashes) & (hashes != _UNKNOWN))


def _entry_type(numbers: tuple[str, ...]) -> np.dtype:
    return np.dtype([*_ENTRY, ("numbers", "<f4", (len(numbers),))])
