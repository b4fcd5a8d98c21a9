"""Keeps stores between runs, each under a hash of all that decided its content. A fault here never stops a run."""

import hashlib
import os
import re
import shutil
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import IO

from burnish.data.store.examples import FORMAT_VERSION, Examples, verify
from burnish.runtime import version_of
from burnish.runtime.files import replacing
from burnish.runtime.logs import log

_LIBRARIES = ("burnish", "datasets", "jinja2", "pyarrow", "tokenizers", "transformers")
_SOURCES = ("*.py", "runtime/*.py", "chat/**/*.py", "data/**/*.py")
_OWN_FILE = re.compile(r"[0-9a-f]{32}\.(examples|[0-9a-f]{32}\.partial)")
_KEPT_SECONDS = 30 * 24 * 3600


def cache_folder() -> Path | None:
    """Return the cache's folder, or None if the cache is turned off."""
    chosen = os.environ.get("BURNISH_CACHE", "")
    if chosen.lower() == "off":
        return None
    folder = Path(chosen) if chosen else Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "burnish")
    return Path(os.path.expanduser(folder), "examples")  # noqa: PTH111, as Path's raises where there is no home


def entry(folder: Path, *causes: str) -> Path:
    """Return where this code keeps the store that `causes` determine."""
    key = repr((FORMAT_VERSION, _code_version(), causes))
    return folder / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.examples"


def load(path: Path) -> Examples | None:
    try:
        with path.open("rb") as file:
            verify(file)
            examples = Examples(file)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError) as error:
        log.warning("Cannot use the cache entry %s (%s), so the rows are encoded again.", path, _reason(error))
        return None
    with suppress(OSError):  # a read-only cache still serves
        os.utime(path)
    return examples


def save(path: Path, store: IO[bytes]) -> None:
    """Copy a store into the cache, naming it only once it is whole. Runs that race write the same content."""
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # tokens are as private as their text
        _remove_unused(path.parent)
        with replacing(path) as partial, partial.open("xb") as file:
            store.seek(0)
            shutil.copyfileobj(store, file)
    except OSError as error:
        log.warning(
            "Cannot write to the cache in %s (%s), so the next run will encode the rows again. "
            "Set BURNISH_CACHE to another folder, or to off.",
            path.parent,
            _reason(error),
        )


def _remove_unused(folder: Path) -> None:
    for path in folder.iterdir():
        with suppress(OSError):  # another run may be doing the same
            if _OWN_FILE.fullmatch(path.name) and path.stat().st_mtime < time.time() - _KEPT_SECONDS:
                path.unlink()


def _reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)


@cache
def _code_version() -> str:
    """Hash the source of this layer and those below it, since a checkout changes while its version does not."""
    root = Path(__file__).parents[2]
    digest = hashlib.sha256(repr([version_of(name) for name in _LIBRARIES]).encode())
    for path in sorted(path for pattern in _SOURCES for path in root.glob(pattern)):
        digest.update(path.read_bytes())
    return digest.hexdigest()
