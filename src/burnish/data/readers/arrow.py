"""Reads a `Dataset`, an `IterableDataset` or a Parquet file as rows, and undoes Arrow's type inference."""

import mmap
import tempfile
from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from burnish.chat import unread
from burnish.data.readers.rows import Chunk, Origin, Row, Rows, digest, fresh_row
from burnish.data.readers.selection import ColumnChoice
from burnish.data.schema.columns import CONVERSATIONS, SIDES, TOOLS, fold
from burnish.data.schema.spellings import FUNCTION, MESSAGE
from burnish.data.schema.tools import as_tools
from burnish.data.schema.visuals import MEDIA_COLUMNS
from burnish.errors import InputError
from burnish.runtime.logs import warn_once

RENDERED = {"prompt", "completion", "input", "chat_template_kwargs", *CONVERSATIONS, *TOOLS}
_BATCH_SIZE = 1024


RENDERED |= {name for sides in SIDES for name in sides}


def rendered_features(features: Mapping[str, Any] | None) -> dict[str, Any]:
    """The features that a template may see and Arrow may have filled. Warns if they hold tool arguments."""
    rendered = {name: kind for name, kind in (features or {}).items() if _is_rendered(name, kind)}
    rendered = {name: kind for name, kind in rendered.items() if _may_be_filled(kind)}
    if any(map(_has_arguments, rendered.values())):
        warn_once(
            "This dataset stores tool arguments in one Arrow type, which adds nulls and turns integers into "
            "floats. They are restored from the tools' schemas, keeping a null only where it is required. "
            "To train on the exact JSON, pass a JSON file or a list of dicts."
        )
    return rendered


def restore(row: Row, features: dict[str, Any]) -> Row:
    tools = _parameters_by_tool(row) if features else {}
    return row | {name: _restore(row[name], kind, tools) for name, kind in features.items() if name in row}


def _is_rendered(name: str, feature: Any) -> bool:
    """Messages are also told by their keys, since a column of them may have any name."""
    item = getattr(feature, "feature", None)
    has_messages = isinstance(item, dict) and {"role", "content"} <= set(map(MESSAGE.find, item))
    return has_messages or fold(name) in RENDERED


def _may_be_filled(feature: Any) -> bool:
    if isinstance(feature, dict):
        return feature.keys() != {"role", "content"} or _may_be_filled(feature["content"])
    return hasattr(feature, "feature") and _may_be_filled(feature.feature)


def _has_arguments(feature: Any) -> bool:
    if isinstance(feature, dict):
        return _arguments_key(feature) is not None or any(map(_has_arguments, feature.values()))
    return hasattr(feature, "feature") and _has_arguments(feature.feature)


def _arguments_key(feature: dict[str, Any]) -> str | None:
    """Of a call. A tool's schema has a name and `parameters` too, but those have `properties`."""
    for key, kind in feature.items():
        if isinstance(kind, dict) and FUNCTION.find(key) == "arguments":
            is_call = "name" in map(FUNCTION.find, feature) and not {"type", "properties"} <= kind.keys()
            if key == "arguments" or (is_call and "description" not in feature):
                return key
    return None


def _restore(value: Any, feature: Any, tools: dict[str, Any]) -> Any:
    """Drop the nulls of Arrow structs. Values stored as JSON have no such feature, and are left alone."""
    if isinstance(value, list):
        return [_restore(item, getattr(feature, "feature", None), tools) for item in value]
    if not (isinstance(value, dict) and isinstance(feature, dict)):
        return value
    restored = {
        key: _restore(item, feature.get(key), tools)
        for key, item in value.items()
        if item is not None or (key == "content" and "role" in value)
    }
    if (key := _arguments_key(feature)) and value.get(key) is not None:
        restored[key] = _fit(value[key], tools.get(str(value.get("name"))))
    return restored


def _fit(value: Any, schema: Any) -> Any:
    """Tool arguments as their JSON schema describes them."""
    schema = schema if isinstance(schema, dict) else {}
    if isinstance(value, dict):
        properties, required = schema.get("properties") or {}, schema.get("required") or ()
        kept = (key for key, item in value.items() if item is not None or key in required)
        return {key: _fit(value[key], properties.get(key)) for key in kept}
    if isinstance(value, list):
        return [_fit(item, schema.get("items")) for item in value]
    if isinstance(value, float) and value.is_integer() and schema.get("type") == "integer":
        return int(value)
    return value


def _parameters_by_tool(row: Row) -> dict[str, Any]:
    """Faults in the column are left for the layout to report, with the row's label."""
    try:
        with unread.collecting():  # The layout names what is left out, when it reads the column.
            columns = [as_tools(value, name) for name, value in row.items() if fold(name) in TOOLS]
        functions = [tool.get("function") or tool for tools in columns for tool in tools or ()]
        return {function.get("name"): function.get("parameters") for function in functions}
    except (AttributeError, TypeError, InputError):
        return {}


class ArrowRows(Rows):
    def __init__(self, dataset: Any, origin: Origin | None = None) -> None:
        self.dataset = dataset
        # A transform defines the rows; a tensor or dataframe format only respells them.
        self.is_transformed = dataset.format["type"] == "custom"
        self._dataset = dataset if self.is_transformed or dataset.format["type"] is None else dataset.with_format(None)
        if not self.is_transformed and any(_decoders(dataset.features)):
            self._dataset = dataset.with_format(None)  # a copy, with features of its own
            for feature in _decoders(self._dataset.info.features):
                feature.decode = False
        self._parse = partial(_parse_row, rendered_features(dataset.features))
        self.origin = origin or Origin()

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

    @property
    def name(self) -> str | None:
        return self.origin.name or _name(self._dataset)

    def fingerprint(self) -> str | None:
        """Of the stored bytes. A Dataset's own fingerprint stays the same if a mapped function's results change."""
        if self.is_transformed:
            return None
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


class StreamRows(Rows):
    """An `IterableDataset`. Each pass starts it again, and reads no further than it is asked to."""

    is_stream = True

    def __init__(self, dataset: Any, origin: Origin | None = None) -> None:
        self.dataset, self.origin = dataset, origin or Origin()
        self._dataset = dataset.with_format(None)
        for feature in _decoders(self._dataset.info.features):
            feature.decode = False
        self._parse = partial(_parse_row, rendered_features(dataset.features))
        self._begun: Iterator[Any] | None = None

    @property
    def name(self) -> str | None:
        return self.origin.name or _name(self._dataset)

    @property
    def length(self) -> None:
        return None

    def __len__(self) -> int:
        raise TypeError("A stream has no length.")

    def __getitem__(self, index: int) -> Row:
        raise TypeError("A stream cannot be indexed.")

    @cached_property
    def first_chunk(self) -> Chunk:
        """The next pass goes on from this look, since a source such as a queue gives each row only once."""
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


def arrow_rows(dataset: Any, origin: Origin, columns: ColumnChoice) -> Rows:
    """A `Dataset` or an `IterableDataset`, with the columns that the user chose."""
    import datasets

    names = tuple(dataset.column_names or next(iter(dataset), ())) if columns else ()
    kind = StreamRows if isinstance(dataset, datasets.IterableDataset) else ArrowRows
    rows = kind(columns.apply_to_dataset(dataset, names) if columns else dataset, origin)
    rows.stored_columns = names
    return rows


def read_parquet(path: Path, name: str, columns: ColumnChoice) -> Rows:
    """Unpacked a batch at a time into a temporary file, which is mapped into memory as a `Dataset`'s files are."""
    import datasets

    try:
        with path.open("rb") as packed, tempfile.TemporaryFile() as file:
            source = pyarrow.parquet.ParquetFile(packed)
            with pyarrow.ipc.new_stream(file, source.schema_arrow) as writer:
                for batch in source.iter_batches(_BATCH_SIZE):
                    writer.write_batch(batch)
            file.flush()
            data = pyarrow.py_buffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        # Without a fingerprint, `datasets` would make one by copying the whole table.
        dataset = datasets.Dataset(pyarrow.ipc.open_stream(data).read_all(), fingerprint="parquet")
    except (pyarrow.ArrowException, ValueError, RecursionError) as error:
        raise InputError(f"Cannot read {name} as Parquet: {' '.join(str(error).split())}") from error
    return arrow_rows(dataset, Origin(name, folder=path.absolute().parent), columns)


def _name(dataset: Any) -> str | None:
    """As in "gsm8k (main, train)". `datasets` names what it reads from plain files after their format."""
    info = dataset.info
    if info.dataset_name in (None, info.builder_name):
        return ", ".join(Path(file).name for file in info.download_checksums or ()) or info.dataset_name
    parts = [str(part) for part in (info.config_name, dataset.split) if part not in (None, "default")]
    return f"{info.dataset_name} ({', '.join(parts)})" if parts else str(info.dataset_name)


def _decoders(features: Any, *, inner: bool = False) -> Iterator[Any]:
    """The features of a row's media. Left on, they would decode a chunk at once, with no limit or label."""
    import datasets

    if isinstance(features, datasets.Image | datasets.Video):
        if getattr(features, "mode", None) is None:
            yield features
    elif isinstance(features, dict):
        for name, feature in features.items():
            if isinstance(getattr(feature, "feature", feature), datasets.Audio):
                yield getattr(feature, "feature", feature)  # No model hears it, and its decoder may be missing.
            elif inner or fold(name) in MEDIA_COLUMNS | RENDERED:
                yield from _decoders(feature, inner=True)
    elif hasattr(features, "feature"):
        yield from _decoders(features.feature, inner=True)


def _parse_row(features: dict[str, Any], row: Any) -> Row:
    return restore(fresh_row(row), features)
