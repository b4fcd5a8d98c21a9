"""Several datasets end to end, as the `datasets` key of a config file describes them."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from burnish.cli.arguments import CommandArguments, ScriptArguments, changed, option
from burnish.cli.values import did_you_mean
from burnish.errors import InputError, first_line
from burnish.notices import log

if TYPE_CHECKING:
    from burnish.data import Rows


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


@dataclass
class DatasetMixtureConfig:
    """What `get_dataset` loads. Each of `datasets` is a `DatasetConfig`, or a dict of its fields."""

    datasets: list[DatasetConfig] = field(
        default_factory=list, metadata={"help": "Datasets to join, in place of dataset_name. Each has a path."}
    )
    streaming: bool = option(False, "Stream those datasets.")
    test_split_size: float | None = option(None, "The share or number of their rows to hold out, for evaluation.")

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
    """A `datasets.DatasetDict` with the split "train", and also "test" if `test_split_size` is set."""
    import datasets

    if not mixture_config.datasets:
        raise InputError("datasets is empty. List at least one, with its path.")
    parts = _in_proportion(mixture_config.datasets, [_load(part, mixture_config) for part in mixture_config.datasets])
    try:
        joined = datasets.concatenate_datasets(_with_one_text_type(parts))
    except ValueError as error:
        raise InputError(f"Cannot join datasets: {first_line(error)} Keep the same columns of each.") from error
    if mixture_config.streaming:
        return datasets.IterableDatasetDict(train=joined)
    if (size := mixture_config.test_split_size) is None:
        return datasets.DatasetDict(train=joined)
    try:  # seeded, so that every run, and `burnish inspect`, holds out the same rows
        splits = joined.train_test_split(int(size) if size >= 1 and size % 1 == 0 else size, seed=0)
    except ValueError as error:
        raise InputError(f"Cannot use test_split_size={size}: {first_line(error)}") from error
    log.info("test_split_size holds out %d of %d rows.", len(splits["test"]), len(joined))
    return splits


def command_rows(
    script: CommandArguments, mixture: DatasetMixtureConfig, *, evaluates: bool, needs_rows: bool
) -> tuple["Rows | None", "Rows | None"]:
    """The rows to train on, and those to evaluate on if the run `evaluates`."""
    if script.eval_dataset_name and not evaluates:
        raise InputError("--eval_dataset_name has no effect without --eval_strategy. Set that to steps or epoch.")
    if not mixture.datasets:
        rows = train_rows(script, mixture) if needs_rows or script.dataset_name else None
        return rows, _eval_rows(script, script.dataset_name) if evaluates else None
    splits = _mixed(script, mixture)
    if script.eval_dataset_name or (evaluates and "test" not in splits):
        return splits["train"], _eval_rows(script, None)
    return splits["train"], splits["test"] if evaluates else None


def train_rows(script: ScriptArguments, mixture: DatasetMixtureConfig) -> "Rows":
    """The rows that a command's flags name."""
    from burnish.data import load_rows

    if mixture.datasets:
        return _mixed(script, mixture)["train"]
    if not script.dataset_name:
        raise InputError("--dataset_name is missing. Give a hub name, a folder or a data file.")
    if mixture.streaming or mixture.test_split_size is not None:
        raise InputError(
            "streaming and test_split_size apply only to datasets. With --dataset_name, use --dataset_streaming "
            "and --dataset_train_split."
        )
    return load_rows(
        script.dataset_name,
        config=script.dataset_config,
        split=script.dataset_train_split,
        streaming=script.dataset_streaming,
    )


def _eval_rows(script: CommandArguments, trained_on: str | None) -> "Rows":
    from burnish.data import load_rows

    split, name = script.dataset_test_split, script.eval_dataset_name
    if name and Path(name).expanduser().is_file():
        return load_rows(name)
    if name:
        return load_rows(name, split=split, streaming=script.dataset_streaming)
    remedy = "Give --eval_dataset_name, or hold rows of datasets out with test_split_size."
    if not trained_on:
        raise InputError(f"There are no rows to evaluate on. {remedy}")
    try:
        return load_rows(trained_on, config=script.dataset_config, split=split, streaming=script.dataset_streaming)
    except InputError as error:
        raise InputError(f"{error} To evaluate, set --dataset_test_split or give --eval_dataset_name.") from error


def _mixed(script: ScriptArguments, mixture: DatasetMixtureConfig) -> dict[str, "Rows"]:
    from burnish.data import as_rows

    read = ["dataset_test_split"] if getattr(script, "eval_dataset_name", None) else []
    if names := [name for name in changed(script) if name.startswith("dataset_") and name not in read]:
        log.warning("datasets chooses the rows, so %s had no effect.", ", ".join(names))
    return {name: as_rows(split) for name, split in get_dataset(mixture).items()}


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
    return DatasetConfig(**part)


def _load(part: DatasetConfig, mixture: DatasetMixtureConfig) -> Any:
    from burnish.data.sources import load_dataset

    options = {name: getattr(part, name) for name in ("name", "data_dir", "data_files", "split")}
    dataset = load_dataset(part.path, streaming=mixture.streaming, **options)
    try:
        return dataset if part.columns is None else dataset.select_columns(part.columns)
    except ValueError as error:
        raise InputError(f"Cannot keep those columns of {part.path}: {first_line(error)}") from error


def _with_one_text_type(loaded: list[Any]) -> list[Any]:
    """Text from CSV has another Arrow type than text from JSON, and `datasets` will not join the two."""
    import datasets

    short, long = datasets.Value("string"), datasets.Value("large_string")
    widened = {name for rows in loaded for name, kind in (rows.features or {}).items() if kind == long}
    alike = []
    for rows in loaded:
        for name in widened:
            rows = rows.cast_column(name, long) if (rows.features or {}).get(name) == short else rows
        alike.append(rows)
    return alike


def _in_proportion(parts: list[DatasetConfig], loaded: list[Any]) -> list[Any]:
    """The first rows of each part, as many as the fractions allow without repeating any."""
    fractions = [part.fraction for part in parts if part.fraction is not None]
    if not fractions:
        return loaded
    scale = min(len(rows) / fraction for rows, fraction in zip(loaded, fractions, strict=True))
    kept = [rows.select(range(round(scale * fraction))) for rows, fraction in zip(loaded, fractions, strict=True)]
    for part, some, rows in zip(parts, kept, loaded, strict=True):
        log.info("The mixture takes %d of the %d rows of %s.", len(some), len(rows), part.path)
    return kept
