"""Saves, rotates and finds the checkpoints under `output_dir`."""

import json
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from burnish.distributed.collectives import on_first
from burnish.distributed.world import ALONE, World
from burnish.errors import InputError
from burnish.learner.storage import STATE_FILE
from burnish.rollouts import completions_log
from burnish.runtime import records
from burnish.runtime.logs import log, warn_once
from burnish.training.checkpoint.disk import Change, changing, locked, recover
from burnish.training.checkpoint.marker import MARKER, Checkpoint, DamagedError, seal, sealed_files, verify
from burnish.training.checkpoint.ownership import (
    MANIFEST,
    adopt,
    earlier_files,
    earlier_run,
    files_in,
    has_full_weights,
    saved_model,
    set_aside,
)


def require_writable(folder: Path) -> None:
    """Make the folder and write to it, so that a run does not learn at its end that it cannot save."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"Cannot write to output_dir {folder}: {error.strerror}. Choose another folder.") from error


class Checkpoints:
    """The saves of one run. Within `claimed` the folder is this run's alone, with all its checkpoints.

    All ranks make the same calls. Only the first locks, renames and deletes.
    """

    def __init__(self, output_dir: Path, *, limit: int | None, world: World = ALONE) -> None:
        self._output_dir, self._limit, self._world = output_dir, limit, world

    @contextmanager
    def claimed(self, resumed: Checkpoint | None, *, needed: Path | None = None, run: str = "") -> Iterator[None]:
        """Lock the folder, and move aside what is not this run's past. `needed` is a base model that must stay.

        `run` is the name under which it will `publish`.
        """
        if self._world.size > 1:
            with changing(self._output_dir, self._world):
                pass  # which shows before the first step whether all ranks see the same folder
        with ExitStack() as lock:
            on_first(self._world, lambda: self._claim(lock, resumed, needed, run))
            yield

    def save(
        self, step: int, write: Callable[[Path], None], *, resumable: bool, best: Path | None = None, prune: bool = True
    ) -> Path:
        """Make `checkpoint-<step>` of what `write` saves. `prune` deletes old ones over the limit, never `best`."""
        name, world = f"checkpoint-{step}", self._world
        with changing(self._output_dir, world) as change:
            on_first(world, (staged := change.staged / name).mkdir)
            write(staged)
            seal(staged, step, resumable=resumable, world=world)
            on_first(world, lambda: self._rotate(change, name, best, self._limit if prune else None))
        return self._output_dir / name

    def _rotate(self, change: Change, name: str, best: Path | None, limit: int | None) -> None:
        folder = self._output_dir
        leaving = [name] if os.path.lexists(folder / name) else []
        if limit and limit > 0:
            others = [path for _, path in _numbered(folder) if path.name != name and sealed_files(path)]
            spare = [path for path in others if best is None or path.resolve() != best.resolve()]
            leaving += [path.name for path in spare[: max(len(others) + 1 - limit, 0)]]
        kept = [added for each in leaving for added in _not_ours(folder, each)]
        if kept:
            aside = set_aside(folder, kept)
            warn_once(f"A checkpoint takes only its own files with it when it goes. Others move to {aside}.")
            for each in kept:
                change.move(each, aside)
        for each in leaving:
            if each not in kept:
                change.remove(each)
        change.renames.append((change.staged / name, folder / name))

    def _claim(self, lock: ExitStack, resumed: Checkpoint | None, needed: Path | None, run: str) -> None:
        folder = self._output_dir
        require_writable(folder)
        if (folder / MARKER).exists():
            raise InputError(f"output_dir {folder} is itself a checkpoint. Choose another folder, such as its parent.")
        if not lock.enter_context(locked(folder)):
            raise InputError(f"Another run is training in {folder}. Give this one its own output_dir.")
        recover(folder)
        if resumed and folder.resolve() in (resumed.folder.parent.resolve(), resumed.folder.resolve().parent):
            self._go_back_to(resumed, needed)
            adopt(folder, run)
        else:
            self._start_afresh(needed, run)

    def _start_afresh(self, needed: Path | None, run: str) -> None:
        folder = self._output_dir
        checkpoints = [path.name for _, path in _numbered(folder) if _is_checkpoint(path)]
        model, written = earlier_files(folder, run, predates_manifest=_predates_manifest(folder, checkpoints))
        if not checkpoints and not model:
            return
        if has_full_weights(model) and needed and needed.resolve() == folder.resolve():
            raise _base_in_the_way(needed, folder)
        names = (records.RUN, *(f"{stream}.jsonl" for stream in records.STREAMS))
        recorded = [path for name in names if (folder / (path := f"{records.FOLDER}/{name}")).exists()]
        recorded += [completions_log.NAME] if completions_log.is_ours(folder / completions_log.NAME) else []
        aside = self._move_aside(list(dict.fromkeys([*model, *checkpoints, *recorded, *written])), needed)
        held = " and ".join(what for what, names in (("checkpoints", checkpoints), ("saved model", model)) if names)
        hint = f" To go on with that run instead, pass resume_from_checkpoint={str(aside)!r}." if checkpoints else ""
        log.warning("%s held an earlier run's %s, now moved to %s.%s", folder, held, aside, hint)

    def _go_back_to(self, resumed: Checkpoint, needed: Path | None) -> None:
        """Move later checkpoints aside now, or a run that follows a kill before the first save would resume them."""
        folder = self._output_dir
        later = [p.name for step, p in _numbered(folder) if step > resumed.step and p.name != resumed.folder.name]
        if later := [name for name in later if _is_checkpoint(folder / name)]:
            aside = self._move_aside(later, needed)
            log.warning(
                "This run replaces what came after step %d. Moved %s to %s.", resumed.step, ", ".join(later), aside
            )
        if saved_model(folder):
            log.warning("The saved model in %s will be replaced when this run saves its own there.", folder)

    def _move_aside(self, names: list[str], needed: Path | None) -> Path:
        folder = self._output_dir
        if needed and any(needed.resolve().is_relative_to(folder.resolve() / name) for name in names):
            raise _base_in_the_way(needed, folder)
        aside = earlier_run(folder)
        with changing(folder) as change:
            for name in names:
                change.move(name, aside)
        return aside


def _is_checkpoint(folder: Path) -> bool:
    """Whether the folder holds a checkpoint of burnish's, even a damaged one."""
    return (folder / MARKER).exists() or (folder / STATE_FILE).exists()


def _predates_manifest(folder: Path, checkpoints: list[str]) -> bool:
    """Whether the folder's last run was of a release that did not list what it saved. Its record has no id."""
    if (folder / MANIFEST).exists():
        return False
    try:
        record = json.loads((folder / records.FOLDER / records.RUN).read_bytes())
        return "id" not in record and (bool(checkpoints) or "format_version" in record)
    except (OSError, ValueError, TypeError):
        return bool(checkpoints)


def _not_ours(folder: Path, name: str) -> list[str]:
    """What was added to a checkpoint after its save, or the whole if it is none of ours."""
    if not (sealed := sealed_files(folder / name)):
        return [name]
    return [f"{name}/{file}" for file in files_in(folder / name) if file not in sealed]


def _base_in_the_way(base: Path, output_dir: Path) -> InputError:
    return InputError(
        f"The adapter's base model is {base}, which a run in {output_dir} would move aside. Choose another output_dir."
    )


def find_checkpoint(output_dir: Path, asked: bool | str | os.PathLike[str]) -> Checkpoint:
    """The checkpoint that `resume_from_checkpoint` names, verified. True, or a run's folder, means its newest."""
    folder = output_dir if isinstance(asked, bool) else Path(asked)
    is_run = isinstance(asked, bool) or not ((folder / MARKER).exists() or _step(folder) is not None)
    run = folder if is_run else folder.parent
    with suppress(OSError):  # the run may be on a disk that is read-only
        recover(run)
    if is_run:
        found, skipped = _newest_whole(run)
        if not found:
            raise InputError(_nothing_to_resume(run, skipped))
        for damaged in skipped:
            log.warning("Skipped %s: %s.", damaged.folder, damaged.fault)
        return found
    try:
        return verify(folder)
    except DamagedError as error:
        found, _ = _newest_whole(run)
        fault = error if folder.exists() else f"There is no checkpoint at {folder}."
        remedy = f"The newest whole one is {found.folder}." if found else f"{run} holds no whole one."
        raise InputError(f"{fault} {remedy}") from None


def _newest_whole(run: Path) -> tuple[Checkpoint | None, list[DamagedError]]:
    skipped: list[DamagedError] = []
    for _, folder in reversed(_numbered(run)):
        try:
            return verify(folder), skipped
        except DamagedError as error:
            skipped.append(error)
    return None, skipped


def _nothing_to_resume(run: Path, skipped: list[DamagedError]) -> str:
    message = f"There is no {'whole ' if skipped else ''}checkpoint to resume in {run}"
    message += f" ({'; '.join(f'{error.folder.name}: {error.fault}' for error in skipped)})." if skipped else "."
    if earlier := [path for _, path in _numbered(run, "earlier-run") if _numbered(path)]:
        message += f" An earlier run's are in {earlier[-1]}."
    return f"{message} Name a checkpoint's folder, or leave out resume_from_checkpoint to start at step 0."


def _numbered(run: Path, prefix: str = "checkpoint") -> list[tuple[int, Path]]:
    """The folders `<prefix>-<number>`, lowest first."""
    return sorted((n, path) for path in run.glob("*") if (n := _step(path, prefix)) is not None and path.is_dir())


def _step(folder: Path, prefix: str = "checkpoint") -> int | None:
    match = re.fullmatch(rf"{prefix}-([0-9]+)", folder.name)
    return int(match[1]) if match else None
