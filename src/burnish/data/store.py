"""Encoded rows in flat arrays: five bytes a token, where Python lists would take up to forty."""

from array import array
from collections.abc import Iterator

import numpy as np

from burnish.data.report import Report
from burnish.sequence import IntArray, Sequence, Unit


class Ragged:
    """A list of one-dimensional arrays, end to end. `code` is a type code of the `array` module."""

    def __init__(self, code: str) -> None:
        self._values = array(code)
        self._starts = array("q", [0])

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, index: int) -> IntArray:
        index = range(len(self))[index]
        return np.array(self._values[self._starts[index] : self._starts[index + 1]], dtype=np.int64)

    def append(self, values: np.ndarray) -> None:
        self._values.frombytes(values.astype(self._values.typecode).tobytes())
        self._starts.append(len(self._values))


class Examples:
    """The sequences of each row that was kept, and the report of what happened to the rest."""

    def __init__(self, report: Report) -> None:
        self.report = report
        self._tokens, self._trained = Ragged("i"), Ragged("b")
        self._other_targets: dict[int, IntArray] = {}  # for the rare sequence whose labels are not its own tokens
        self._starts = array("q", [0])
        self._row_numbers = array("q")

    def __len__(self) -> int:
        return len(self._row_numbers)

    def __getitem__(self, index: int) -> Unit:
        index = range(len(self))[index]
        return tuple(map(self._sequence, range(self._starts[index], self._starts[index + 1])))

    def __iter__(self) -> Iterator[Unit]:
        return (self[index] for index in range(len(self)))

    def row_number(self, index: int) -> int:
        """Which row of the dataset an example came from."""
        return self._row_numbers[index]

    def append(self, row_number: int, sequences: Unit) -> None:
        for sequence in sequences:
            if not np.array_equal(sequence.targets, sequence.tokens[sequence.at + 1]):
                self._other_targets[len(self._tokens)] = sequence.targets
            self._tokens.append(sequence.tokens)
            self._trained.append(sequence.trained)
        self._starts.append(len(self._tokens))
        self._row_numbers.append(row_number)

    def _sequence(self, number: int) -> Sequence:
        sequence = Sequence.from_mask(self._tokens[number], self._trained[number])
        if number in self._other_targets:
            return Sequence(sequence.tokens, sequence.at, self._other_targets[number])
        return sequence
