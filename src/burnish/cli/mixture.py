"""Loads the rows that a command's options name: one dataset or a mixture of several, and those that are held out."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, get_type_hints

from burnish.cli.arguments import ColumnArguments, CommandArguments, changed
from burnish.cli.values import convert
from burnish.configs.options import option
from burnish.configs.unknown import did_you_mean
from burnish.errors import InputError
from burnish.runtime.logs import log

if TYPE_CHECKING:
    from burnish.data import Rows
    from burnish.data.readers.selection import ColumnChoice


@dataclass
class DatasetConfig:
    """One part of a mixture. The first five fields are arguments of `datasets.load_dataset`."""

    path: str
    name: str | None = None
    data_dir: str | None = None
    data_files: str | list[str] | dict[str, str] | None = None
    split: str = "train"
    columns: list[str] | None = None  # those to keep
    fraction: float | None = None  # this part's weight among the rows of the mixture
    column: dict[str, str] | None = None  # new names, each with the name that the data has
    ignore_columns: list[str] | None = None


@dataclass
class DatasetMixtureConfig:
    """What `get_dataset` loads. Each of `datasets` is a `DatasetConfig`, or a dict of its fields."""

    datasets: list[DatasetConfig] = field(
        default_factory=list, metadata={"help": "Datasets to join, in place of dataset_name. Each has a path."}
    )
    streaming: bool = option(False, "Stream those datasets.")
    test_split_size: float | None = option(None, "The share or number of rows to hold out, for evaluation.")

    def __post_init__(self) -> None:
        self.datasets = [_as_part(part, number) for number, part in enumerate(self.datasets or (), 1)]
        fractions = [part.fraction for part in self.datasets if part.fraction is not None]
        if fractions and len(fractions) < len(self.datasets):
            raise InputError("Only some of datasets have a fraction. Give one to each, or to none.")
        if not all(isinstance(fraction, int | float) and 0 < fraction < math.inf for fraction in fractions):
            raise InputError("Each fraction in datasets must be a number above 0.")
        if self.streaming and (fractions or self.test_split_size is not None):
            raise InputError("fraction and test_split_size need to count the rows. Leave them out, or do not stream.")


def get_dataset(mixture_config: DatasetMixtureConfig) -> Any:
    """Load a `datasets.DatasetDict` with the split "train", and also "test" if `test_split_size` is set."""
    import datasets

    from burnish.data.readers.arrow import to_dataset
    from burnish.data.readers.selection import held_out_numbers

    if not mixture_config.datasets:
        raise InputError("datasets is empty. List at least one, with its path.")
    joined = to_dataset(mixed_rows(mixture_config, ColumnArguments()), streaming=mixture_config.streaming)
    if mixture_config.streaming:
        return datasets.IterableDatasetDict(train=joined)
    if (size := mixture_config.test_split_size) is None:
        return datasets.DatasetDict(train=joined)
    train, test = map(joined.select, held_out_numbers(len(joined), size))
    return datasets.DatasetDict(train=train, test=test)


def command_rows(
    script: CommandArguments, mixture: DatasetMixtureConfig, *, evaluates: bool, needs_rows: bool
) -> tuple["Rows | None", "Rows | None"]:
    """Return the rows to train on, and those to evaluate on if the run `evaluates`."""
    if script.eval_dataset_name and not evaluates:
        raise InputError("--eval_dataset_name has no effect without --eval_strategy. Set that to steps or epoch.")
    rows = held_out = None
    if needs_rows or script.dataset_name or mixture.datasets or mixture.test_split_size is not None:
        rows, held_out = split_rows(script, mixture)
    return rows, eval_rows(script, mixture, held_out) if evaluates else None


def hold_out(rows: "Rows", mixture: DatasetMixtureConfig) -> tuple["Rows", "Rows | None"]:
    """Return the rows to train on, and those that `test_split_size` holds out, which are the same in every run."""
    from burnish.data.readers.selection import held_out_numbers, select

    if mixture.test_split_size is None:
        return rows, None
    if rows.is_stream:
        raise InputError("test_split_size needs to count the rows. Leave it out, or do not stream.")
    train, test = held_out_numbers(len(rows), mixture.test_split_size)
    return select(rows, train), select(rows, test)


def mixed_rows(mixture: DatasetMixtureConfig, flags: ColumnArguments) -> "Rows":
    """Join the parts of a mixture, each read as it would be alone. A part's own column options add to `flags`."""
    from burnish.data import load_rows
    from burnish.data.readers.rows import JoinedRows

    loaded = []
    for part in mixture.datasets:
        rows = load_rows(
            part.path,
            config=part.name,
            split=part.split,
            streaming=mixture.streaming,
            columns=column_choice(flags, part, kept=part.columns),
            data_dir=part.data_dir,
            data_files=part.data_files,
            in_mixture=True,
        )
        column_choice(part, kept=part.columns).check(rows, part.path)
        loaded.append(rows)
    column_choice(flags).check(JoinedRows(loaded), "the mixture")
    return JoinedRows(_in_proportion(mixture.datasets, loaded))


def column_choice(*options: ColumnArguments | DatasetConfig, kept: list[str] | None = None) -> "ColumnChoice":
    from burnish.data.readers.selection import ColumnChoice

    renamed = {new: old for some in options for new, old in (some.column or {}).items()}
    ignored = [name for some in options for name in some.ignore_columns or ()]
    return ColumnChoice(tuple(renamed.items()), tuple(ignored), None if kept is None else tuple(kept))


def eval_rows(script: CommandArguments, mixture: DatasetMixtureConfig, held_out: "Rows | None") -> "Rows":
    """Load the rows to evaluate on. Unlike the training rows, they may lack a column that the flags name."""
    from burnish.data.sources import has_no_splits, load_rows

    split, name, columns = script.dataset_test_split, script.eval_dataset_name, column_choice(script)
    if name and has_no_splits(name):
        return load_rows(name, columns=columns)
    load = partial(load_rows, split=split, streaming=script.dataset_streaming, columns=columns)
    if name:
        return load(name)
    if held_out is not None:
        return held_out
    if mixture.datasets or not script.dataset_name:
        raise InputError("There are no rows to evaluate on. Give --eval_dataset_name or --test_split_size.")
    try:
        return load(script.dataset_name, config=script.dataset_config)
    except InputError as error:
        remedy = "To evaluate, set --dataset_test_split or give --eval_dataset_name or --test_split_size."
        raise InputError(f"{error} {remedy}") from error


def split_rows(script: CommandArguments, mixture: DatasetMixtureConfig) -> tuple["Rows", "Rows | None"]:
    """Load the rows that a command's flags name, and divide them as `hold_out` does."""
    from burnish.data import load_rows

    unread = [name for name in changed(script) if name.startswith("dataset_")]
    if script.eval_dataset_name and "dataset_test_split" in unread:
        unread.remove("dataset_test_split")
    if mixture.datasets:
        if unread:
            log.warning("datasets chooses the rows, so %s had no effect.", ", ".join(unread))
        return hold_out(mixed_rows(mixture, script), mixture)
    if not script.dataset_name:
        raise InputError("--dataset_name is missing. Give a hub name, a folder or a data file.")
    if mixture.streaming:
        raise InputError("streaming applies only to datasets. With --dataset_name, use --dataset_streaming.")
    if mixture.test_split_size is not None and "dataset_test_split" in unread:
        log.warning("test_split_size chooses the rows to evaluate on, so dataset_test_split had no effect.")
    columns = column_choice(script)
    rows = load_rows(
        script.dataset_name,
        config=script.dataset_config,
        split=script.dataset_train_split,
        streaming=script.dataset_streaming,
        columns=columns,
    )
    columns.check(rows, script.dataset_name)
    return hold_out(rows, mixture)


def _as_part(part: Any, number: int) -> DatasetConfig:
    if isinstance(part, DatasetConfig):
        return part
    known = [field.name for field in dataclasses.fields(DatasetConfig)]
    if not isinstance(part, Mapping) or not isinstance(part.get("path"), str):
        raise InputError(f"Entry {number} of datasets needs a path: a hub name, a folder or a data file.")
    for key in part:
        if key not in known:
            advice = did_you_mean(str(key), known) or f" The keys are {', '.join(known)}."
            raise InputError(f"Entry {number} of datasets has the unknown key {key}.{advice}")
    hints, entry = get_type_hints(DatasetConfig), f"entry {number} of datasets"
    typed = {
        key: convert(part[key], hints[key], where=f"{key} in {entry}")
        for key in ("split", "fraction", "columns", "column", "ignore_columns")
        if key in part and isinstance(part[key], str | list | dict | None)
    }
    return DatasetConfig(**{**part, **typed})


def _in_proportion(parts: list[DatasetConfig], loaded: list["Rows"]) -> list["Rows"]:
    """Keep the first rows of each part, as many as the fractions allow without repeating any."""
    import numpy as np

    from burnish.data.readers.selection import select

    fractions = [part.fraction for part in parts if part.fraction is not None]
    if not fractions:
        return loaded
    scale = min(len(rows) / fraction for rows, fraction in zip(loaded, fractions, strict=True))
    kept = [select(rows, np.arange(round(scale * share))) for rows, share in zip(loaded, fractions, strict=True)]
    for part, some, rows in zip(parts, kept, loaded, strict=True):
        log.info("The mixture takes %d of the %d rows of %s.", len(some), len(rows), part.path)
    return kept
