"""The plain data that every layer exchanges: prompts, sequences, completions and episodes, all in token ids."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from burnish.errors import InputError

IntArray = NDArray[np.int64]
FloatArray = NDArray[np.float32]
FinishReason = Literal["stop", "length"]
Ending = Literal["answer", "environment", "rounds", "length", "no_room"]

IGNORED = -100  # in transformers' `labels`, a token that is not trained


@dataclass(frozen=True, eq=False)
class Media:
    """Images or videos as a processor gives them, and the tokens `start:stop` that hold all their placeholders."""

    start: int
    stop: int
    key: str  # a hash, equal only for equal `inputs`
    inputs: Mapping[str, NDArray[Any]]  # for the model's forward. Those of several media are joined on the first axis
    token_inputs: Mapping[str, IntArray] = field(default_factory=dict)  # each [stop - start], and 0 outside it

    def moved(self, by: int) -> Self:
        return replace(self, start=self.start + by, stop=self.stop + by)


@dataclass(frozen=True, eq=False)
class Prompt:
    """What a model is given to continue."""

    tokens: IntArray  # [P]
    media: tuple[Media, ...] = ()  # in order

    @staticmethod
    def of(prompt: "Prompt | ArrayLike") -> "Prompt":
        return prompt if isinstance(prompt, Prompt) else Prompt(np.asarray(prompt, dtype=np.int64))

    def then(self, more: "Prompt | ArrayLike") -> "Prompt":
        """Return this prompt followed by `more`."""
        more = Prompt.of(more)
        media = (*self.media, *(media.moved(len(self.tokens)) for media in more.media))
        return Prompt(np.concatenate([self.tokens, more.tokens]), media)

    def first(self, length: int) -> "Prompt":
        """Return the first `length` tokens, and more where they would end inside media."""
        media = tuple(media for media in self.media if media.start < length)
        return Prompt(self.tokens[: max(length, media[-1].stop) if media else length], media)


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
    media: tuple[Media, ...] = ()

    def __post_init__(self) -> None:
        for name in ("tokens", "at", "targets"):
            object.__setattr__(self, name, np.asarray(getattr(self, name), dtype=np.int64))
        columns = {name: np.asarray(column, dtype=np.float32) for name, column in self.columns.items()}
        object.__setattr__(self, "columns", columns)
        if self.tokens.ndim != 1 or self.at.ndim != 1 or self.targets.shape != self.at.shape:
            raise InputError("A Sequence needs flat `tokens` and `at`, and one target for each entry of `at`.")
        if len(self.at) and not 0 <= self.at.min() <= self.at.max() < len(self.tokens):
            raise InputError(f"`at` must hold positions from 0 to {len(self.tokens) - 1}.")
        if self.media and not 0 <= self.media[0].start < self.media[-1].stop <= len(self.tokens):
            raise InputError("A Sequence's media must lie within its tokens.")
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
    def from_mask(cls, tokens: ArrayLike, trained: ArrayLike, media: tuple[Media, ...] = ()) -> Self:
        """Predict each token marked in `trained` from those before it. This is the only shift in the library."""
        ids = np.asarray(tokens, dtype=np.int64)
        at = np.flatnonzero(np.asarray(trained)[1:])
        return cls(ids, at, ids[at + 1], media=media)

    @classmethod
    def from_completion(cls, prompt: Prompt | ArrayLike, completion: ArrayLike) -> Self:
        """Predict every token of `completion` after `prompt`."""
        given = Prompt.of(prompt)
        tokens = given.then(completion).tokens
        return cls.from_mask(tokens, np.arange(len(tokens)) >= len(given.tokens), given.media)

    @property
    def trained(self) -> NDArray[np.bool_]:
        """[L], true where a token is a target: the inverse of `from_mask`."""
        mask = np.zeros(len(self.tokens) + 1, dtype=bool)
        mask[self.at + 1] = True
        return mask[:-1]

    @property
    def prompt(self) -> Prompt:
        """All that comes before the first target, or the whole if there is none."""
        return Prompt(self.tokens, self.media).first(self.at[0] + 1 if len(self.at) else len(self.tokens))

    def after(self, prompt: Prompt) -> "Sequence":
        """Return the same completion, id for id and without columns, after another prompt."""
        start = int(self.at[0]) + 1
        later = tuple(media.moved(-start) for media in self.media if media.start >= start)
        whole = prompt.then(Prompt(self.tokens[start:], later))
        return Sequence(whole.tokens, self.at - start + len(prompt.tokens), self.targets, media=whole.media)

    def with_columns(self, **columns: ArrayLike) -> Self:
        """Return a copy with these columns added or replaced."""
        added = {name: np.asarray(column, dtype=np.float32) for name, column in columns.items()}
        return replace(self, columns={**self.columns, **added})


Unit = tuple[Sequence, ...]
"""The sequences that a loss must see at once, and that are never split over micro-batches."""


@dataclass(frozen=True, eq=False)
class Completion:
    """What a sampler wrote. A stop is the last of `tokens`. None is added after a stop string, or at the limit."""

    tokens: IntArray  # [C]
    logprobs: FloatArray  # [C], after temperature. A server's are also after top-k and the like, and any penalty
    finish_reason: FinishReason
    version: int  # how many optimizer steps the weights had taken that wrote the first token
    updates: tuple[tuple[int, int], ...] = ()  # (index of a token, version): where newer weights took over
    candidates: IntArray | None = None  # [C, K], what each token was drawn from, if a server says. It fills its own row
    candidate_logprobs: FloatArray | None = None  # [C, K], if asked for. `candidates` are then the likeliest tokens

    @property
    def versions(self) -> IntArray:
        """[C], the version that wrote each token."""
        versions = np.full(len(self.tokens), self.version)
        for start, version in self.updates:
            versions[start:] = version
        return versions


def widened(candidates: IntArray, tokens: IntArray, width: int) -> IntArray:
    """Widen [S, K] candidates to [S, width], filling each row with its own one of the [S] `tokens`."""
    missing = width - candidates.shape[1]
    return np.hstack([candidates, tokens[:, None].repeat(missing, 1)]) if missing else candidates


@dataclass(frozen=True, eq=False)
class Episode:
    """One attempt at a prompt. The targets of `sequence` are the tokens that the model wrote."""

    sequence: Sequence
    finish_reason: FinishReason
    rewards: NDArray[np.float64]  # [F], one for each reward function; NaN where it does not apply
    completion: Any  # as reward functions see it: text, or a list of messages
    ending: Ending = "answer"  # in more detail than `finish_reason`, which is "length" for the last two
    prompt: Any = None  # the row's messages, if an environment has added to them
    feedback: str | None = None  # on this attempt, from the environment and the rewards
