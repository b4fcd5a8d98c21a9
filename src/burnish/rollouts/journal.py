"""Keeps each scored completion in a JSON Lines file, with its rewards and what `log_extra` said of it."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

FORMAT_VERSION = 1


def append(
    path: Path,
    step: int | None,
    prompts: list[Any],
    completions: list[Any],
    rewards: Mapping[str, np.ndarray],
    extra: Mapping[str, list[Any]],
    feedback: list[str | None],
) -> None:
    """Add a line for each completion. Nothing that the file holds already is overwritten."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="utf-8") as file:
        for index, (prompt, completion) in enumerate(zip(prompts, completions, strict=True)):
            line = {"format_version": FORMAT_VERSION, "step": step, "prompt": prompt, "completion": completion}
            line["rewards"] = {name: None if math.isnan(r[index]) else r[index] for name, r in rewards.items()}
            line["extra"] = {str(name): _share(values, index, len(prompts)) for name, values in extra.items()}
            line |= {"feedback": feedback[index]} if feedback[index] else {}
            file.write(json.dumps(line, default=_plain) + "\n")


def _share(values: list[Any], index: int, count: int) -> Any:
    """A completion's value. It has several if several functions logged the column, and all if they cannot be dealt."""
    if len(values) == count:
        return values[index]
    return values if len(values) % count else values[index::count]


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
