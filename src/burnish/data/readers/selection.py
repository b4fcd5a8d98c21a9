"""Applies the user's choice of a dataset's columns and rows, without holding any row in memory."""

import math
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from burnish.data.readers.rows import Chunk, JoinedRows, Row, Rows, digest
from burnish.errors import InputError
from burnish.runtime.logs import log, warn_once


@dataclass(frozen=True)
class ColumnChoice:
    """The columns that the user renames, ignores or keeps."""

    renamed: tuple[tuple[str, str], ...] = ()  # each new name, with the name that the data has
    ignored: tuple[str, ...] = ()
    kept: tuple[str, ...] | None = None  # None keeps all

    def __post_init__(self) -> None:
        taken: dict[str, str] = {}
        for new, old in self.renamed:
            if (other := taken.setdefault(old, new)) != new:
                raise InputError(f"column gives {old!r} two names, {other} and {new}. Keep one.")

    def __bool__(self) -> bool:
        return bool(self.renamed or self.ignored) or self.kept is not None

    @property
    def names(self) -> set[str]:
        """The names that the user expects in the data, in lower case."""
        return {name.strip().lower() for name in (*dict(self.renamed).values(), *self.ignored, *(self.kept or ()))}

    def apply(self, row: Row) -> Row:
        return {new: row[old] for old, new in _new_names(self, tuple(row)).items()}

    def apply_to_dataset(self, dataset: Any, names: tuple[str, ...]) -> Any:
        """Rename and drop in the dataset itself, since a column's name decides how its nulls and images are read."""
        new_names = _new_names(self, names)
        dataset = dataset.remove_columns([name for name in names if name not in new_names])
        # In two steps, since a stream will not swap two names.
        interim = {old: f"\0{new}" for old, new in new_names.items() if old != new}
        if not interim:
            return dataset
        return dataset.rename_columns(interim).rename_columns({name: name[1:] for name in interim.values()})

    def check(self, rows: Rows, subject: str) -> None:
        """Refuse a name that no part of `rows` has, since it is misspelt."""
        stored = list(dict.fromkeys(name for part in rows.parts() for name in part.stored_columns))
        found = f"Its columns are [{', '.join(f'{name:.60}' for name in stored)}]."
        for new, old in self.renamed:
            if _find(old, stored) is None:
                order = f" The new name comes first: {old}={new!r}." if _find(new, stored) else ""
                raise InputError(f"column takes {new} from {old!r}, which {subject} lacks. {found}{order}")
        if absent := [name for name in self.kept or () if _find(name, [*stored, *dict(self.renamed)]) is None]:
            raise InputError(f"Cannot keep those columns of {subject}: it has no {', '.join(absent)}. {found}")
        if dropped := [name for name in self.ignored if _find(name, stored) is not None]:
            log.info("ignore_columns drops %s from %s.", ", ".join(dropped), subject)
        if absent := [name for name in self.ignored if name not in dropped]:
            log.warning(f"ignore_columns names {', '.join(absent)}, which the first rows of {subject} lack. {found}")


def select(rows: Rows, indices: ArrayLike) -> Rows:
    """Return the rows with these numbers, in the order in which they are stored."""
    numbers, start, parts = np.sort(np.asarray(indices, dtype=np.int64)), 0, list[Rows]()
    for part in rows.parts():
        if len(own := numbers[(start <= numbers) & (numbers < start + len(part))] - start):
            parts.append(part if len(own) == len(part) else SelectedRows(part, own))
        start += len(part)
    return JoinedRows(parts)


def held_out_numbers(num_rows: int, size: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows to train on and to test on: those of `Dataset.train_test_split(size, seed=0)`."""
    num_held = math.ceil(size * num_rows) if 0 < size < 1 else size
    if not (0 < num_held < num_rows and num_held % 1 == 0):
        raise InputError(
            f"Cannot use test_split_size={size:g} on {num_rows:,} rows. Give a share between 0 and 1 or a whole "
            "number, which leaves rows to train on."
        )
    log.info("test_split_size holds out %d of %d rows.", num_held, num_rows)
    order = np.random.default_rng(0).permutation(num_rows)
    return order[int(num_held) :], order[: int(num_held)]


class SelectedRows(Rows):
    """Some of the rows of one part, which keep their labels."""

    def __init__(self, rows: Rows, numbers: np.ndarray) -> None:
        self.whole, self.numbers = rows, numbers
        self.origin, self.stored_columns = rows.origin, rows.stored_columns

    @property
    def name(self) -> str | None:
        return self.whole.name

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: int) -> Row:
        return self.whole[int(self.numbers[index])]

    def chunks(self, size: int) -> Iterator[Chunk]:
        start = 0
        for chunk in self.whole.chunks(size):
            stop = int(np.searchsorted(self.numbers, chunk.start + len(chunk)))
            if places := (self.numbers[start:stop] - chunk.start).tolist():
                yield replace(chunk.only(places), start=start, progress=stop / len(self))
            if (start := stop) == len(self):
                return

    def fingerprint(self) -> str | None:
        whole = self.whole.fingerprint()
        return whole and digest([whole.encode(), self.numbers.tobytes()])

    def label(self, index: int) -> str:
        return self.whole.label(int(self.numbers[index]))


@lru_cache(maxsize=256)
def _new_names(choice: ColumnChoice, names: tuple[str, ...]) -> dict[str, str]:
    """Return what each column that stays is called."""
    renamed = {found: new for new, old in choice.renamed if (found := _find(old, names)) is not None}
    ignored = {_find(name, names) for name in choice.ignored}
    kept = names if choice.kept is None else {_find(name, names) for name in choice.kept}
    taken = {_plain(new): old for old, new in renamed.items()}
    new_names = {}
    for name in names:
        if name in renamed:
            new_names[name] = renamed[name]
        elif name in kept and name not in ignored:
            if (rival := taken.get(_plain(name))) is None:
                new_names[name] = name
            else:
                warn_once(f"The data's own column {name!r} is left out, since column puts {rival!r} in its place.")
    return new_names


def _find(wanted: str, names: Iterable[str]) -> str | None:
    """Return the name as it is spelt, or else one that differs only in case and spacing."""
    alike = [name for name in names if _plain(name) == _plain(wanted)]
    if len(alike) > 1 and wanted not in alike:
        raise InputError(f"{wanted!r} may mean the column {alike[0]!r} or {alike[1]!r}. Spell it exactly.")
    return wanted if wanted in alike else next(iter(alike), None)


def _plain(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).casefold().split())
