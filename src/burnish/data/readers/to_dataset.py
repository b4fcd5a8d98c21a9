"""Turns rows into one `datasets.Dataset` for scripts, with their values as little changed as Arrow allows."""

import json
import uuid
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import datasets
import pyarrow

from burnish.data.readers.arrow import DatasetRows, mapped_dataset
from burnish.data.readers.rows import Row, Rows
from burnish.data.readers.selection import SelectedRows
from burnish.errors import InputError, first_line

_BATCH_SIZE = 1024
_TEXT, _JSON = pyarrow.string(), pyarrow.json_()


def to_dataset(rows: Rows, *, streaming: bool) -> Any:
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


def _source(part: Rows) -> Any:
    """Return the dataset that holds these rows already, if one does."""
    if isinstance(part, SelectedRows):
        whole = _source(part.whole)
        return None if whole is None else whole.select(part.numbers)
    return part.dataset if isinstance(part, DatasetRows) else None


def _batches(part: Rows) -> Iterator[list[Row]]:
    return map(list, part.chunks(_BATCH_SIZE))


def _schema(parts: Sequence[Rows]) -> pyarrow.Schema:
    """Choose each column's type. One that no type holds exactly is JSON, or text if it mixes text and numbers."""
    kinds: dict[str, set[Any]] = defaultdict(set)
    for batch in (batch for part in parts for batch in _batches(part)):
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
    def as_record_batch(rows: list[Row]) -> pyarrow.RecordBatch:
        arrays = [_array([row.get(field.name) for row in rows], field.type) for field in schema]
        return pyarrow.record_batch(arrays, schema=schema)

    return mapped_dataset(schema, map(as_record_batch, _batches(part)), uuid.uuid4().hex)


def _array(values: list[Any], kind: Any) -> Any:
    if kind not in (_TEXT, _JSON):
        return pyarrow.array(values, kind)
    plain = str | None if kind == _TEXT else type(None)
    return pyarrow.array([value if isinstance(value, plain) else json.dumps(value) for value in values], kind)


def _with_one_text_type(parts: list[Any]) -> list[Any]:
    """Cast columns to one text type, since `datasets` will not join text to longer text or to numbers."""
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
