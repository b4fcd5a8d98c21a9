"""Logs each scored completion to a JSON Lines file, with its rewards and what `log_extra` was given for it."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from burnish.runtime import records
from burnish.runtime.logs import warn_once

FORMAT_VERSION = 1
NAME = "completions.jsonl"
_OPENING = re.compile(rb'\{"format_version": ?\d+, ?"step"')


def lines(
    step: int | None,
    prompts: list[Any],
    completions: list[Any],
    rewards: Mapping[str, np.ndarray],
    extra: Mapping[str, list[Any]],
    feedback: list[str | None],
    *,
    evaluation: bool,
) -> list[records.Json]:
    """Return a line for each completion. `step` counts the optimizer steps taken before the one that uses them."""
    made = []
    for index, (prompt, completion) in enumerate(zip(prompts, completions, strict=True)):
        line = {"format_version": FORMAT_VERSION, "step": step, "prompt": prompt, "completion": completion}
        line["rewards"] = {name: values[index] for name, values in rewards.items()}
        line["extra"] = {name: _value_for(values, index, len(prompts)) for name, values in extra.items()}
        line |= {"feedback": feedback[index]} if feedback[index] else {}
        made.append(records.strict(line | ({"evaluation": True} if evaluation else {})))
    return made


def append(path: Path, lines: list[records.Json]) -> None:
    if path.exists() and not is_ours(path):
        warn_once(f"{path} is not a file of burnish's, so completions are not kept. Move it, or change output_dir.")
        return
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        records.append_lines(path, lines)
    except OSError as error:
        warn_once(f"Cannot write to {path}: {error.strerror}. Training goes on, and some completions are not kept.")


def is_ours(path: Path) -> bool:
    """Return False if there is no such file, or if it is the user's, such as a dataset of the same name."""
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError:
        return False
    return not start or _OPENING.match(start) is not None


def rewind(path: Path, step: int) -> None:
    """Forget what was sampled after the checkpoint of `step`. That step's evaluation came before it."""
    if is_ours(path):
        records.rewind(path, lambda line: line["step"] + (not line.get("evaluation")) > step)


def _value_for(values: list[Any], index: int, count: int) -> Any:
    """Pick a completion's value, or several if several functions logged the column, or all if the count is off."""
    if len(values) == count:
        return values[index]
    return values if len(values) % count else values[index::count]
