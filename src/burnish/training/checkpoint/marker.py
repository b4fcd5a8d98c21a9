"""The file that makes a folder a checkpoint: its step, and the size and checksum of everything in it."""

import hashlib
import json
from collections import ChainMap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash
from safetensors import SafetensorError, safe_open

from burnish.distributed.collectives import on_first, together
from burnish.distributed.world import ALONE, World
from burnish.errors import InputError, unknown_format
from burnish.runtime.files import write_json
from burnish.runtime.serialization import SHARDS_SUFFIX

MARKER = "burnish_checkpoint.json"
FORMAT_VERSION = 2  # 1 has no shards, and is written wherever that is enough


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    step: int
    resumable: bool  # False if it holds the model alone


class DamagedError(InputError):
    """A checkpoint that is not whole. `fault` names the file."""

    def __init__(self, folder: Path, fault: str) -> None:
        super().__init__(folder, fault)
        self.folder, self.fault = folder, fault

    def __str__(self) -> str:
        return f"{self.folder} is not a whole checkpoint: {self.fault}."


def seal(folder: Path, step: int, *, resumable: bool, world: World = ALONE) -> None:
    """Write the marker for the files that the folder holds now. The ranks share the reading."""
    paths = on_first(world, lambda: sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file()))
    with together(world):
        own = {
            path: {"size": (folder / path).stat().st_size, "xxh128": _checksum(folder / path)}
            for path in paths[world.rank :: world.size]
        }
    found = ChainMap(*world.gather(own))
    version = FORMAT_VERSION if any(path.parent.suffix == SHARDS_SUFFIX for path in paths) else 1
    files = {path.as_posix(): found[path] for path in paths}
    marker = {"format_version": version, "step": step, "resumable": resumable, "files": files}
    marker["xxh128"] = _own_checksum(marker)
    on_first(world, lambda: write_json(folder / MARKER, marker, indent=1))


def verify(folder: Path) -> Checkpoint:
    """Read every file that the marker lists, and raise unless each is as it was saved. Other files are ignored."""
    try:
        marker = _read(folder)
        fault = _first_fault(folder, marker["files"]) if "files" in marker else _unreadable_weights(folder)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError) as error:
        fault = f"{Path(error.filename).relative_to(folder)} is missing"
    except OSError as error:  # the fault may be the mount's or a permission's, so it is no reason to go back a step
        raise InputError(f"Cannot read {error.filename or folder}: {error.strerror}.") from error
    if fault:
        raise DamagedError(folder, fault)
    return Checkpoint(folder, marker["step"], marker["resumable"])


def sealed_files(folder: Path) -> set[str]:
    """The files that burnish wrote into a checkpoint. Empty if it is a link, or has no marker that can be read."""
    try:
        marker = _read(folder)
    except (InputError, OSError):
        return set()
    present = (path.relative_to(folder).as_posix() for path in folder.rglob("*"))  # for a marker that lists none
    return set() if folder.is_symlink() else {MARKER, *marker.get("files", present)}


def _read(folder: Path) -> dict[str, Any]:
    try:
        marker = json.loads((folder / MARKER).read_bytes())
        newer = marker["format_version"] > FORMAT_VERSION
    except (ValueError, KeyError, TypeError):
        raise DamagedError(folder, f"{MARKER} is cut short or altered") from None
    if newer:
        raise unknown_format(folder, marker["format_version"], FORMAT_VERSION)
    step = marker.get("step")
    bare = isinstance(step, int) and marker == {"format_version": 1, "step": step, "resumable": False}
    if not bare and marker.get("xxh128") != _own_checksum(marker):
        raise DamagedError(folder, f"{MARKER} does not match its checksum")
    return dict(marker)


def _first_fault(folder: Path, files: dict[str, dict[str, Any]]) -> str | None:
    for name, saved in files.items():  # sizes first, since they cost nothing to check
        if (size := (folder / name).stat().st_size) != saved["size"]:
            return f"{name} has {size:,} bytes and was saved with {saved['size']:,}"
    for name, saved in files.items():
        if _checksum(folder / name) != saved["xxh128"]:
            return f"{name} does not match its checksum"
    return None


def _unreadable_weights(folder: Path) -> str | None:
    """Find weights that are shorter than their headers say, which is all that shows without checksums."""
    paths = sorted(folder.rglob("*.safetensors"))
    for path in paths:
        try:
            safe_open(path, "np")
        except SafetensorError:
            return f"{path.relative_to(folder)} is cut short or altered"
    return None if paths else "its weights are missing"


def _checksum(path: Path) -> str:
    """Hash with XXH128, which keeps up with a disk. SHA-256 would add a minute to a 7B model's checkpoint."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh128).hexdigest()


def _own_checksum(marker: dict[str, Any]) -> str:
    rest = {key: value for key, value in marker.items() if key != "xxh128"}
    return xxhash.xxh128_hexdigest(json.dumps(rest, sort_keys=True, separators=(",", ":")).encode())
