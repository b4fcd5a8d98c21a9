"""Defines a loss, and what it is given. A loss sees one number for each target, and no model, layout or padding."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, starmap
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from burnish.errors import InputError
from burnish.objectives.metrics import Metrics
from burnish.sequence import IntArray, Sequence


class Loss(Protocol):
    """A pure function that returns a *sum* over the units it is given.

    Normalisation lives in a `weights` column, so that any split of a step gives the same gradient.
    """

    @property
    def head(self) -> "Head": ...

    def __call__(self, scores: "Scores", batch: "Batch") -> tuple[Tensor, Metrics]: ...


@dataclass(frozen=True)
class Head:
    """What the forward pass must supply beside each target's logprob."""

    temperature: float = 1.0  # divides the logits before every statistic
    entropy: bool = False
    correct: bool = False
    mean_logit: bool = False
    reference: bool = False  # from the column `reference_logprobs`, or else from the weights named "reference"
    entropy_gradient: bool = False  # `entropy`, with its gradient
    collision: bool = False
    top_k: int = 0  # how many of the likeliest tokens to name
    candidates: bool = False  # score each sequence's `candidates`
    # [n, V] logprobs of the model, and of each sequence's teacher without gradient -> [n]. It sees a chunk at a time.
    divergence: Callable[[Tensor, Tensor], Tensor] | None = None
    # Normalise `logprobs` and `reference` over the target and its `candidates`, which may repeat it to fill a row.
    within_candidates: bool = False
    mean_logprob: bool = False

    @property
    def logprobs_only(self) -> "Head":
        """A head that asks for the same logprobs, and nothing else."""
        return Head(self.temperature, within_candidates=self.within_candidates)


@dataclass(frozen=True)
class Scores:
    """The model's output at N scored positions, in fp32.

    `logprobs`, `candidate_logprobs`, `mean_logprob`, `divergence` and `values` have gradients, and `entropy` can.
    """

    logprobs: Tensor  # [N]; 0 under a scalar head
    entropy: Tensor | None = None  # [N]
    correct: Tensor | None = None  # [N], 1 where the target is the likeliest token
    mean_logit: Tensor | None = None  # [N], over the vocabulary
    reference: Tensor | None = None  # [N], the reference model's logprobs
    collision: Tensor | None = None  # [N], the log of the sum of squared probabilities
    top_tokens: Tensor | None = None  # [N, K] ids, the likeliest first
    top_logprobs: Tensor | None = None  # [N, K]
    candidate_logprobs: Tensor | None = None  # [N, K]
    divergence: Tensor | None = None  # [N]
    values: Tensor | None = None  # [N], a scalar head's output
    mean_logprob: Tensor | None = None  # [N], over the vocabulary

    def map(self, change: Callable[[Tensor], Tensor]) -> "Scores":
        return Scores(**{name: change(values) for name, values in vars(self).items() if values is not None})

    @staticmethod
    def concatenate(parts: "list[Scores]") -> "Scores":
        names = [name for name, values in vars(parts[0]).items() if values is not None]
        return Scores(**{name: torch.cat([getattr(part, name) for part in parts]) for name in names})


class Batch:
    """The B sequences of a micro-batch, unit after unit, with their N targets in the order of `Scores`."""

    def __init__(self, sequences: list[Sequence], device: torch.device, unit_sizes: list[int] | None = None) -> None:
        self._sequences = sequences
        self._unit_starts = np.cumsum([0, *(unit_sizes or [1] * len(sequences))])
        self._device = device
        self._lengths = np.array([len(sequence.at) for sequence in sequences])

    @cached_property
    def lengths(self) -> Tensor:
        """[B], the number of targets in each sequence."""
        return upload(self._lengths, self._device)

    @cached_property
    def owner(self) -> Tensor:
        """[N], the sequence that each target belongs to."""
        return upload(np.repeat(np.arange(len(self._lengths)), self._lengths), self._device)

    @cached_property
    def targets(self) -> IntArray:
        """[N] token ids, on the host."""
        return np.concatenate([sequence.targets for sequence in self._sequences])

    @property
    def unit_sequences(self) -> list[slice]:
        """Each unit's part of a [B] tensor."""
        return list(starmap(slice, pairwise(self._unit_starts.tolist())))

    @property
    def unit_targets(self) -> list[slice]:
        """Each unit's part of an [N] tensor."""
        return list(starmap(slice, pairwise(np.cumsum([0, *self._lengths])[self._unit_starts].tolist())))

    def __contains__(self, name: str) -> bool:
        return all(name in sequence.columns for sequence in self._sequences)

    def __getitem__(self, name: str) -> Tensor:
        """[N] or [N, K], a column. A sequence's single number is repeated for each of its targets."""
        sized = zip(self._columns(name), self._lengths, strict=True)
        return upload(np.concatenate([c if c.ndim else np.full(length, c) for c, length in sized]), self._device)

    def per_sequence(self, name: str) -> Tensor:
        """[B], a column that holds one number for each sequence."""
        return upload(np.array([column.item() for column in self._columns(name)], np.float32), self._device)

    def sum(self, values: Tensor) -> Tensor:
        """[N] -> [B], added up within each sequence."""
        return values.new_zeros(len(self._lengths)).index_add(0, self.owner, values)

    def _columns(self, name: str) -> list[NDArray[np.float32]]:
        if name not in self:
            raise InputError(f"The loss reads a column {name!r}: add it with Sequence.with_columns({name}=...).")
        return [sequence.columns[name] for sequence in self._sequences]


def upload(array: NDArray[np.generic], device: torch.device) -> Tensor:
    """Copy an array to the device. Unless it comes from pinned memory, a copy can wait for the work queued there."""
    tensor = torch.tensor(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
