"""The plain data that every layer exchanges. Nothing here knows about text, models or devices."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from burnish.errors import InputError

IntArray = NDArray[np.int64]
FloatArray = NDArray[np.float32]
FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, eq=False)
class Teacher:
    """Whose distribution a sequence is compared with, and what that model reads."""

    weights: str = "teacher"  # the name of a snapshot or an attached model, or "policy"
    view: "Sequence | None" = None  # the same targets after another prompt; None: the sequence itself


@dataclass(frozen=True, eq=False)
class Sequence:
    """Token ids, and which of the model's outputs are scored against which targets.

    The output at position `at[i]` is scored against `targets[i]`. A column holds a number for each target, one for
    each of its candidates, or a single number for the whole sequence. Lists are accepted and stored as arrays.
    """

    tokens: IntArray  # [L]
    at: IntArray  # [S]
    targets: IntArray  # [S]
    columns: Mapping[str, FloatArray] = field(default_factory=dict)  # each [S], [S, K] or []
    candidates: IntArray | None = None  # [S, K], further tokens to score at each position
    teacher: Teacher = Teacher()  # for a loss that asks for a divergence

    def __post_init__(self) -> None:
        for name in ("tokens", "at", "targets"):
            object.__setattr__(self, name, np.asarray(getattr(self, name), dtype=np.int64))
        columns = {name: np.asarray(column, dtype=np.float32) for name, column in self.columns.items()}
        object.__setattr__(self, "columns", columns)
        if self.tokens.ndim != 1 or self.at.ndim != 1 or self.targets.shape != self.at.shape:
            raise InputError("A Sequence needs flat `tokens` and `at`, and one target for each entry of `at`.")
        if len(self.at) and not 0 <= self.at.min() <= self.at.max() < len(self.tokens):
            raise InputError(f"`at` must hold positions from 0 to {len(self.tokens) - 1}.")
        shapes = [(), self.at.shape]
        if self.candidates is not None:
            object.__setattr__(self, "candidates", np.asarray(self.candidates, dtype=np.int64))
            shapes.append(self.candidates.shape)
            if self.candidates.shape[:-1] != self.at.shape:
                raise InputError(f"`candidates` needs a row of tokens for each of the {len(self.at)} targets.")
        if self.teacher.view is not None and not np.array_equal(self.teacher.view.targets, self.targets):
            raise InputError("A teacher's view needs the same targets as the sequence.")
        for name, column in columns.items():
            if column.shape not in shapes:
                raise InputError(f"Column {name!r} needs one number, or one for each of the {len(self.at)} targets.")

    @classmethod
    def from_mask(cls, tokens: ArrayLike, trained: ArrayLike) -> Self:
        """Predict each token marked in `trained` from those before it. This is the only shift in the library."""
        ids = np.asarray(tokens, dtype=np.int64)
        at = np.flatnonzero(np.asarray(trained)[1:])
        return cls(ids, at, ids[at + 1])

    @classmethod
    def from_completion(cls, prompt: ArrayLike, completion: ArrayLike) -> Self:
        """Predict every token of `completion` after `prompt`."""
        tokens = np.concatenate([np.asarray(prompt, dtype=np.int64), np.asarray(completion, dtype=np.int64)])
        return cls.from_mask(tokens, np.arange(len(tokens)) >= np.size(prompt))

    @property
    def trained(self) -> NDArray[np.bool_]:
        """[L], true where a token is a target: the inverse of `from_mask`."""
        mask = np.zeros(len(self.tokens) + 1, dtype=bool)
        mask[self.at + 1] = True
        return mask[:-1]

    def with_columns(self, **columns: ArrayLike) -> Self:
        """A copy with these columns added or replaced."""
        added = {name: np.asarray(column, dtype=np.float32) for name, column in columns.items()}
        return replace(self, columns={**self.columns, **added})


Unit = tuple[Sequence, ...]
"""The sequences that a loss must see at once, and that are never split over micro-batches."""


@dataclass(frozen=True, eq=False)
class Completion:
    """What a sampler wrote. A stop token is the last of `tokens`; none is added when the limit cuts it off."""

    tokens: IntArray  # [C]
    logprobs: FloatArray  # [C], after temperature, over the whole vocabulary
    finish_reason: FinishReason
    version: int  # how many optimizer steps the sampling weights had taken


@dataclass(frozen=True, eq=False)
class Episode:
    """One attempt at a prompt. The targets of `sequence` are the tokens that the model wrote."""

    sequence: Sequence
    finish_reason: FinishReason
    rewards: NDArray[np.float64]  # [F], one for each reward function; NaN where it does not apply
    completion: Any  # as reward functions see it: text, or a list of messages
