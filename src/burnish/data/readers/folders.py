"""Finds the files of a folder or a glob, and their splits. Every data file is either read or named to the user."""

import glob
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from burnish.errors import InputError
from burnish.runtime.logs import log

# The formats have the names of the builders of `datasets`.
FORMATS = {".json": "json", ".jsonl": "json", ".ndjson": "json", ".csv": "csv", ".tsv": "csv", ".txt": "text"}
FORMATS |= {".parquet": "parquet"}
PACKED = {".arrow", ".bz2", ".lz4", ".xz", ".zip", ".zst"}  # left to `datasets`
_UNREAD = {".gz", ".ods", ".xls", ".xlsx"}
_ONLY_TRAIN = re.compile(r"train(ing)?([-_ ]?\d.*|\..*)?", re.IGNORECASE)
_NUM_LISTED = 20


def format_of(file: Path) -> str | None:
    format = FORMATS.get(_unpacked(file).suffix.lower())
    return None if format == "parquet" and _unpacked(file) != file else format


def is_data(file: Path) -> bool:
    return file.suffix.lower() in {*FORMATS, *PACKED, *_UNREAD}


def matching(folder: Path, *patterns: str) -> list[Path]:
    """Return the files that each pattern names, in the order of their names."""
    files: list[Path] = []
    for pattern in patterns:
        path = Path(pattern).expanduser()
        literal = glob.escape(str(path)) if (folder / path).is_file() else str(path)
        # Path.glob takes no absolute pattern, and matches hidden files.
        names = glob.glob(literal, root_dir=folder, recursive=True)  # noqa: PTH207
        if not (found := [folder / name for name in sorted(names) if (folder / name).is_file()]):
            raise InputError(f"There is no file that matches {folder / path}. Check the path.")
        files += found
    return files


def files_by_split(folder: Path, config: str | None, holds_rows: Callable[[Path], bool]) -> dict[str, list[Path]]:
    """Find the splits as `datasets` does: declared in the folder's README, or else told by the files' names.

    `datasets` passes over a file whose name tells no split. Here it is trained on, unless the folder was clearly split
    on purpose: then it may be a copy or held out, and is named.
    """
    import datasets
    from datasets.data_files import DataFilesDict, DataFilesList, get_data_patterns

    card = folder / "README.md"
    if config is not None or (card.is_file() and b"\nconfigs:" in card.read_bytes()):
        declared = datasets.load_dataset_builder(str(folder), config).config.data_files
        return {str(split): list(map(Path, files)) for split, files in declared.items()}
    base = glob.escape(str(folder))
    patterns = get_data_patterns(base)
    has_splits = patterns != {"train": ["**"]}
    found = DataFilesDict.from_patterns(patterns, base_path=base) if has_splits else {}
    splits = {str(split): list(map(Path, files)) for split, files in found.items()}
    placed, others = {file for files in splits.values() for file in files}, list[Path]()
    for file in map(Path, DataFilesList.from_patterns(["**"], base_path=base)):
        if file not in placed:
            split = _split_in_capitals(file.relative_to(folder)) if format_of(file) else None
            (splits.setdefault(split, []) if split else others).append(file)
    if not splits:
        return {"train": others}
    named = [part for file in splits.get("train", ()) for part in file.relative_to(folder).parts]
    is_complete = bool(named) and (len(splits) > 1 or any(map(_ONLY_TRAIN.fullmatch, named)))
    if joining := [file for file in others if not is_complete and format_of(file) != "text" and holds_rows(file)]:
        splits["train"] = sorted([*splits.get("train", ()), *joining])
    if left := [str(file.relative_to(folder)) for file in others if is_data(file) and file not in joining]:
        log.warning("No split of %s has %s. To read such a file, name it or give a glob.", folder.name, listed(left))
    return splits


def need_datasets(files: Sequence[Path], *, any_suffix: bool) -> bool:
    """Return whether only `datasets` reads these files, as with a folder of images and its metadata.jsonl."""
    if any_suffix:
        return any(file.suffix.lower() in PACKED for file in files)
    known = [file for file in files if format_of(file)]
    if any(file.suffix.lower() in PACKED for file in files) and all(format_of(file) == "text" for file in known):
        return True
    return len(known) < len(files) and all(file.stem == "metadata" for file in known)


def readable(files: Sequence[Path], names: Mapping[Path, str], source: str) -> list[Path]:
    """Choose the files to read. A .txt file beside other data is taken for notes, and a .gz file for a copy."""
    present = set(files)
    known = [file for file in files if format_of(file) and not (file != _unpacked(file) in present)]
    if not (chosen := [file for file in known if format_of(file) != "text"] or known):
        raise InputError(f"{source} has no file that ends in {', '.join(FORMATS)}. Convert or unpack its files.")
    if left := [names[file] for file in sorted(present.difference(chosen)) if is_data(file)]:
        log.warning("Of the files of %s, these are not read: %s.", source, listed(left))
    seen: dict[Path, Path] = {}
    for file in chosen:  # train.csv beside train.jsonl is more likely a conversion than more data
        if (other := seen.setdefault(_unpacked(file).with_suffix(""), file)) != file:
            raise InputError(
                f"{source} holds both {names[other]} and {names[file]}, which may be the same rows. Name one file."
            )
    if len(chosen) > 1:
        log.info("Reading %d files of %s: %s.", len(chosen), source, listed([names[file] for file in chosen]))
    return chosen


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NUM_LISTED:,} more" if len(names) > _NUM_LISTED else ""
    return ", ".join(names[:_NUM_LISTED]) + more


def _unpacked(file: Path) -> Path:
    return file.with_suffix("") if file.suffix.lower() == ".gz" else file


def _split_in_capitals(name: Path) -> str | None:
    """Find the split of a file such as Test.csv, which `datasets` would train on."""
    from datasets.data_files import SPLIT_KEYWORDS

    words = [word.lower() for word in re.findall(r"[A-Za-z]+", str(name)) if not word.islower()]
    return next((str(split) for word in words for split, known in SPLIT_KEYWORDS.items() if word in known), None)
