"""Finds the rows that the user means: a hub name, a folder, a file, a glob, or an object.

`datasets` is imported only where it is used, so that lists and text files train on a machine that lacks it.
"""

import glob
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from burnish.chat.unread import is_metadata
from burnish.data.readers import folders
from burnish.data.readers.arrow import ArrowRows, StreamRows, read_parquet
from burnish.data.readers.json_files import read_json
from burnish.data.readers.rows import JoinedRows, ListRows, Origin, Rows
from burnish.data.readers.selection import ColumnChoice, select
from burnish.data.readers.tables import Table
from burnish.data.readers.text_files import TextFile, read_text
from burnish.data.schema.arrow_types import RENDERED_COLUMNS, row_parser
from burnish.data.schema.row_schemas import COLUMN_NAMES
from burnish.data.schema.visuals import MEDIA_COLUMNS
from burnish.errors import InputError
from burnish.runtime.logs import log, recording

DataFiles = str | Sequence[str] | Mapping[str, str | Sequence[str]] | None
_Splits = Mapping[str, Callable[[], Rows]]


def load_rows(
    source: str | os.PathLike[str],
    *,
    config: str | None = None,
    split: str = "train",
    streaming: bool = False,
    columns: ColumnChoice | None = None,
    data_dir: str | None = None,
    data_files: DataFiles = None,
    in_mixture: bool = False,
) -> Rows:
    """Load one split of a hub dataset, a folder, a file or a glob. What has no splits is the split "train"."""
    source = os.fspath(source)
    if not source.strip():
        raise InputError("The dataset's name is empty. Give a hub name, a folder or a file.")
    reader = _Reader(source, config, columns or ColumnChoice(), data_dir, data_files, in_mixture)
    if (splits := reader.local_splits()) is None:
        return as_rows(reader.through_datasets(split, streaming))
    rows = as_rows(_pick_split(splits, split, source))
    return JoinedRows([rows], streaming=True) if streaming else rows


def as_rows(dataset: Any) -> Rows:
    """Make `Rows` of a `Dataset`, an `IterableDataset`, a list of dicts, or a source that `load_rows` takes."""
    if isinstance(dataset, str | os.PathLike):
        return load_rows(dataset)
    if isinstance(dataset, Rows):
        rows = dataset
    elif isinstance(dataset, list | tuple):
        rows = ListRows(dataset)
    else:
        rows = _dataset_rows(dataset, Origin(), ColumnChoice())
    if rows.length == 0:
        raise InputError("The dataset is empty: it holds no rows.")
    return rows


def has_no_splits(source: str) -> bool:
    """Return whether `source` names a file or a glob."""
    path = Path(source).expanduser()
    return path.is_file() or (not path.exists() and glob.has_magic(source))


@dataclass(frozen=True)
class _Reader:
    """One source, with the options that say how its files are found and read."""

    source: str
    config: str | None
    columns: ColumnChoice
    data_dir: str | None
    data_files: DataFiles
    in_mixture: bool  # if so a file is named by its whole path, since two parts may each have a train.jsonl

    @property
    def _path(self) -> Path:
        return Path(self.source).expanduser()

    @property
    def _builder(self) -> str | None:
        """The format, where the source is spelt as in `load_dataset("json", data_files=...)`."""
        is_builder = self.source in folders.FORMATS.values() and bool(self.data_files or self.data_dir)
        return self.source if is_builder and not self._path.is_dir() else None

    def local_splits(self) -> _Splits | None:
        """Return how to read each split, or None for what only `datasets` can read."""
        if has_no_splits(self.source):
            _refuse_config(self.config, self.source)
            if self.data_dir or self.data_files:
                raise InputError(f"{self.source} names its files itself. Leave data_dir and data_files out.")
            if not self._path.is_file():
                return self._splits({"train": folders.matching(Path(), self.source)}, Path())
            if self._path.suffix.lower() in folders.PACKED:
                return None
            return {"train": partial(self._read_file, self._path, self._name(self._path, self._path.parent))}
        if not (self._builder or self._path.is_dir()):
            return None
        folder = (Path() if self._builder else self._path) / Path(self.data_dir or "").expanduser()
        if self.data_files:
            given = self.data_files if isinstance(self.data_files, Mapping) else {"train": self.data_files}
            patterns = {name: [some] if isinstance(some, str) else some for name, some in given.items()}
            if any("://" in pattern for some in patterns.values() for pattern in some):
                return None
            found = {name: folders.matching(folder, *some) for name, some in patterns.items()}
            return self._splits(found, folder)
        folder = folder.absolute()
        if any((folder / name).is_file() for name in ("dataset_dict.json", "state.json")):
            return self._saved_splits(folder)
        found = _load(self.source, lambda: folders.files_by_split(folder, self.config, self._holds_rows))
        return self._splits(found, folder, log_other_splits=True)

    def through_datasets(self, split: str, streaming: bool) -> Rows:
        import datasets

        path, source, subject = self._path, str(self._path), self.source
        options = {name: value for name in ("data_dir", "data_files") if (value := getattr(self, name))}
        if path.is_file():
            source, options = str(path.absolute().parent), {"data_files": glob.escape(path.name)}
        elif not (path.is_dir() or self._builder or self.data_files):
            if folders.is_data(path) or self.source.startswith((".", "/", "~")) or self.source.count("/") > 1:
                raise InputError(f"There is no file or folder {self.source}. Check the path.")
            subject = f"{self.source}, which is no local file or folder, from the hub"
        load = partial(datasets.load_dataset, source, self.config, split=split, streaming=streaming, **options)
        dataset = _load(subject, load)
        if dataset.info.builder_name == "csv":
            features = (dataset.features or {}).items()
            typed = [name for name, kind in features if "string" not in str(kind) and not is_metadata(name)]
            if typed := [name for name in typed if name != "label"]:
                log.warning(
                    f"`datasets` does not read {', '.join(typed)} of {self.source} as text, so 007 becomes 7. "
                    "A local, unpacked CSV file keeps its cells as they are."
                )
        return self._from_dataset(dataset)

    def _from_dataset(self, dataset: Any) -> Rows:
        return _dataset_rows(dataset, Origin(self.source if self.in_mixture else None), self.columns)

    def _saved_splits(self, folder: Path) -> _Splits:
        import datasets

        _refuse_config(self.config, self.source)
        saved = _load(self.source, lambda: datasets.load_from_disk(str(folder)))
        splits = saved if isinstance(saved, Mapping) else {"train": saved}
        return {name: partial(self._from_dataset, dataset) for name, dataset in splits.items()}

    def _splits(
        self, found: Mapping[str, list[Path]], folder: Path, *, log_other_splits: bool = False
    ) -> _Splits | None:
        """Return how to read each split, or None if that takes `datasets`."""

        def read(split: str) -> Rows:
            names = {file: self._name(file, folder) for files in found.values() for file in files}
            files = found[split] if self._builder else folders.readable(found[split], names, self.source)
            others = [f"{names[file]} ({other})" for other in found if other != split for file in found[other]]
            if log_other_splits and others and split == "train":
                log.info("Other splits of %s are not trained on: %s.", self.source, folders.listed(others))
            return JoinedRows([self._read_file(file, names[file]) for file in files])

        files = [file for some in found.values() for file in some]
        if not has_no_splits(self.source) and folders.need_datasets(files, any_suffix=bool(self._builder)):
            return None
        return {split: partial(read, split) for split in found}

    def _name(self, file: Path, folder: Path) -> str:
        base = Path.cwd() if self.in_mixture else folder.absolute()
        return str(file.absolute().relative_to(base) if file.absolute().is_relative_to(base) else file)

    def _holds_rows(self, file: Path) -> bool:
        """Return whether a file that nobody named is data, and not notes or statistics."""
        try:
            with recording():
                return any(str(name).strip().lower() in COLUMN_NAMES for name in self._read_file(file, "").first())
        except InputError:
            return False

    def _read_file(self, path: Path, name: str) -> Rows:
        """Return the rows of a file, which messages call `name`. Only the first is checked here."""
        known, format = COLUMN_NAMES | self.columns.names, self._builder or folders.format_of(path)
        readers: dict[str | None, Callable[[Path, str], TextFile]] = {
            "json": read_json,
            "csv": partial(Table, known=known),
            "text": partial(read_text, known=() if self._builder else known),
        }
        try:
            if format == "parquet":
                rows = _dataset_rows(
                    read_parquet(path, name), Origin(name, folder=path.absolute().parent), self.columns
                )
            elif format in readers:
                rows = text = readers[format](path, name)
                if self.columns:
                    text.choose(self.columns)
            else:
                raise InputError(
                    f"Cannot read {name}: a data file must end in {', '.join(folders.FORMATS)}, and a text file may "
                    "add .gz. Convert or unpack it."
                )
            rows.first()
        except OSError as error:
            raise InputError(f"Cannot read {name}: {error.strerror or error}.") from error
        return rows


def _dataset_rows(dataset: Any, origin: Origin, columns: ColumnChoice) -> Rows:
    import datasets

    if isinstance(dataset, datasets.Dataset | datasets.IterableDataset):
        names = tuple(dataset.column_names or next(iter(dataset), ())) if columns else ()
        chosen = columns.apply_to_dataset(dataset, names) if columns else dataset
        kind = StreamRows if isinstance(dataset, datasets.IterableDataset) else ArrowRows
        rows = kind(chosen, origin, row_parser(chosen.features), MEDIA_COLUMNS | RENDERED_COLUMNS)
        rows.stored_columns = names
        return rows
    if isinstance(dataset, datasets.DatasetDict | datasets.IterableDatasetDict):
        splits = ", ".join(map(str, dataset))
        raise InputError(f'The dataset holds splits ({splits}). Pass one of them, as in dataset["train"].')
    raise InputError(
        "The dataset must be a Dataset or IterableDataset of `datasets`, a list of dicts or a path, "
        f"not {type(dataset).__name__}."
    )


def _load(subject: str, loader: Callable[[], Any]) -> Any:
    from datasets.exceptions import DatasetsError

    try:
        return loader()
    except (OSError, ValueError, RuntimeError, DatasetsError) as error:
        reason = " ".join(str(error).split())
        raise InputError(f"Cannot load the dataset {subject}: {reason}") from error


def _pick_split(splits: _Splits, split: str, source: str) -> Rows:
    """Return a split by its name, or in the notation of `datasets`, as in train[:10%]+test."""
    if split in splits:
        return splits[split]()
    if split == "all":
        return JoinedRows([read() for read in splits.values()])
    if "+" in split:
        return JoinedRows([_pick_split(splits, term.strip(), source) for term in split.split("+")])
    if (name := split.partition("[")[0]) not in splits:
        raise InputError(f"{source} has no split {split!r}. It has: {', '.join(map(str, splits))}.")
    from datasets import ReadInstruction

    rows = splits[name]()
    [span] = _load(source, lambda: ReadInstruction.from_spec(split).to_absolute({name: len(rows)}))
    return select(rows, np.arange(span.from_, span.to))


def _refuse_config(config: str | None, source: str) -> None:
    if config is not None:
        raise InputError(f"{source} has no configurations, so dataset_config={config!r} cannot apply. Leave it out.")
