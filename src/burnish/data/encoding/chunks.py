"""Encodes one chunk of rows, which is all that a worker does, and adds the chunks up."""

from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np

from burnish.chat import Chat, unread
from burnish.data.formats.base import Encoded, Format
from burnish.data.readers.rows import Chunk, TakenRows
from burnish.data.report import DroppedRowError, Fault, Faults, Finding, Report
from burnish.data.schema.recognition import FileSchemas
from burnish.data.schema.row_schemas import RowSchema
from burnish.data.store.examples import Block, Hashes, StoreWriter, hash_rows, repeated
from burnish.errors import InputError, UserCodeError
from burnish.runtime.logs import Notice
from burnish.sequence import Sequence

_ENOUGH_ROWS = 1000  # read after the first fault, if the data is a stream or no row can be read
_MOST_DROPPED = 10_000  # faulty rows before the first good one


@dataclass
class EncodedChunk:
    """What a worker sends back for one chunk."""

    findings: list[tuple[Finding, str]] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    columns: dict[str, None] = field(default_factory=dict)
    with_media: list[int] = field(default_factory=list)  # the rows, kept or not, that have images or videos
    plain_row: str | None = None  # the first row of a file, if it is text that bypasses the chat template
    left_out: dict[str, None] = field(init=False)
    block: Block = field(init=False)
    hashes: Hashes = field(init=False)  # of each row that is kept
    num_examples: float = field(init=False)  # at least how many places in a batch the kept rows fill

    @property
    def num_kept(self) -> int:
        return len(self.hashes)


def encode_chunk(chunk: Chunk, *, chat: Chat, format: Format, schemas: FileSchemas) -> EncodedChunk:
    done, schema = EncodedChunk(), schemas[chunk.part]
    row_numbers, sequences, refused = list[int](), list[Sequence](), schemas.refused_rows(chunk)
    with unread.collecting() as done.left_out:
        for number, record in enumerate(chunk.records, chunk.start):
            num_opened = schema.media_loader.num_opened
            try:
                if number in refused:
                    raise refused[number]
                encoded = format.encode(chunk.parse(record), schema, chat)
            except DroppedRowError as dropped:
                encoded = Encoded((), (dropped.finding,))
            except UserCodeError:  # more likely a bug than a bad row, and its traceback is wanted
                with chunk.blame(number):
                    raise
            except InputError as error:
                done.faults.append(Fault.of(chunk.label(number), error))
                continue
            if schema.media_loader.num_opened > num_opened:
                done.with_media.append(number)
            for sequence in encoded.sequences:
                sequences.append(replace(sequence, media=()) if sequence.media else sequence)
                row_numbers.append(number)
            for finding in encoded.findings:
                done.findings.append((finding, chunk.label(number)))
            if encoded.columns:
                done.columns |= dict.fromkeys(encoded.columns)
        if chunk.start == chunk.num_before and sequences and chat.has_template and not done.with_media:
            texts = _plain_texts(chunk, row_numbers[0], sequences[0], chat, format, schema)
            if texts and not any(map(chat.is_rendered, texts)):
                done.plain_row = chunk.label(row_numbers[0])
    done.block = Block.pack(row_numbers, sequences, format.numbers)
    done.hashes = hash_rows(done.block.values, done.block.table, set(done.with_media))
    done.num_examples = format.min_examples(done.num_kept, done.block.table["length"])
    return done


class EncodingTotals:
    """Adds the encoded chunks to the store and the report, and refuses the data if its rows have faults."""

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
        report.num_rows += len(chunk)
        report.num_kept += done.num_kept
        report.leave_out(done.left_out)
        report.plain_rows += filter(None, [done.plain_row])
        for finding, label in done.findings:
            report.note(finding, label)
        for fault in done.faults:
            self._faults.add(fault)
            report.note(Finding.FAULTY, fault.label)
        if self._faults.count:
            self._num_since_fault += len(chunk)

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


def _plain_texts(
    chunk: Chunk, number: int, sequence: Sequence, chat: Chat, format: Format, schema: RowSchema
) -> list[str]:
    """Return the texts that a row has in place of messages. The user's code runs once a row, so its text is decoded."""
    if format.runs_user_code:
        return [chat.decode(sequence.tokens[:-1], verbatim=True)]
    values = schema.read(chunk.parse(chunk.records[number - chunk.start]))
    return [text for name in ("text", "prompt", "chosen") if isinstance(text := values.get(name), str)]
