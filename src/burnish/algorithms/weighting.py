"""Gives each target of a step the weight that turns a summed loss into the mean that the method asks for."""

from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

import numpy as np

from burnish.objectives.reductions import Reduction, token_weights
from burnish.sequence import Sequence, Unit


@dataclass(frozen=True)
class BatchPart:
    """The part of a generation batch that TRL would put into one micro-batch."""

    sequences: list[Sequence]
    batch: list[Sequence]  # the generation batch that it was cut from


def weigh(
    parts: list[BatchPart], reduction: Reduction, *, max_length: int = 1, mask: str = "mask", into: str = "weights"
) -> list[BatchPart]:
    """Add the column `into`. Targets where the column `mask` is 0 get no weight and are not counted; their rows are."""
    length = partial(num_counted, mask=mask)
    flat = [sequence for part in parts for sequence in part.sequences]
    means = [fmean(map(length, part.batch)) for part in parts]
    weights = iter(
        token_weights(
            np.array([length(sequence) for sequence in flat], dtype=np.int64),
            reduction,
            mean_lengths=np.repeat(means, [len(part.sequences) for part in parts]),
            groups=np.array([sequence.columns.get("group", 0) for sequence in flat], dtype=np.int64),
            max_length=max_length,
        )
    )

    def weighed(sequence: Sequence) -> Sequence:
        return sequence.with_columns(**{into: next(weights) * sequence.columns.get(mask, np.float32(1))})

    return [replace(part, sequences=list(map(weighed, part.sequences))) for part in parts]


def as_units(parts: list[BatchPart], *, whole: bool = False, weights: tuple[str, ...] = ("weights",)) -> list[Unit]:
    """Return the sequences that have any weight, each alone, or a `whole` part at a time if a loss compares them."""
    kept = [[s for s in part.sequences if any(s.columns[name].any() for name in weights)] for part in parts]
    units: list[Unit] = [tuple(part) for part in kept if part] if whole else [(s,) for part in kept for s in part]
    # With nothing to learn from, the optimizer still takes its step.
    return units or [(parts[0].batch[0].with_columns(**dict.fromkeys(weights, 0)),)]


def num_counted(sequence: Sequence, mask: str = "mask") -> int:
    """Count the targets where the column `mask`, if there is one, is not 0."""
    return int(np.count_nonzero(np.broadcast_to(sequence.columns.get(mask, 1), len(sequence.at))))
