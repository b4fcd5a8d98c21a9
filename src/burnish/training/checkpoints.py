"""Periodic saves under `output_dir`. A folder named `checkpoint-<step>` is always whole."""

import json
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from burnish.errors import InputError
from burnish.notices import warn_once

MARKER = "burnish_checkpoint.json"
FORMAT_VERSION = 1


def require_writable(folder: Path) -> None:
    """Make the folder and write to it, so that a run does not learn at its end that it cannot save."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"Cannot write to output_dir {folder}: {error.strerror}. Choose another folder.") from error


class Checkpoints:
    """The saves of one run. `limit` counts these alone: what an earlier run left is not this run's to prune."""

    def __init__(self, output_dir: Path, write: Callable[[Path], None], *, limit: int | None) -> None:
        self._output_dir, self._write, self._limit = output_dir, write, limit
        self._kept: list[Path] = []

    def save(self, step: int) -> None:
        folder = self._output_dir / f"checkpoint-{step}"
        warn_once("Checkpoints hold the weights and the tokenizer. They load as models, and cannot be resumed.")
        if folder.exists() and folder not in self._kept:
            warn_once(f"Replacing checkpoints of an earlier run in {self._output_dir} where the steps are the same.")
        with tempfile.TemporaryDirectory(dir=self._output_dir, prefix=".saving-") as scratch:
            staged = Path(scratch, "new")
            staged.mkdir()
            self._write(staged)
            marker = {"format_version": FORMAT_VERSION, "step": step, "resumable": False}
            (staged / MARKER).write_text(json.dumps(marker) + "\n", encoding="utf-8")
            if folder.exists():
                folder.rename(Path(scratch, "replaced"))
            staged.rename(folder)
            if folder not in self._kept:
                self._kept.append(folder)
            while self._limit and len(self._kept) > self._limit:
                if (oldest := self._kept.pop(0)).exists():
                    shutil.move(oldest, scratch)  # moved first, so that a half-deleted one never has the name
