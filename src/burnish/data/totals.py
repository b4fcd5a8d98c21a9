"""Adds up a pass, chunk by chunk: the store, the report, and the faults that refuse the data."""

from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from burnish.data.duplicates import repeated
from burnish.data.encoded_chunk import EncodedChunk
from burnish.data.faults import Faults
from burnish.data.report import Finding, Report
from burnish.data.rows import Chunk, TakenRows
from burnish.data.store import StoreWriter
from burnish.errors import InputError
from burnish.notices import Notice

_ENOUGH_ROWS = 1000  # to learn the faults of a stream, which may be endless, or that no row can be read
_MOST_DROPPED = 10_000  # faulty rows before the first good one


class EncodingTotals:
    def __init__(self, report: Report, writer: StoreWriter, *, drop_bad_rows: bool, is_stream: bool) -> None:
        self.report, self._writer, self._drops, self._is_stream = report, writer, drop_bad_rows, is_stream
        self._columns: dict[str, None] = {}
        self._faults, self._hashes = Faults(), array("Q")
        self._labels = TakenRows()  # without the rows, so that a duplicate is named with no second look at its file
        self._num_since_fault = 0

    def add(self, chunk: Chunk, done: EncodedChunk) -> None:
        self._writer.append(done.block)
        self._columns |= done.columns
        self._hashes.frombytes(done.hashes.tobytes())
        self._labels.keep(replace(chunk, records=(), lines=array("I", chunk.lines), numbers=array("I", chunk.numbers)))
        report = self.report
        report.num_rows += done.num_rows
        report.num_kept += done.num_kept
        report.leave_out(done.left_out)
        report.plain_rows += filter(None, [done.plain_row])
        for finding, label in done.findings:
            report.note(finding, label)
        for fault in done.faults:
            self._faults.add(fault)
            report.note(Finding.FAULTY, fault.label)
        if self._faults.count:
            self._num_since_fault += done.num_rows

    @property
    def has_seen_enough(self) -> bool:
        """Whether the data will be refused, and reading on would tell little more."""
        are_all_faulty = self._faults.count == self.report.num_rows
        if self._drops:
            return are_all_faulty and self.report.num_rows >= _MOST_DROPPED
        return (are_all_faulty or self._is_stream) and self._num_since_fault >= _ENOUGH_ROWS

    @contextmanager
    def refusing(self) -> Iterator[None]:
        """Raise the faults that were added inside, before any other that ended the pass."""
        try:
            yield
        except InputError as error:
            if self._faults.count and not self._drops:
                faults = self._faults.error(self.report.num_rows, is_whole=False)
                raise InputError(f"{faults}\n{error}") from error.__cause__
            raise
        if self._faults.count and (not self._drops or self._faults.count == self.report.num_rows):
            raise self._faults.error(self.report.num_rows, is_whole=not (self._is_stream or self.has_seen_enough))

    def finish(self, notices: list[Notice], purpose: str) -> None:
        report = self.report
        report.faults = self._faults.kinds
        if not report.num_kept:
            raise InputError(f"No row is left to {purpose}. {report}")
        duplicates = self._writer.row_numbers(repeated(np.frombuffer(self._hashes, np.uint64)))
        report.notice("with the same tokens as an earlier row", duplicates, self._labels.label)
        self._writer.finish(report, list(self._columns), notices)
