"""Writes a file whole or not at all, and JSON files in one way. Folders are changed by `training.checkpoint.disk`."""

import json
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a new name beside `path`. The file written there takes its place, unless the block raises."""
    partial = path.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


def write_json(path: Path, value: Any, *, indent: int = 2, **options: Any) -> None:
    path.write_text(json.dumps(value, indent=indent, **options) + "\n", encoding="utf-8")
