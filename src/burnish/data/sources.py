"""Finding the rows that the user means: a hub name, a folder, a file, or an object."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import datasets
from datasets.data_files import DataFilesDict, get_data_patterns
from datasets.exceptions import DatasetsError

from burnish.data.arrow import ArrowRows
from burnish.data.files import READERS, read_file
from burnish.data.rows import JoinedRows, ListRows, Rows
from burnish.errors import InputError
from burnish.notices import log

_FILE_SUFFIXES = {*READERS, ".arrow", ".csv", ".gz", ".parquet", ".tsv", ".txt", ".xlsx", ".zip"}


def load_rows(source: str, *, config: str | None = None, split: str = "train") -> Rows:
    """One split of a hub dataset, a folder or a file. A file, or a folder without splits, is the split "train"."""
    source = str(source)
    path = Path(source).expanduser()
    if not source.strip():
        raise InputError("The dataset's name is empty. Give a hub name, a folder or a file.")
    if path.is_file():
        _refuse_config(config, source)
        return read_file(_pick_split({"train": path}, split, source), path.name)
    if path.is_dir():
        return as_rows(_load_folder(path.absolute(), config, split, source))
    if path.suffix.lower() in _FILE_SUFFIXES or source.startswith((".", "/", "~")) or source.count("/") > 1:
        raise InputError(f"There is no file or folder {source}. Check the path.")
    subject = f"{source}, which is no local file or folder, from the hub"
    return as_rows(_load(subject, lambda: datasets.load_dataset(source, config, split=split)))


def as_rows(dataset: Any) -> Rows:
    """`Rows` from a `datasets.Dataset` or a list of dicts."""
    if isinstance(dataset, Rows):
        rows = dataset
    elif isinstance(dataset, datasets.Dataset):
        rows = ArrowRows(dataset)
    elif isinstance(dataset, list | tuple):
        rows = ListRows(dataset)
    elif isinstance(dataset, datasets.DatasetDict | datasets.IterableDatasetDict):
        splits = ", ".join(map(str, dataset))
        raise InputError(f'The dataset holds splits ({splits}). Pass one of them, as in dataset["train"].')
    elif isinstance(dataset, datasets.IterableDataset):
        raise InputError(
            "An IterableDataset is not supported yet. Load it without streaming, or pass list(dataset.take(n))."
        )
    else:
        raise InputError(f"The dataset must be a datasets.Dataset or a list of dicts, not {type(dataset).__name__}.")
    if not len(rows):
        raise InputError("The dataset is empty: it holds no rows.")
    return rows


def _load_folder(folder: Path, config: str | None, split: str, source: str) -> Any:
    if any((folder / name).is_file() for name in ("dataset_dict.json", "state.json")):
        _refuse_config(config, source)
        saved = _load(source, lambda: datasets.load_from_disk(str(folder)))
        return _pick_split(saved if isinstance(saved, Mapping) else {"train": saved}, split, source)
    splits = _load(source, lambda: _files_by_split(folder, config))
    files = [Path(file) for file in _pick_split(splits, split, source)]
    readable = [file for file in files if file.suffix.lower() in READERS]
    if not readable:
        return _load(source, lambda: datasets.load_dataset(str(folder), config, split=split))
    if others := [file.name for file in files if file.suffix.lower() in _FILE_SUFFIXES - READERS.keys()]:
        log.warning("Only the JSON files of %s are read, not %s.", source, ", ".join(others))
    names = [str(file.relative_to(folder)) if file.is_relative_to(folder) else file.name for file in readable]
    return JoinedRows([read_file(file, name) for file, name in zip(readable, names, strict=True)])


def _files_by_split(folder: Path, config: str | None) -> Mapping[str, list[str]]:
    """Splits as `datasets` finds them: declared in the folder's README, or else told by the files' names."""
    card = folder / "README.md"
    if config is not None or (card.is_file() and b"\nconfigs:" in card.read_bytes()):
        return datasets.load_dataset_builder(str(folder), config).config.data_files
    return DataFilesDict.from_patterns(get_data_patterns(str(folder)), base_path=str(folder))


def _load(subject: str, loader: Callable[[], Any]) -> Any:
    try:
        return loader()
    except (OSError, ValueError, RuntimeError, DatasetsError) as error:
        reason = " ".join(str(error).split())
        raise InputError(f"Cannot load the dataset {subject}: {reason}") from error


def _pick_split(splits: Mapping[str, Any], split: str, source: str) -> Any:
    if split not in splits:
        raise InputError(f"{source} has no split {split!r}. It has: {', '.join(map(str, splits))}.")
    return splits[split]


def _refuse_config(config: str | None, source: str) -> None:
    if config is not None:
        raise InputError(f"{source} has no configurations, so dataset_config={config!r} cannot apply. Leave it out.")
