"""Reads a `Dataset`, an `IterableDataset` or a Parquet file as rows."""

import mmap
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cached_property
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from burnish.data.readers.rows import Chunk, Origin, Row, Rows, digest
from burnish.errors import InputError

_BATCH_SIZE = 1024


class DatasetRows(Rows):
    """The rows of a `datasets` object, each of which goes through `parse`.

    The images and videos in `media_columns`, which are names in lower case, are read without being decoded.
    """

    def __init__(
        self, dataset: Any, origin: Origin, parse: Callable[[Any], Row], media_columns: Collection[str]
    ) -> None:
        self.dataset, self.origin, self._parse = dataset, origin, parse
        # A transform defines the rows, where a tensor or dataframe format only changes their types.
        self.is_transformed = not self.is_stream and dataset.format["type"] == "custom"
        self._dataset = dataset
        if self.is_stream or (not self.is_transformed and self._needs_plain_copy(media_columns)):
            self._dataset = dataset.with_format(None)  # a copy, with features of its own
            for feature in _decoders(self._dataset.info.features, media_columns):
                feature.decode = False

    def _needs_plain_copy(self, media_columns: Collection[str]) -> bool:
        return self.dataset.format["type"] is not None or any(_decoders(self.dataset.features, media_columns))

    @property
    def name(self) -> str | None:
        """A name such as "gsm8k (main, train)". `datasets` names what it reads from plain files after their format."""
        if self.origin.name:
            return self.origin.name
        info = self._dataset.info
        if info.dataset_name in (None, info.builder_name):
            return ", ".join(Path(file).name for file in info.download_checksums or ()) or info.dataset_name
        parts = [str(part) for part in (info.config_name, self._dataset.split) if part not in (None, "default")]
        return f"{info.dataset_name} ({', '.join(parts)})" if parts else str(info.dataset_name)


class ArrowRows(DatasetRows):
    """The rows of a `Dataset`."""

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Row:
        row = self._dataset[int(index)]
        with self.blame(index):
            return self._parse(row)

    def chunks(self, size: int) -> Iterator[Chunk]:
        for start in range(0, len(self), size):
            stop = min(start + size, len(self))
            yield Chunk(start, self._read(start, stop), self._parse, self.origin, progress=stop / len(self))

    def fingerprint(self) -> str | None:
        """Hash the stored bytes, since a Dataset's own fingerprint stays the same if a mapped function changes."""
        if self.is_transformed:
            return None
        tables = _stored_tables(self._dataset)
        if any("dictionary<" in str(field.type) for field in tables[0].schema):  # their values lie outside the batches
            return None
        described = repr((self.origin, self._dataset.features, self._dataset.format["columns"])).encode()
        batches = (batch.serialize() for table in tables for batch in table.to_batches(_BATCH_SIZE))
        return digest([described, digest(batches).encode()])

    def _read(self, start: int, stop: int) -> list[Row]:
        if self.is_transformed:
            return [self._dataset[index] for index in range(start, stop)]
        columns = self._dataset[start:stop]
        return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


class StreamRows(DatasetRows):
    """The rows of an `IterableDataset`. Each pass starts it again, and reads no further than it is asked to."""

    is_stream = True
    _begun: Iterator[Any] | None = None

    def __len__(self) -> int:
        raise TypeError("A stream has no length.")

    def __getitem__(self, index: int) -> Row:
        raise TypeError("A stream cannot be indexed.")

    @cached_property
    def first_chunk(self) -> Chunk:
        """The first row. The next pass goes on after it, since a source such as a queue gives each row only once."""
        rows = iter(self._dataset)
        if not (records := list(islice(rows, 1))):
            raise InputError("The dataset is empty: it holds no rows.")
        self._begun = chain(records, rows)
        return Chunk(0, records, self._parse, self.origin)

    def chunks(self, size: int) -> Iterator[Chunk]:
        rows, self._begun = self._begun or iter(self._dataset), None
        for start in count(0, size):
            if not (records := list(islice(rows, size))):
                return
            yield Chunk(start, records, self._parse, self.origin)


def read_parquet(path: Path, name: str) -> Any:
    """Return the file as a `Dataset`. Messages call it `name`."""
    try:
        with path.open("rb") as packed:
            source = pyarrow.parquet.ParquetFile(packed)
            return mapped_dataset(source.schema_arrow, source.iter_batches(_BATCH_SIZE), "parquet")
    except (pyarrow.ArrowException, ValueError, RecursionError) as error:
        raise InputError(f"Cannot read {name} as Parquet: {' '.join(str(error).split())}") from error


def mapped_dataset(schema: pyarrow.Schema, batches: Iterable[pyarrow.RecordBatch], fingerprint: str) -> Any:
    """Write the batches to a temporary file, and return a `Dataset` that maps it into memory."""
    import datasets

    with tempfile.TemporaryFile() as file:
        with pyarrow.ipc.new_stream(file, schema) as writer:
            for batch in batches:
                writer.write_batch(batch)
        file.flush()
        data = pyarrow.py_buffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    # Without a fingerprint, `datasets` would make one by copying the whole table.
    return datasets.Dataset(pyarrow.ipc.open_stream(data).read_all(), fingerprint=fingerprint)


def _stored_tables(dataset: Any) -> list[pyarrow.Table]:
    """Return a dataset's table, and the indices that `shuffle` or `select` left. The public way copies every row."""
    return [table.table for table in (dataset.data, dataset._indices) if table is not None]


def _decoders(features: Any, columns: Collection[str] | None) -> Iterator[Any]:
    """Yield the features that decode the media in `columns`, or in any. They would decode a whole chunk at once."""
    import datasets

    if isinstance(features, datasets.Image | datasets.Video):
        if getattr(features, "mode", None) is None:
            yield features
    elif isinstance(features, dict):
        for name, feature in features.items():
            if isinstance(getattr(feature, "feature", feature), datasets.Audio):
                yield getattr(feature, "feature", feature)  # No model hears it, and its decoder may be missing.
            elif columns is None or str(name).strip().lower() in columns:
                yield from _decoders(feature, None)
    elif hasattr(features, "feature"):
        yield from _decoders(features.feature, None)
