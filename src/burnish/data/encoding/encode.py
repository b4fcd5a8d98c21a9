"""Encodes a dataset's rows and stores them, using the cache if it can and worker processes once that pays."""

import json
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np

from burnish.chat import Chat, unread
from burnish.data.encoding.chunks import EncodedChunk, EncodingTotals, encode_chunk
from burnish.data.encoding.workers import Workers, can_fork
from burnish.data.formats.base import Format
from burnish.data.readers.media_files import MediaLoader
from burnish.data.readers.rows import Chunk, Row, Rows, TakenRows
from burnish.data.report import Report
from burnish.data.schema.columns import fold
from burnish.data.schema.recognition import FileSchemas
from burnish.data.schema.visuals import MEDIA_COLUMNS
from burnish.data.store import cache
from burnish.data.store.examples import Examples, MediaRows, StoreWriter, found_in
from burnish.distributed.collectives import together
from burnish.distributed.world import world
from burnish.errors import InputError
from burnish.runtime import num_cores
from burnish.runtime.logs import log, recording, replay, warn_once
from burnish.runtime.progress import Progress
from burnish.sequence import Unit

T = TypeVar("T")
_TRIALS = 32  # rows that are read twice, to see whether a transform varies them
_ONCE = "runs once, before training, so every epoch has the same text"
_CHUNK_ROWS = 256
_ALONE_SECONDS = 0.5  # a pass that is half done by then gains nothing from workers
_MOST_WORKERS = 16  # about as many as one process can feed
_MOST_DROPPED_IN_A_ROW = 10_000  # an endless stream might never give another row that is kept

OnChunk = Callable[[Chunk], None] | None


@dataclass(frozen=True)
class EncodeSettings:
    """The options of a pass over the rows that are not those of its format."""

    num_proc: int | None = None  # None: one, and then every core if the pass proves long
    show_bar: bool = True
    stream_rows: int | None = None  # a stream is read until this many rows are kept; None reads it to its end
    fetch_urls: bool = False  # whether an image or a video that a row gives as a URL is downloaded
    held_out: bool = False  # whether the rows are for evaluation
    drop_bad_rows: bool = False  # whether a row with a fault is dropped and counted, where it would stop the run

    @cached_property
    def media_loader(self) -> MediaLoader:
        return MediaLoader(fetch_urls=self.fetch_urls)


def encode_rows(
    rows: Rows, chat: Chat, format: Format, settings: EncodeSettings | None = None, *, on_chunk: OnChunk = None
) -> Examples:
    """Encode every row, and return the sequences of those that are kept. Their `report` says what became of the rest.

    `on_chunk` is given each chunk once it is encoded, in this process.
    """
    settings = settings or EncodeSettings()
    encoding = _Encoding(rows, chat, format, format.file_schemas(rows, chat, settings.media_loader), settings, on_chunk)
    if rows.is_stream and settings.held_out:
        log.info("A stream for evaluation is read to its end. If it is endless, give stream.take(n).")
    elif rows.is_stream and settings.stream_rows is None:
        log.info("Without max_steps the whole stream is read before training. If it is endless, set max_steps.")
    path = encoding.cache_entry()
    if path and (examples := cache.load(path)):
        log.info("These rows were prepared before, and are read from %s.", path.parent)
        replay(examples.notices)
        return format.join(examples, rows)
    with tempfile.TemporaryFile() as file:
        media_rows = encoding.write(file)
        # The key covers neither an image that a row only names, nor rows that changed during the pass.
        if path and media_rows is None and path == encoding.cache_entry():
            cache.save(path, file)
        examples = Examples(file)
    examples.media_rows = media_rows
    if rows.is_transformed and not settings.held_out:
        _warn_about_transform(rows)
    return format.join(examples, rows)


def encode_in_turns(encode: Callable[[], T], *, is_stream: bool) -> T:
    """Call `encode` on every rank, and raise on all if one does. One rank a machine goes first, to fill the cache."""
    ranks = world()
    if ranks.size == 1:
        return encode()
    leads = ranks.local_rank == 0 or is_stream or cache.cache_folder() is None
    for is_our_turn in (leads, not leads):
        with together(ranks):
            if is_our_turn:
                encoded = encode()
    return encoded


def require_same_on_all_ranks(examples: Examples) -> None:
    if (ranks := world()).size == 1:
        return
    seen = ranks.gather((examples.report.num_rows, examples.digest(len(examples.owners))))
    for rank, (num_rows, digest) in enumerate(seen):
        if (num_rows, digest) != seen[0]:
            how = "other tokens" if num_rows == seen[0][0] else f"{num_rows:,} rows, not {seen[0][0]:,}"
            raise InputError(
                f"Rank {rank} has other data than rank 0: {how}. Give every rank the whole dataset, which burnish "
                "shares out itself, and give a seed to whatever shuffles, splits or draws rows."
            )


def named_stops(chat: Chat) -> dict[str, int]:
    return {chat.decode([token], verbatim=True): token for token in sorted(chat.stop_tokens)}


def note_overlap(held_out: Examples, rows: Rows, trained: Examples) -> None:
    """Note in the report of `held_out`, which was made from `rows`, the rows that are also trained on."""
    numbers, hashes = held_out.row_hashes()
    places = found_in(hashes, np.sort(trained.row_hashes()[1]))
    held_out.report.notice("with the same tokens as a row that is trained on", numbers[places], rows.label)


@dataclass(frozen=True)
class _Encoding:
    """One pass over the rows."""

    rows: Rows
    chat: Chat
    format: Format
    schemas: FileSchemas
    settings: EncodeSettings
    on_chunk: OnChunk

    def cache_entry(self) -> Path | None:
        """Return where the cache keeps the result, or None if it cannot be cached."""
        if (folder := cache.cache_folder()) is None or self.format.runs_user_code:
            return None
        if not (chat := self.chat.fingerprint) or not (rows := self.rows.fingerprint()):
            return None
        return cache.entry(folder, rows, chat, repr(self.format), repr(self.schemas), repr(self.settings.drop_bad_rows))

    def write(self, file: IO[bytes]) -> MediaRows | None:
        """Store the sequences in `file`, and return the rows whose images or videos must be read again in training."""
        rows, chat, format, settings = self.rows, self.chat, self.format, self.settings
        report = Report(self.schemas.name, format.max_length, named_stops(chat))
        writer = StoreWriter(file, format.numbers)
        totals = EncodingTotals(report, writer, drop_bad_rows=settings.drop_bad_rows, is_stream=rows.is_stream)
        report.leave_out(self.schemas.left_out)
        num_examples, with_media, taken = 0.0, list[int](), TakenRows()
        size = _num_processes(settings.num_proc, format)
        workers = Workers(partial(encode_chunk, chat=chat, format=format, schemas=self.schemas))
        try:
            with recording() as notices, workers, Progress(show_bar=settings.show_bar) as progress, totals.refusing():
                wanted = settings.stream_rows if rows.is_stream else None
                for chunk, done in _results(rows, workers, wanted):
                    totals.add(chunk, done)
                    if totals.has_seen_enough:
                        break
                    if self.on_chunk:
                        self.on_chunk(chunk)
                    if done.with_media and rows.is_stream:
                        taken.keep(chunk)
                    with_media += done.with_media
                    num_examples += done.num_examples
                    share = min(num_examples / wanted, 1) if wanted else chunk.progress
                    progress.update(report.num_rows, share)
                    # Workers are forked only after a chunk, so that they inherit what `chat` has worked out by then.
                    is_long = progress.seconds > _ALONE_SECONDS and (share or 0) < 0.5
                    if share != 1 and (settings.num_proc or is_long):
                        workers.grow(size)
        finally:
            replay(notices)
        totals.finish(list(notices), "evaluate" if settings.held_out else "train on")
        readable = taken if rows.is_stream else rows
        return MediaRows(readable, with_media, partial(self._encode_again, readable)) if with_media else None

    def _encode_again(self, rows: Rows, row: Row, number: int) -> Unit:
        with unread.collecting():  # the report has the names
            return self.format.encode(row, self.schemas[rows.part_of(number)], self.chat).sequences


def _num_processes(num_proc: int | None, format: Format) -> int:
    if not can_fork():
        if num_proc and num_proc > 1:
            warn_once("dataset_num_proc has no effect, since this process cannot fork.")
        return 1
    # The user's code may keep state, so it is spread over processes only on request.
    return num_proc or (1 if format.runs_user_code else min(num_cores(), _MOST_WORKERS))


def _results(
    rows: Rows, workers: Workers[Chunk, EncodedChunk], wanted: int | None
) -> Iterator[tuple[Chunk, EncodedChunk]]:
    """Encode every chunk, or as few as it takes to keep `wanted` rows."""
    if wanted is None:
        yield from workers.map(rows.chunks(_CHUNK_ROWS))
        return
    size = next(size for size in range(_CHUNK_ROWS, 0, -1) if wanted % size == 0)
    chunks, num_dropped, has_more, left = rows.chunks(size), 0, True, float(wanted)
    while left > 0 and has_more and num_dropped < _MOST_DROPPED_IN_A_ROW:
        has_more = False
        for chunk, done in workers.map(_take(chunks, left)):
            left, has_more = left - done.num_examples, True
            num_dropped = 0 if done.num_kept else num_dropped + len(chunk)
            yield chunk, done
    if num_dropped >= _MOST_DROPPED_IN_A_ROW:
        log.warning("The stream was read no further, since its last %d rows were all dropped.", num_dropped)


def _take(chunks: Iterator[Chunk], num_rows: float) -> Iterator[Chunk]:
    while num_rows > 0 and (chunk := next(chunks, None)) is not None:
        num_rows -= len(chunk)
        yield chunk


def _warn_about_transform(rows: Rows) -> None:
    """Say that a transform runs only once. Images are not compared, since each step makes them again."""
    tried = np.linspace(0, len(rows) - 1, _TRIALS, dtype=int).tolist()
    if any(_text(rows, index) != _text(rows, index) for index in tried):
        warn_once(
            f"The dataset's transform varies its rows, but it {_ONCE}. To vary them by epoch, train for one epoch on "
            "concatenate_datasets([dataset] * epochs).with_transform(transform)."
        )
    else:
        log.info(f"The dataset's transform {_ONCE}.")


def _text(rows: Rows, index: int) -> str:
    def spelt(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else type(value).__name__

    row = {str(name): value for name, value in rows[index].items() if fold(name) not in MEDIA_COLUMNS}
    return json.dumps(row, default=spelt, skipkeys=True)
