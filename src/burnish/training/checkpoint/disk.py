"""Changes a folder atomically: a change happens whole or not at all.

A change writes its new files into a hidden folder, flushes them, and only then records the renames that put them in
place. After a kill, `recover` finishes a change whose renames were recorded and discards any other.
"""

import errno
import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from burnish.distributed.collectives import on_first, together
from burnish.distributed.world import ALONE, World
from burnish.errors import InputError

SCRATCH_PREFIX = ".saving-"
FORMAT_VERSION = 1
_PLAN = "renames.json"
_SCRATCH_NAMES = {"new", "old", "draft.json", _PLAN}
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_held: set[int] = set()


@dataclass(frozen=True)
class Change:
    """A planned change to a folder. Write into `staged`, then list the renames in the order that they need."""

    folder: Path
    scratch: Path
    renames: list[tuple[Path, Path]] = field(default_factory=list)

    @property
    def staged(self) -> Path:
        return self.scratch / "new"

    def move(self, name: str, to: Path) -> None:
        self.renames.append((self.folder / name, to / name))

    def remove(self, name: str) -> None:
        self.move(name, self.scratch / "old")

    def install(self, name: str) -> None:
        if os.path.lexists(self.folder / name):
            self.remove(name)
        self.renames.append((self.staged / name, self.folder / name))


@contextmanager
def changing(folder: Path, world: World = ALONE) -> Iterator[Change]:
    """Carry out a change to `folder` when the block ends. If the block raises, the folder stays as it was.

    Every rank of `world` may write into `staged`. The first rank's renames are the ones that are made.
    """
    with _naming_a_full_disk(folder), ExitStack() as stack:
        change = Change(folder, folder / on_first(world, lambda: stack.enter_context(_scratch(folder)).name))
        if blind := [rank for rank, sees in enumerate(world.gather(change.staged.is_dir())) if not sees]:
            raise InputError(
                f"Rank {blind[0]} does not see what rank 0 writes to {folder}. "
                "Choose a folder on a file system that all machines share, by a path that is the same on each."
            )
        yield change
        world.barrier()
        with together(world), stack:
            if world.is_first:
                _commit(change)


@contextmanager
def _scratch(folder: Path) -> Iterator[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    recover(folder)
    scratch = Path(folder, Path(tempfile.mkdtemp(dir=folder, prefix=SCRATCH_PREFIX)).name)
    with locked(scratch):
        try:
            (scratch / "new").mkdir()
            (scratch / "old").mkdir()
            yield scratch
        finally:
            _finish(scratch)


def recover(folder: Path) -> None:
    """Finish or discard the changes of processes that died. One that is still under way is left alone."""
    for scratch in folder.glob(f"{SCRATCH_PREFIX}*/"):
        with suppress(FileNotFoundError), locked(scratch) as abandoned:
            if abandoned and {path.name for path in scratch.iterdir()} <= _SCRATCH_NAMES:  # or it is the user's
                _finish(scratch)


def _commit(change: Change) -> None:
    renames = [[path.relative_to(change.folder).as_posix() for path in pair] for pair in change.renames]
    draft = change.scratch / "draft.json"
    draft.write_text(json.dumps({"format_version": FORMAT_VERSION, "renames": renames}), encoding="utf-8")
    for path in (*change.scratch.rglob("*"), change.scratch, change.folder):
        _flush(path)
    draft.rename(change.scratch / _PLAN)
    _flush(change.scratch)


def _finish(scratch: Path) -> None:
    """Make the recorded renames. This is safe to repeat, since one that is done has no source or has a target."""
    folder, plan = scratch.parent, scratch / _PLAN
    if plan.exists():
        renames = _read_plan(plan)
        for source, target in renames:
            if os.path.lexists(source) and not os.path.lexists(target):
                target.parent.mkdir(parents=True, exist_ok=True)
                source.rename(target)
        for parent in {folder, *(target.parent for _, target in renames)}:
            if parent.exists():
                _flush(parent)
        for emptied in sorted({source.parent for source, _ in renames} - {folder}, reverse=True):
            with suppress(OSError):
                emptied.rmdir()
        plan.unlink()
        _flush(scratch)
    shutil.rmtree(scratch, ignore_errors=True)


def _read_plan(plan: Path) -> list[tuple[Path, Path]]:
    folder = plan.parent.parent
    with suppress(ValueError, KeyError, TypeError):
        stored = json.loads(plan.read_bytes())
        renames = [(folder / source, folder / target) for source, target in stored["renames"]]
        places = (Path(os.path.realpath(path.parent)) for pair in renames for path in pair)
        if stored["format_version"] == FORMAT_VERSION and all(p.is_relative_to(folder.resolve()) for p in places):
            return renames
    raise InputError(f"{plan.parent} holds an unfinished save that this burnish cannot finish. Move it elsewhere.")


def _flush(path: Path) -> None:
    if sys.platform == "win32":  # which cannot open a folder, nor flush a file that is open for reading
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # as some mounted buckets answer
            raise
    finally:
        os.close(descriptor)


@contextmanager
def _naming_a_full_disk(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # safetensors and tokenizers write from Rust, and give the error's number only in its text.
        quoted = re.search(r"(?:\(os error|Os \{ code:) (\d+)", str(error))
        number = int(quoted[1]) if quoted else getattr(error, "errno", None)
        if number not in _NO_ROOM:
            raise
        raise InputError(
            f"Cannot save to {folder}: {os.strerror(number)}. What was saved before is intact. "
            "Free some space, or choose another folder."
        ) from error


@contextmanager
def locked(folder: Path) -> Iterator[bool]:
    """Hold the folder's lock, which dies with the process. False if another holds it; True where there are no locks."""
    if sys.platform == "win32":
        yield True
        return
    import fcntl

    descriptor, free = os.open(folder, os.O_RDONLY), True
    _held.add(descriptor)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            free = not isinstance(error, BlockingIOError)
        yield free
    finally:
        if descriptor in _held:
            _held.remove(descriptor)
            os.close(descriptor)


def is_locked_here(folder: Path) -> bool:
    """Whether this process holds the folder's lock."""
    return any(os.path.samestat(os.fstat(descriptor), folder.stat()) for descriptor in tuple(_held))


def _drop_inherited_locks() -> None:
    """Close the locks in a forked worker, which could outlive its run and keep a resumed one out."""
    while _held:
        os.close(_held.pop())


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_drop_inherited_locks)
