"""Shows encoded rows to a program as a `Dataset`, in the columns that TRL's SFTTrainer prepares."""

import uuid
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow

from burnish.data.formats.tokenized import shown_labels
from burnish.data.readers.arrow import mapped_dataset, to_dataset
from burnish.data.readers.rows import Rows
from burnish.data.schema.columns import ASSISTANT_MASKS, BESIDE_IDS, LOSS_MASKS, fold
from burnish.data.store.examples import Examples
from burnish.runtime.logs import warn_once

_AT_ONCE = 1024  # examples
_OF_TOKENS = {"input_ids", *BESIDE_IDS, *LOSS_MASKS, *ASSISTANT_MASKS}


def tokenized_dataset(examples: Examples, rows: Rows | None) -> Any:
    """One row of `input_ids` and `labels` for each example, copied from the store into a mapped file.

    Given the `rows` that the examples each came from, their other columns are kept. An example of several sequences,
    such as a pack, has them end to end, with their `seq_lengths`.
    """
    import datasets

    names = ["input_ids", "labels", *(["seq_lengths"] if rows is None or len(examples.owners) > len(examples) else [])]
    schema = pyarrow.schema(dict.fromkeys(names, pyarrow.list_(pyarrow.int32())))
    tokens = mapped_dataset(schema, _batches(examples, schema), uuid.uuid4().hex)
    if rows is None:
        return tokens
    try:
        source = to_dataset(rows, streaming=False).with_format(None)
    except TypeError as error:
        warn_once(f"The trainer's dataset shows only tokens, since a Dataset cannot hold the other columns: {error}")
        return tokens
    source = source.remove_columns([name for name in source.column_names if fold(name) in _OF_TOKENS])
    if not source.column_names:
        return tokens
    kept = source if len(source) == len(examples) else source.select(examples.row_numbers)
    return datasets.concatenate_datasets([kept, tokens], axis=1)


def _batches(examples: Examples, schema: pyarrow.Schema) -> Iterator[pyarrow.RecordBatch]:
    for start in range(0, len(examples), _AT_ONCE):
        units = [examples[index] for index in range(start, min(start + _AT_ONCE, len(examples)))]
        columns = {
            "input_ids": [np.concatenate([sequence.tokens for sequence in unit]) for unit in units],
            "labels": [np.concatenate(list(map(shown_labels, unit))) for unit in units],
            "seq_lengths": [np.array([len(sequence.tokens) for sequence in unit]) for unit in units],
        }
        yield pyarrow.record_batch([_lists(columns[name]) for name in schema.names], schema=schema)


def _lists(rows: list[Any]) -> pyarrow.ListArray:
    offsets = np.cumsum([0, *map(len, rows)], dtype=np.int32)
    return pyarrow.ListArray.from_arrays(offsets, np.concatenate(rows).astype(np.int32))
