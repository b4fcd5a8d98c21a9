"""TRL's helpers that turn one of `datasets`' datasets, streams or dicts of them into another."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset, IterableDataset

from burnish.data.formats.packing import STRATEGIES, best_fit
from burnish.errors import InputError
from burnish.runtime.logs import warn_once

_SIDES = ["chosen", "rejected"]


def unpair_preference_dataset(dataset: Any, **map_kwargs: Any) -> Any:
    """Make two rows of each pair, with `completion` and `label` in place of `chosen` and `rejected`."""

    def unpair(split: Any) -> Any:
        columns = _columns(split)
        if not columns.issuperset(_SIDES):
            raise InputError(f"Only a dataset with `chosen` and `rejected` can be unpaired. It has {sorted(columns)}.")
        if taken := columns & {"completion", "label"}:
            raise InputError(f"Unpairing would overwrite the column `{min(taken)}`. Rename it or remove it.")
        return split.map(_unpaired, batched=True, remove_columns=_SIDES, **map_kwargs)

    return _for_each_split(dataset, unpair)


def maybe_unpair_preference_dataset(dataset: Any, num_proc: int | None = None, desc: str | None = None) -> Any:
    """Call `unpair_preference_dataset` on each split that holds pairs."""

    def unpair(split: Any) -> Any:
        options = {"num_proc": num_proc, "desc": desc} if isinstance(split, Dataset) else {}
        return unpair_preference_dataset(split, **options) if _columns(split).issuperset(_SIDES) else split

    return _for_each_split(dataset, unpair)


def pack_dataset(dataset: Any, seq_length: int, strategy: str = "bfd", map_kwargs: dict[str, Any] | None = None) -> Any:
    """Join rows of tokens into rows of at most `seq_length`, by one of `SFTConfig`'s packing strategies.

    Every column must have a value for each token. Unless "wrapped", `seq_lengths` marks the sequences in a pack.
    """
    if strategy not in STRATEGIES:
        raise InputError(f"strategy={strategy!r} is unknown. Choose one of {', '.join(STRATEGIES)}.")
    if not isinstance(seq_length, int) or seq_length < 1:
        raise InputError(f"seq_length={seq_length!r} is out of range: make it a whole number from 1.")
    packed = partial(_packed, size=seq_length, strategy=strategy)

    def pack(split: Any) -> Any:
        packs = split.with_format("arrow").map(packed, batched=True, **(map_kwargs or {}))
        if isinstance(split, Dataset):
            return packs.with_format(split.format["type"], **split.format["format_kwargs"])
        return packs.with_format(getattr(split._formatting, "format_type", None))

    return _for_each_split(dataset, pack)


def _for_each_split(dataset: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(dataset, Dataset | IterableDataset):
        return change(dataset)
    if not isinstance(dataset, dict):
        raise InputError(f"dataset is a {type(dataset).__name__}. Give a Dataset, as from Dataset.from_list(rows).")
    return type(dataset)({name: _for_each_split(split, change) for name, split in dataset.items()})


def _columns(split: Any) -> set[str]:
    """A stream may not know its columns until a row is read."""
    return set(split.column_names or next(iter(split), ()))


def _unpaired(batch: Mapping[str, Any]) -> dict[str, list[Any]]:
    chosen, rejected = (batch[side] for side in _SIDES)
    others = {name: [*batch[name], *batch[name]] for name in batch if name not in _SIDES}
    return others | {"completion": [*chosen, *rejected], "label": [True] * len(chosen) + [False] * len(rejected)}


def _packed(table: pa.Table, size: int, strategy: str) -> pa.Table:
    columns = {name: table[name].combine_chunks() for name in table.column_names}
    lengths = _row_lengths(columns)
    if strategy == "wrapped":
        lengths = [sum(lengths)]
    elif strategy == "bfd" and max(lengths, default=0) > size:
        warn_once(f'pack_dataset cuts rows that are longer than {size} tokens. strategy="bfd_split" keeps all tokens.')
    # A piece is a range of places among the batch's tokens, end to end.
    pieces = [
        range(start, min(start + size, stop))
        for length, stop in zip(lengths, accumulate(lengths), strict=True)
        for start in range(stop - length, stop, size)[: 1 if strategy == "bfd" else None]
    ]
    if strategy == "wrapped":
        packs = [[piece] for piece in pieces]
    else:
        packs = [[pieces[index] for index in pack] for pack in best_fit(list(map(len, pieces)), size)]
    places = np.concatenate([np.arange(0), *(np.arange(piece.start, piece.stop) for pack in packs for piece in pack)])
    sizes = [list(map(len, pack)) for pack in packs]
    offsets = [0, *accumulate(map(sum, sizes))]
    packed = {name: pa.ListArray.from_arrays(offsets, cells.flatten().take(places)) for name, cells in columns.items()}
    return pa.table(packed | ({} if strategy == "wrapped" else {"seq_lengths": pa.array(sizes, pa.list_(pa.int32()))}))


def _row_lengths(columns: dict[str, pa.Array]) -> list[int]:
    """Return each row's number of tokens, on which all columns must agree."""
    first = None
    for name, cells in columns.items():
        is_list = isinstance(cells, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray)
        lengths = cells.value_lengths().fill_null(0).to_pylist() if is_list else None
        if lengths is None or lengths != (first := first or lengths):
            raise InputError(f"pack_dataset needs a value for each token in every column. Remove the column `{name}`.")
    return first or []
