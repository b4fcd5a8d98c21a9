"""Labelled completions one by one, in TRL's order, each with a mismatch if one is wanted. No loss is known here."""

import numpy as np

from burnish.data.preferences import UnpairedFormat
from burnish.data.store import Examples
from burnish.sequence import Sequence, Unit

_SPLIT_ROWS = 1000  # TRL splits this many pairs at a time, and lists their chosen sides before their rejected ones


class Labelled:
    """The sequences of `examples`, shuffled once with `seed`, or in the order read if that is None.

    With `block_size`, each comes with its mismatch: its own prompt and the completion of the one before it, going
    round within each block. A mismatch is cut to `max_length`. `apart` parts a pair's sides even without a `seed`.
    """

    def __init__(
        self,
        examples: Examples,
        *,
        seed: int | None,
        block_size: int | None = None,
        max_length: int | None = None,
        apart: bool = False,
    ) -> None:
        self._examples, self._block_size, self._max_length = examples, block_size, max_length
        self._places = np.arange(examples.report.num_sequences)
        if (apart or seed is not None) and len(self._places) > len(examples):
            self._places = np.lexsort((-examples.column("label"), examples.owners // _SPLIT_ROWS))
        if seed is not None:
            self._places = self._places[np.random.default_rng(seed).permutation(len(self._places))]

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: int) -> Unit:
        row = self._examples.sequence(self._places[index])
        if self._block_size is None:
            return (row,)
        before = index - 1 if index % self._block_size else min(index + self._block_size, len(self)) - 1
        return row, self._fitted(self._examples.sequence(self._places[before]).after(row.prompt))

    def _fitted(self, mismatch: Sequence) -> Sequence:
        """A completion may have images between its turns, and the cut then comes before any that it would split."""
        if (length := self._max_length) is not None:
            length = next((media.start for media in mismatch.media if media.start < length < media.stop), length)
        return UnpairedFormat(length).cut(mismatch)
