"""Reads and writes the record of a run: `run.json`, and JSON Lines files that only a resumed run cuts back.

It must not import torch or another large library, so that reading a record is quick.
"""

import json
import math
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import NoneType
from typing import Any

from burnish.errors import InputError, unknown_format
from burnish.runtime.files import write_json
from burnish.runtime.redaction import without_secrets

FORMAT_VERSION = 1
FOLDER, RUN = "record", "run.json"

Json = dict[str, Any]

# What readers rely on. A shape is a type, a pair of alternatives, a list of one shape, or a dict of shapes, in which
# the key "*" stands for every key, and one that ends in "?" may be absent or null. `float` takes any finite number.
_NUMBERS = {"*": (float, NoneType)}
_DATA = {"num_rows": int, "num_kept": int, "num_tokens": int, "counts": {"*": int}, "first_rows": {"*": [str]}}
_RUN = dict.fromkeys(("name", "trainer", "model", "headline", "status", "started"), str) | {
    "max_steps": int,
    "resumed_at": [int],
    "config": dict,
    "error?": str,
    "rewards?": {"*": float},
    "reward_digests?": {"*": str},
    "data?": _DATA,
    "data_summary?": str,
    "eval_data?": {"*": _DATA},
    "datasets?": {"*": {"name?": str, "digests": [str], "summary": str}},
    **dict.fromkeys(("peft?", "given?", "chosen?", "versions?"), dict),
}
_EPISODE = {
    "spans": [{"text": str, "trained": bool}],
    "trained_tokens": int,
    "reward?": float,
    "rewards?": _NUMBERS,
    "advantage?": float,
    "tool_calls?": [{"name": str}],
}
STREAMS: dict[str, Json] = {  # each is <name>.jsonl
    "steps": {"step": int, "time?": float, "elapsed": float, "seconds": {"*": float}, "metrics": _NUMBERS},
    "evals": {"step": int, "metrics": _NUMBERS},
    "warnings": {"step": int, "kind": (str, NoneType), "message": str},
    "samples": {"step": int, "kind": str, "size": int, "of?": int, "holds?": [str], "episodes": [_EPISODE]},
}


@dataclass(frozen=True)
class Record:
    """A run's record, as docs/reference/stored-formats.md describes it. The lists are in the order of their steps."""

    folder: Path
    run: Json
    steps: list[Json]
    evals: list[Json]
    warnings: list[Json]
    samples: list[Json]


def read_record(folder: str | os.PathLike[str]) -> Record:
    """Return the record in an output folder, or a record's own folder. The run may still be writing it."""
    given = Path(folder)
    place = given / FOLDER if (given / FOLDER / RUN).is_file() else given
    try:
        run = _read_run(place / RUN)
        steps, evals, warnings, samples = (_read_lines(place / f"{name}.jsonl", STREAMS[name]) for name in STREAMS)
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(f"{given} has no {FOLDER}/{RUN}. Give the output_dir of a run.") from None
    except OSError as error:
        raise InputError(f"Cannot read the record in {place}: {error.strerror}.") from error
    return Record(place, run, steps, evals, warnings, samples)


def write_run(folder: Path, run: Json) -> None:
    """Replace `run.json` at once, so that a reader or a kill finds it whole."""
    folder.mkdir(parents=True, exist_ok=True)
    partial = folder / f".{RUN}"
    write_json(partial, _shareable({"format_version": FORMAT_VERSION} | run), indent=1)
    partial.replace(folder / RUN)


def is_written(folder: Path, run: Json) -> bool:
    """Return whether `run.json` is still this run's."""
    with suppress(OSError, InputError):
        return bool(_read_run(folder / RUN).get("id") == run["id"])
    return False


def append_lines(path: Path, lines: Iterable[Json]) -> None:
    """Add all of `lines`, or after an error none: half a line would also spoil the next one."""
    data = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in _shareable(list(lines))).encode()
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
            if not text.endswith(b"\n"):
                break
            with suppress(ValueError):
                if is_later(_load(text, {"step": int})):
                    break
            size += len(text)
        file.truncate(size)


def strict(value: Any) -> Any:
    """Convert `value` to strict JSON, in which NaN and infinities are null and unknown types are text."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, Mapping):
        return {str(key): strict(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(strict, value))
    return strict(value.tolist()) if hasattr(value, "tolist") else str(value)


def _shareable(value: Any) -> Any:
    return without_secrets(strict(value))


def _read_run(path: Path) -> Json:
    try:
        run: Json = _load(path.read_bytes(), {"format_version": int})
        if run["format_version"] == FORMAT_VERSION:
            _check(run, _RUN)
            return run
    except ValueError as error:
        where = f" at line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
        raise InputError(f"{path} is damaged{where}, or is not a run's record: {_fault(error)}.") from None
    raise unknown_format(path, run["format_version"], FORMAT_VERSION)


def _read_lines(path: Path, shape: Json) -> list[Json]:
    lines = []
    for number, text in enumerate(path.read_bytes().splitlines(keepends=True) if path.exists() else (), 1):
        try:
            lines += [_load(text, shape)] if text.strip() else []
        except ValueError as error:
            if text.endswith(b"\n"):  # A line without its end is still being written, or a kill has torn it.
                raise InputError(f"{path} is damaged at line {number}: {_fault(error)}. Delete that line.") from None
    return sorted(lines, key=lambda line: line["step"])


def _load(text: bytes, shape: Json) -> Any:
    try:
        value = json.loads(text, parse_constant=lambda _: None)  # Python writes NaN where the record has null.
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    _check(value, shape)
    return value


def _check(value: Any, shape: Any, name: str = "it") -> None:
    if isinstance(shape, dict) and isinstance(value, dict):
        for key, inner in shape.items():
            for own in value if key == "*" else [key.removesuffix("?")]:
                if key.endswith("?") and value.get(own) is None:
                    continue
                if own not in value:
                    raise ValueError(f"{name} has no {own!r}")
                _check(value[own], inner, f"{own!r:.80}")
    elif isinstance(shape, list) and isinstance(value, list):
        for each in value:
            _check(each, shape[0], f"an item of {name}")
    elif isinstance(shape, dict | list) or not _is(value, shape):
        raise ValueError(f"{name} cannot be {value!r:.40}")


def _is(value: Any, shape: Any) -> bool:
    if isinstance(shape, tuple):
        return _is(value, shape[0]) or _is(value, shape[1])
    if shape in (int, float):
        return isinstance(value, int | shape) and abs(value) <= sys.float_info.max
    return isinstance(value, shape)


def _fault(error: ValueError) -> str:
    return "it is not JSON" if isinstance(error, json.JSONDecodeError | UnicodeError) else str(error)
