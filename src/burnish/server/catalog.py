"""Stores a server's training runs and checkpoints, as a SQLite index and a folder for each checkpoint.

A checkpoint exists from the moment that its row is committed, which is after its files are flushed, and a folder is
never written twice. A folder that no row names yet, or any longer, is listed as garbage, so that a restart removes what
a kill left behind and nothing else.
"""

import json
import re
import secrets
import shutil
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from burnish.errors import InputError, unknown_format
from burnish.training.checkpoint import disk, marker

FORMAT_VERSION = 1
INDEX = "index.sqlite"
KINDS = {"weights": "training", "sampler_weights": "sampler", "external_weights": "external"}
MAX_TTL_SECONDS = 10 * 366 * 24 * 3600
_NAME = re.compile(r"\w[\w.=+@,-]{0,127}", re.ASCII)  # the SDK puts names into URLs without escaping them
_SCHEMA = f"""
BEGIN;
CREATE TABLE runs (id TEXT PRIMARY KEY, base_model TEXT, lora TEXT, metadata TEXT, used REAL);
CREATE TABLE checkpoints (
    run TEXT, kind TEXT, name TEXT, folder TEXT, size INTEGER, saved REAL, expires REAL, metadata TEXT,
    PRIMARY KEY (run, kind, name)
);
CREATE TABLE garbage (folder TEXT PRIMARY KEY);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""
_ONE = "run = ? AND kind = ? AND name = ?"


class MissingError(InputError):
    """A run or a checkpoint that the index does not hold."""


@dataclass(frozen=True)
class TrainingRun:
    id: str
    base_model: str
    lora: dict[str, Any]  # with the SDK's names: rank, train_attn, train_mlp, train_unembed
    metadata: dict[str, str] | None
    used: float  # when it was created or last saved


@dataclass(frozen=True)
class CatalogEntry:
    """One saved checkpoint, with the base model and LoRA settings of its run."""

    run: str
    kind: str
    name: str
    folder: Path
    size: int
    saved: float
    expires: float | None
    metadata: dict[str, str] | None
    base_model: str
    lora: dict[str, Any]

    @property
    def path(self) -> str:
        return f"tinker://{self.run}/{self.kind}/{self.name}"

    def verified(self) -> Path:
        """Return the folder, after checking that every file in it is as it was saved."""
        try:
            return marker.verify(self.folder).folder
        except marker.DamagedError as error:
            if not self.folder.exists():
                raise MissingError(f"{self.path} was deleted or replaced, or has expired. Use another.") from error
            raise InputError(f"{self.path} is damaged: {error.fault}. Load another checkpoint.") from error

    def files(self) -> dict[str, Path]:
        paths = (path for path in sorted(self.folder.rglob("*")) if path.is_file() and path.name != marker.MARKER)
        return {path.relative_to(self.folder).as_posix(): path for path in paths}


class Catalog:
    """Saves, finds and deletes checkpoints, from any thread. It locks out other servers until `close`."""

    def __init__(self, folder: Path) -> None:
        self._store = Path(folder).absolute() / "checkpoints"
        self._lock = threading.RLock()
        self._writing: set[str] = set()
        with ExitStack() as stack:
            try:
                self._store.mkdir(parents=True, exist_ok=True)
                if not stack.enter_context(disk.locked(self._store)):
                    raise InputError(f"Another server is using {folder}. Stop it, or choose another folder.")
                self._index = stack.enter_context(closing(sqlite3.connect(folder / INDEX, check_same_thread=False)))
                _prepare(self._index, folder)
            except (OSError, sqlite3.Error) as error:
                raise InputError(f"Cannot keep checkpoints in {folder}: {error}. Choose another folder.") from error
            disk.recover(self._store)
            self.sweep()
            self._held = stack.pop_all()

    def close(self) -> None:
        with self._lock:
            self._held.close()

    def add_run(
        self, model_id: str, base_model: str, lora: Mapping[str, Any], metadata: Mapping[str, str] | None = None
    ) -> None:
        row = (model_id, base_model, json.dumps(lora), json.dumps(metadata), time.time())
        with self._transaction() as index:
            index.execute("INSERT OR IGNORE INTO runs VALUES (?, ?, ?, ?, ?)", row)

    def run(self, model_id: str) -> TrainingRun:
        for run in self._runs("id = ?", model_id):
            return run
        raise MissingError(f"This server has no training run {model_id!r}. `tinker run list` shows those that it has.")

    def runs(self) -> list[TrainingRun]:
        """Return all runs, the newest first."""
        return self._runs("1")

    def save(
        self,
        model_id: str,
        kind: str,
        name: str,
        write: Callable[[Path], object],
        *,
        overwrite: bool = False,
        ttl: float | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> str:
        """Call `write` with an empty folder, and return the `tinker://` path. A failure changes nothing."""
        if not _NAME.fullmatch(name):
            raise InputError(
                f"{name[:140]!r} cannot name a checkpoint. Use up to 128 letters, digits and characters of _.=+@,- "
                "and begin with a letter, a digit or an underscore."
            )
        key, expires = (self.run(model_id).id, kind, name), _expiry(ttl)
        if not overwrite and (taken := self._entries(_ONE, *key)):
            remedy = "save with overwrite=True" if kind == "weights" else "delete it"  # only save_state can overwrite
            raise InputError(f"{taken[0].path} exists. Choose another name, or {remedy}.")
        with self._new_folder(name) as folder:
            with disk.changing(self._store) as change:
                staged = change.staged / folder
                staged.mkdir()
                write(staged)
                size = sum(path.stat().st_size for path in staged.rglob("*") if path.is_file())
                marker.seal(staged, 0, resumable=kind == "weights")
                change.install(folder)
            row = (*key, folder, size, time.time(), expires, json.dumps(metadata))
            with self._transaction() as index:
                _discard(index, _ONE, *key)
                index.execute("INSERT INTO checkpoints VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row)
                index.execute("DELETE FROM garbage WHERE folder = ?", (folder,))
                index.execute("UPDATE runs SET used = ? WHERE id = ?", (time.time(), model_id))
        return f"tinker://{model_id}/{kind}/{name}"

    def find(self, path: str) -> CatalogEntry:
        for entry in self._entries(_ONE, *_key(path)):
            return entry
        raise MissingError(f"This server has no checkpoint {path}. `tinker checkpoint list` shows those that it has.")

    def checkpoints(self, model_id: str | None = None) -> list[CatalogEntry]:
        """Return the checkpoints of one run, or of all, the newest first."""
        return self._entries("1") if model_id is None else self._entries("run = ?", self.run(model_id).id)

    def delete(self, path: str) -> None:
        with self._transaction() as index:
            _discard(index, _ONE, *_key(self.find(path).path))
        self.sweep()

    def set_ttl(self, path: str, ttl: float | None) -> None:
        with self._transaction() as index:
            key = _key(self.find(path).path)
            index.execute(f"UPDATE checkpoints SET expires = ? WHERE {_ONE}", (_expiry(ttl), *key))

    def sweep(self) -> None:
        """Free the disk space of checkpoints that have expired or were deleted, replaced or never finished."""
        with self._transaction() as index:
            _discard(index, "expires <= ?", time.time())
            garbage = {folder for (folder,) in index.execute("SELECT folder FROM garbage")} - self._writing
        for folder in self._store.iterdir() if garbage else ():
            if folder.name in garbage:
                shutil.rmtree(folder, ignore_errors=True)
        gone = [(folder,) for folder in garbage if not (self._store / folder).exists()]
        with self._transaction() as index:
            index.executemany("DELETE FROM garbage WHERE folder = ?", gone)

    @contextmanager
    def _new_folder(self, name: str) -> Iterator[str]:
        folder = f"{name}-{secrets.token_hex(8)}"
        with self._transaction() as index:
            index.execute("INSERT INTO garbage VALUES (?)", (folder,))
            self._writing.add(folder)
        try:
            yield folder
        finally:
            with self._lock:
                self._writing.remove(folder)
            self.sweep()

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._lock, self._index:
            yield self._index

    def _runs(self, condition: str, *values: str) -> list[TrainingRun]:
        with self._lock:
            rows = self._index.execute(f"SELECT * FROM runs WHERE {condition} ORDER BY rowid DESC", values).fetchall()
        return [
            TrainingRun(run, base, json.loads(lora), json.loads(extra), used) for run, base, lora, extra, used in rows
        ]

    def _entries(self, condition: str, *values: str) -> list[CatalogEntry]:
        query = (
            "SELECT checkpoints.*, base_model, lora FROM checkpoints JOIN runs ON run = id "
            f"WHERE {condition} AND (expires IS NULL OR expires > ?) ORDER BY checkpoints.rowid DESC"
        )
        with self._lock:
            rows = self._index.execute(query, (*values, time.time())).fetchall()
        return [
            CatalogEntry(
                run, kind, name, self._store / folder, size, saved, ends, json.loads(extra), base, json.loads(lora)
            )
            for run, kind, name, folder, size, saved, ends, extra, base, lora in rows
        ]


def _prepare(index: sqlite3.Connection, folder: Path) -> None:
    (version,) = index.execute("PRAGMA user_version").fetchone()
    if version > FORMAT_VERSION:
        raise unknown_format(folder / INDEX, version, FORMAT_VERSION)
    tables = {name for (name,) in index.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
    if tables != ({"runs", "checkpoints", "garbage"} if version else set()):
        raise InputError(f"{folder / INDEX} belongs to another program. Choose another folder.")
    index.execute("PRAGMA synchronous = EXTRA")  # FULL lets a power cut undo the last commit
    if not version:
        index.executescript(_SCHEMA)


def _discard(index: sqlite3.Connection, condition: str, *values: str | float) -> None:
    index.execute(f"INSERT INTO garbage SELECT folder FROM checkpoints WHERE {condition}", values)
    index.execute(f"DELETE FROM checkpoints WHERE {condition}", values)


def _key(path: str) -> list[str]:
    parts = path.removeprefix("tinker://").split("/")
    if not path.startswith("tinker://") or len(parts) != 3 or parts[1] not in KINDS:
        raise InputError(f"{path[:300]!r} is not a checkpoint's path. Give one such as tinker://RUN/weights/NAME.")
    return parts


def _expiry(ttl: float | None) -> float | None:
    if ttl is not None and not 0 < ttl <= MAX_TTL_SECONDS:
        raise InputError(f"ttl_seconds is {ttl}. Give a positive number of up to ten years, or None for no expiry.")
    return None if ttl is None else time.time() + ttl
