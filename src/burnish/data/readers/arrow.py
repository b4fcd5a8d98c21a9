"""Reads a `Dataset`, an `IterableDataset` or a Parquet file as rows, and turns rows back into a dataset."""

import json
import mmap
import tempfile
import uuid
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from burnish.data.readers.rows import Chunk, Origin, Row, Rows, TakenRows, digest
from burnish.data.readers.selection import SelectedRows
from burnish.errors import InputError, first_line

_BATCH_SIZE = 1024
_TEXT, _JSON = pyarrow.string(), pyarrow.json_()


class DatasetRows(Rows):
    """The rows of a `datasets` object, each of which goes through `parse`.

    The images and videos in `media_columns`, which are names in lower case, are read without being decoded.
    """

    def __init__(
        self, dataset: Any, origin: Origin, parse: Callable[[Any], Row], media_columns: Collection[str]
    ) -> None:
        self.dataset, self.origin, self._parse = dataset, origin, parse
        # A transform defines the rows, where a tensor or dataframe format only changes their types.
        self.is_transformed = has_transform(dataset)
        self._dataset = dataset
        is_formatted = self.is_stream or dataset.format["type"] is not None
        if not self.is_transformed and (is_formatted or any(_decoders(dataset.features, media_columns))):
            self._dataset = dataset.with_format(None)  # a copy, with features of its own
            for feature in _decoders(self._dataset.info.features, media_columns):
                feature.decode = False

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

    def as_given(self, index: int) -> Row:
        return dict(self.dataset[int(index)])

    def chunks(self, size: int) -> Iterator[Chunk]:
        for start in range(0, len(self), size):
            stop = min(start + size, len(self))
            yield Chunk(start, self._read(start, stop), self._parse, self.origin, progress=stop / len(self))

    def fingerprint(self) -> str | None:
        """Hash the stored bytes, since a Dataset's own fingerprint stays the same if a mapped function changes."""
        if self.is_transformed:
            return None
        # The table, and the indices that `shuffle` or `select` left. The public way copies every row.
        tables = [table.table for table in (self._dataset.data, self._dataset._indices) if table is not None]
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

    def holder(self) -> TakenRows:
        features = self.dataset.features
        return TakenRows(features.decode_example if features else dict)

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


def has_transform(dataset: Any) -> bool:
    """`set_transform` is the one change to a `Dataset` that is made in place, and needs no assignment."""
    return isinstance(format := getattr(dataset, "format", None), dict) and format["type"] == "custom"


def read_parquet(path: Path, name: str) -> Any:
    """Return the file as a `Dataset`. Messages call it `name`."""
    try:
        with path.open("rb") as packed:
            source = pyarrow.parquet.ParquetFile(packed)
            return mapped_dataset(source.schema_arrow, source.iter_batches(_BATCH_SIZE), "parquet")
    except (pyarrow.ArrowException, ValueError, RecursionError) as error:
        raise InputError(f"Cannot read {name} as Parquet: {' '.join(str(error).split())}") from error


def to_dataset(rows: Rows, *, streaming: bool) -> Any:
    """Join rows into one dataset for a script, with their values as little changed as Arrow allows."""
    import datasets

    sources = [(part, _source(part)) for part in rows.parts()]
    schema = _schema([part for part, source in sources if source is None])
    parts = [_write(part, schema) if source is None else source for part, source in sources]
    try:
        parts = _with_one_text_type(parts)
        if streaming:
            parts = [part.to_iterable_dataset() if isinstance(part, datasets.Dataset) else part for part in parts]
        return datasets.concatenate_datasets(parts)
    except ValueError as error:
        raise InputError(f"Cannot join datasets: {first_line(error)} Keep the same columns of each.") from error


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


def _source(part: Rows) -> Any:
    """Return the dataset that holds these rows already, if one does."""
    if isinstance(part, SelectedRows):
        whole = _source(part.whole)
        return None if whole is None else whole.select(part.numbers)
    return part.dataset if isinstance(part, DatasetRows) else None


def _schema(parts: Sequence[Rows]) -> pyarrow.Schema:
    """Choose each column's type. One that no type holds exactly is JSON, or text if it mixes text and numbers."""
    kinds: dict[str, set[Any]] = defaultdict(set)
    for batch in (list(chunk) for part in parts for chunk in part.chunks(_BATCH_SIZE)):
        for name in dict.fromkeys(name for row in batch for name in row):
            kinds[name] |= _kinds([row[name] for row in batch if row.get(name) is not None])
    return pyarrow.schema({name: _common(some) for name, some in kinds.items()})


def _kinds(values: list[Any]) -> set[Any]:
    kinds = set()
    for kind in set(map(type, values)):
        alike = [value for value in values if type(value) is kind]
        try:
            array = pyarrow.array(alike)
            is_exact = kind not in (dict, list) or json.dumps(array.to_pylist()) == json.dumps(alike)
            kinds.add(array.type if is_exact else _JSON)
        except (pyarrow.ArrowException, OverflowError):
            kinds.add(_JSON if kind in (dict, list) else _TEXT)
    return kinds


def _common(kinds: set[Any]) -> Any:
    if len(kinds) <= 1:
        return next(iter(kinds), pyarrow.null())
    is_flat = not any(kind == _JSON or pyarrow.types.is_nested(kind) for kind in kinds)
    return _TEXT if is_flat and _TEXT in kinds else _JSON


def _write(part: Rows, schema: pyarrow.Schema) -> Any:
    def as_record_batch(chunk: Chunk) -> pyarrow.RecordBatch:
        rows = list(chunk)
        arrays = [_array([row.get(field.name) for row in rows], field.type) for field in schema]
        return pyarrow.record_batch(arrays, schema=schema)

    return mapped_dataset(schema, map(as_record_batch, part.chunks(_BATCH_SIZE)), uuid.uuid4().hex)


def _array(values: list[Any], kind: Any) -> Any:
    if kind not in (_TEXT, _JSON):
        return pyarrow.array(values, kind)
    plain = str | None if kind == _TEXT else type(None)
    return pyarrow.array([value if isinstance(value, plain) else json.dumps(value) for value in values], kind)


def _with_one_text_type(parts: list[Any]) -> list[Any]:
    """Cast columns to one text type, since `datasets` will not join text to longer text or to numbers."""
    import datasets

    short, long = datasets.Value("string"), datasets.Value("large_string")
    kinds: dict[str, list[Any]] = defaultdict(list)
    for name, kind in (item for part in parts for item in (part.features or {}).items()):
        kinds[name].append(kind)
    for name, some in kinds.items():
        if short in some or long in some:
            wanted = long if long in some else short
            for number, part in enumerate(parts):
                if isinstance(kind := (part.features or {}).get(name), datasets.Value) and kind != wanted:
                    parts[number] = part.cast_column(name, wanted)
    return parts
