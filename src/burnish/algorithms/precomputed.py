"""Computes the reference's logprobs for a whole dataset once, so that its weights can be freed."""

import mmap
import tempfile
from array import array
from collections.abc import Iterator
from typing import Protocol

import numpy as np

from burnish.errors import InputError
from burnish.learner import Learner
from burnish.runtime.logs import log
from burnish.runtime.progress import Progress
from burnish.sequence import Unit

_CHUNK = 256  # units in memory at a time
_CHUNK_BYTES = 1 << 28  # of their pixels


class Units(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Unit: ...


class PrecomputedReference:
    """Gives `units` with the column `reference_logprobs`, computed once so that the reference can be freed.

    One number for each target is kept, in a temporary file, so that any loss gives what it gave without this.
    """

    def __init__(self, units: Units, learner: Learner, *, show_bar: bool = False) -> None:
        log.info("Running the reference over all of the data, once.")
        self._units, self._starts = units, array("q")
        with tempfile.TemporaryFile() as file, Progress(show_bar=show_bar) as progress:
            for chunk in _chunks(units):
                scores = iter(learner.forward([sequence for unit in chunk for sequence in unit], weights="reference"))
                for unit in chunk:
                    self._starts.append(file.tell() // 4)
                    file.writelines(next(scores).logprobs.numpy().tobytes() for _ in unit)
                progress.update(len(self._starts), len(self._starts) / len(units))
            file.flush()
            self._logprobs = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.float32)

    def __len__(self) -> int:
        return len(self._units)

    def __getitem__(self, index: int) -> Unit:
        unit = self._units[index]
        ends = self._starts[index] + np.cumsum([len(sequence.at) for sequence in unit])
        return tuple(
            sequence.with_columns(reference_logprobs=self._logprobs[end - len(sequence.at) : end])
            for sequence, end in zip(unit, ends, strict=True)
        )

    def covering(self, units: Units) -> "PrecomputedReference":
        """Return this for a later run, or refuse one whose `units` have been read further from a stream."""
        if len(units) > len(self):
            raise InputError(
                "This run reads more rows than precompute_ref_log_probs covered, and the reference has been freed. "
                "Set max_steps before the first run, or leave precompute_ref_log_probs out."
            )
        return self


def _chunks(units: Units) -> Iterator[list[Unit]]:
    chunk, size = [], 0
    for index in range(len(units)):
        chunk.append(unit := units[index])
        size += sum(array.nbytes for sequence in unit for media in sequence.media for array in media.inputs.values())
        if len(chunk) == _CHUNK or size > _CHUNK_BYTES or index == len(units) - 1:
            yield chunk
            chunk, size = [], 0
