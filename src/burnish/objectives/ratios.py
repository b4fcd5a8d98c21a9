"""Ratios of the probabilities of sampled tokens: importance ratios, the interface of surrogates, and KL estimates."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Literal

import torch
from torch import Tensor

from burnish.objectives.loss import Batch, Scores
from burnish.objectives.metrics import Mean, Metrics

Level = Literal["token", "sequence", "sequence_token", "product"]
MAX_LOG_RATIO = 20.0  # far beyond any trust region, and far below where exp overflows and makes the gradient NaN
Estimator = Literal["k1", "abs", "k2", "k3"]
_ESTIMATORS: dict[Estimator, Callable[[Tensor], Tensor]] = {
    "k1": lambda x: x,
    "abs": torch.abs,
    "k2": lambda x: x.square() / 2,
    "k3": lambda x: (-x).expm1() + x,  # arXiv:2402.03300, eq. 4
}


@dataclass(frozen=True)
class Samples:
    """The N targets of a micro-batch. The `level` says which ratio a token gets.

    "token" is its own. "sequence" is the geometric mean over its sequence (GSPO, arXiv:2507.18071, eq. 7).
    "sequence_token" has that value but only the token's own gradient, for advantages that differ by token (eq. 14).
    "product" is the ratio of the whole sequence, taken as one action (RLOO, arXiv:2402.14740).
    """

    scores: Scores
    batch: Batch
    old_logprobs: Tensor  # [N], where ratios start from
    advantages: Tensor  # [N]
    counted: Tensor  # [N], true where a target has weight
    level: Level
    factors: Tensor | None = None  # [N], the correction for the sampler, for a surrogate that `takes_factors`

    @cached_property
    def log_ratio(self) -> Tensor:
        """[N], each token's own. Selected before any exp: a token without weight may overflow, and 0 * inf is NaN."""
        return (self.scores.logprobs - self.old_logprobs).where(self.counted, 0)

    @cached_property
    def token_ratio(self) -> Tensor:
        """[N], each token's own at any level."""
        return self.log_ratio.clamp(max=MAX_LOG_RATIO).exp()

    @cached_property
    def ratio(self) -> Tensor:
        """[N], at `level`."""
        if self.level == "token":
            return self.token_ratio
        pool = self.batch.sum if self.level == "product" else self.sequence_mean
        shared = pool(self.log_ratio)[self.batch.owner]
        if self.level == "sequence_token":
            shared = (self.log_ratio - self.log_ratio.detach() + shared.detach()).clamp(max=10)
        return shared.clamp(max=MAX_LOG_RATIO).exp()

    @cached_property
    def lengths(self) -> Tensor:
        """[B], the number of counted targets in each sequence."""
        return self.batch.sum(self.counted.float())

    def sequence_mean(self, values: Tensor) -> Tensor:
        """[N] -> [B], over counted targets."""
        return self.batch.sum(values.float().where(self.counted, 0)) / self.lengths.clamp(min=1)

    def fraction(self, flags: Tensor) -> Mean:
        """Measure how often [N] `flags` hold, among whatever has a ratio of its own: tokens, or else sequences."""
        if self.level in ("token", "sequence_token"):
            return Mean(flags, self.counted)
        return Mean(self.sequence_mean(flags), self.lengths > 0)

    def reinforce(self, factor: Tensor) -> Tensor:
        """[N], the loss whose gradient is REINFORCE's times a constant [N] `factor`."""
        return -factor.detach() * self.advantages * self.scores.logprobs.where(self.counted, 0)

    def per_unit(self, statistic: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
        """[N] -> [N], one number for all of a unit's targets. `statistic` sees NaN for those that are not counted."""
        hidden = values.detach().float().where(self.counted, torch.nan)
        return torch.cat([statistic(hidden[span]).expand_as(hidden[span]) for span in self.batch.unit_targets])


class Surrogate(ABC):
    """The policy term of a loss. Each is a frozen dataclass of its parameters, and returns [N] losses and metrics."""

    compares_tokens: ClassVar[bool] = False  # it ranks the tokens of a unit
    proportional: ClassVar[bool] = False  # an advantage of 0 gives no gradient, so a flat group can be skipped
    reads_ratio: ClassVar[bool] = True  # so a sample that is used again needs its old logprobs
    takes_factors: ClassVar[bool] = False  # it applies `Samples.factors` itself, and its loss is not multiplied by them
    from_sampler: bool = False  # ratios start from the column `sampler_logprobs`

    @property
    def num_candidates(self) -> int:
        """How many of the sampler's likeliest tokens it compares at each position."""
        return 0

    @abstractmethod
    def __call__(self, samples: Samples) -> tuple[Tensor, Metrics]: ...


def kl_estimate(log_ratio: Tensor, estimator: Estimator = "k3") -> Tensor:
    """[N] policy minus reference logprobs -> [N] KL. Only "k1" and "k3" are unbiased, and only "k1" can be negative."""
    return _ESTIMATORS[estimator](log_ratio)
