"""The record of a run on disk: `run.json`, and JSON Lines files that only grow, but for a resumed run's rewind.

It knows no tensor or trainer, and imports only the standard library, so that reading a record is quick.
"""

import json
import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from burnish.errors import InputError

FORMAT_VERSION = 1
FOLDER, RUN = "record", "run.json"
STREAMS = ("steps", "evals", "warnings", "samples")  # each is <name>.jsonl, and each line has its "step"

Json = dict[str, Any]


@dataclass(frozen=True)
class Record:
    """Plain JSON, as docs/monitoring.md describes it. The lists are in the order of their steps."""

    folder: Path
    run: Json
    steps: list[Json]
    evals: list[Json]
    warnings: list[Json]
    samples: list[Json]


def read_record(folder: str | os.PathLike[str]) -> Record:
    """The record in an output folder, or a record's own folder. The run may still be writing it."""
    given = Path(folder)
    place = given / FOLDER if (given / FOLDER / RUN).is_file() else given
    try:
        run = _parse((place / RUN).read_bytes())
        steps, evals, warnings, samples = (_read_lines(place / f"{name}.jsonl") for name in STREAMS)
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(f"{given} has no {FOLDER}/{RUN}. Give the output_dir of a run.") from None
    except OSError as error:
        raise InputError(f"Cannot read the record in {place}: {error.strerror}.") from error
    if "format_version" not in run:
        raise InputError(f"{place / RUN} is damaged, or is not a run's record. Give the output_dir of a run.")
    if run["format_version"] != FORMAT_VERSION:
        raise InputError(
            f"{place / RUN} has format version {run['format_version']}, and this burnish reads {FORMAT_VERSION}. "
            "Upgrade burnish."
        )
    latest = {(line["step"], *line["metrics"]): line for line in evals}  # an evaluation can be repeated
    return Record(place, run, steps, list(latest.values()), warnings, samples)


def write_run(folder: Path, run: Json) -> None:
    """Replace `run.json` at once, so that a reader or a kill finds it whole."""
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder / f".{RUN}"
    draft.write_text(json.dumps(strict({"format_version": FORMAT_VERSION} | run), indent=1) + "\n", encoding="utf-8")
    draft.replace(folder / RUN)


def append_lines(path: Path, lines: Iterable[Json]) -> None:
    """Add all of `lines`, or after an error none: half a line would also spoil the next one."""
    data = "".join(json.dumps(strict(line), separators=(",", ":")) + "\n" for line in lines).encode()
    with path.open("ab", buffering=0) as file:
        size = file.tell()
        try:
            while data:
                data = data[file.write(data) :]
        except OSError:
            file.truncate(size)
            raise


def rewind(path: Path, is_later: Callable[[Json], bool]) -> None:
    """Cut the file, if there is one, before its first line that `is_later` or that a kill left unfinished."""
    if not path.exists():
        return
    with path.open("r+b") as file:
        size = 0
        for text in file:
            line = _parse(text)
            if not text.endswith(b"\n") or (_has_step(line) and is_later(line)):
                break
            size += len(text)
        file.truncate(size)


def strict(value: Any) -> Any:
    """`value` as every JSON reader takes it: NaN and infinities are null, and what JSON has no type for is text."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, Mapping):
        return {str(key): strict(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(strict, value))
    return strict(value.tolist()) if hasattr(value, "tolist") else str(value)


def _read_lines(path: Path) -> list[Json]:
    lines = map(_parse, path.read_bytes().splitlines() if path.exists() else ())
    return sorted(filter(_has_step, lines), key=lambda line: line["step"])


def _parse(text: bytes) -> Json:
    """The object that `text` spells, or an empty one if it is torn."""
    try:
        value = json.loads(text)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def _has_step(line: Json) -> bool:
    return isinstance(line.get("step"), int)
