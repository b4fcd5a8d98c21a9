"""Rows: numbered dicts that can say where they came from. Nothing here knows what their columns mean."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

from burnish.errors import InputError

Row = dict[str, Any]


class Rows(ABC):
    """A dataset. Every read gives fresh dicts and lists, so no reader can change the user's data."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, index: int) -> Row: ...

    def __iter__(self) -> Iterator[Row]:
        return (self[index] for index in range(len(self)))

    def label(self, index: int) -> str:
        """How a message names this row."""
        return f"row {index}"

    @contextmanager
    def blame(self, index: int) -> Iterator[None]:
        """Put this row's label on any `InputError` raised inside."""
        try:
            yield
        except InputError as error:
            raise InputError(f"In {self.label(index)}: {error}") from error


class ListRows(Rows):
    """Rows held in memory. `name` is the file that they were read from, if any."""

    def __init__(self, rows: Sequence[Any], name: str | None = None) -> None:
        self._rows, self._name = rows, name
        for index, row in enumerate(rows):
            require_object(row, self.label(index))

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Row:
        return fresh(dict(self._rows[index]))

    def label(self, index: int) -> str:
        return f"row {index} of {self._name}" if self._name else f"row {index}"


class JoinedRows(Rows):
    """Several datasets end to end. Each row keeps its own label."""

    def __init__(self, parts: Sequence[Rows]) -> None:
        self._parts = parts
        self._starts = [0, *accumulate(map(len, parts))]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Row:
        part, offset = self._locate(index)
        return part[offset]

    def __iter__(self) -> Iterator[Row]:
        return (row for part in self._parts for row in part)

    def label(self, index: int) -> str:
        part, offset = self._locate(index)
        return part.label(offset)

    def _locate(self, index: int) -> tuple[Rows, int]:
        index = range(len(self))[index]
        number = bisect_right(self._starts, index) - 1
        return self._parts[number], index - self._starts[number]


def require_object(row: Any, label: str) -> None:
    if not isinstance(row, Mapping):
        raise InputError(f'In {label}: a row must be an object such as {{"text": "..."}}, not {type(row).__name__}.')


def fresh(value: Any) -> Any:
    """A copy of the dicts and lists in `value`. Other objects are shared, since they may not bear copying."""
    if type(value) is dict:
        return {key: fresh(item) for key, item in value.items()}
    if type(value) is list:
        return [fresh(item) for item in value]
    return value
