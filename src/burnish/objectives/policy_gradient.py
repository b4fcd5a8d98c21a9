"""The loss on sampled tokens, made of a surrogate, masks, a KL term and an entropy bonus, and the loss of a critic."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from burnish.objectives.loss import Batch, Head, Scores
from burnish.objectives.metrics import Max, Mean, Metrics, Sum
from burnish.objectives.mismatch import Correction, Support, gap_metrics
from burnish.objectives.ratios import Estimator, Level, Samples, Surrogate, kl_estimate
from burnish.objectives.surrogates import Clip


@dataclass(frozen=True)
class PolicyLoss:
    """sum(weights * (surrogate * correction * masks + beta * KL)) - entropy_coef * sum(entropy_weights * entropy).

    With `Clip` and no correction, mask or bonus, this is minus GRPO's objective (arXiv:2402.03300, eq. 3), except
    that `bias_correction` weighs the KL by the ratio.

    Reads the columns `weights` and `advantages`, `old_logprobs` if the weights have changed since sampling, and
    `entropy_weights` for the bonus. `sampler_logprobs` is optional, unless ratios or a correction start from it.
    """

    surrogate: Surrogate = field(default_factory=Clip)
    level: Level = "token"
    beta: float = 0.0
    kl_estimator: Estimator = "k3"
    bias_correction: bool = True  # weigh the KL by the ratio, so that its gradient is the KL's (arXiv:2512.02556)
    top_entropy_quantile: float = 1.0  # the fraction of each unit's tokens that the surrogate trains (arXiv:2506.01939)
    # Drop a sequence with a negative advantage if its mean logprob has fallen by more than this (arXiv:2512.02556).
    off_policy_threshold: float | None = None
    entropy_coef: float | None = None  # 0 logs the bonus's metrics without applying it
    temperature: float = 1.0
    stale: bool = False  # the learner never scores the samples with the weights that wrote them
    correction: Correction | None = None
    sampler_support: Support = "vocabulary"  # with "candidates", every logprob here is normalised over those

    @property
    def head(self) -> Head:
        return Head(
            self.temperature,
            entropy=True,
            reference=bool(self.beta),
            entropy_gradient=bool(self.entropy_coef),
            candidates=bool(self.surrogate.num_candidates),
            within_candidates=self.sampler_support == "candidates",
        )

    @property
    def needs_whole_parts(self) -> bool:
        """Whether it ranks tokens within a unit, which should then be a whole logical micro-batch."""
        return self.surrogate.compares_tokens or self.top_entropy_quantile < 1

    @property
    def needs_old_logprobs(self) -> bool:
        """Whether a sample that outlives its weights needs the column `old_logprobs`."""
        reads_ratio = self.surrogate.reads_ratio or (bool(self.beta) and self.bias_correction)
        return reads_ratio and not self.surrogate.from_sampler

    @property
    def old_is_sampler(self) -> bool:
        """Whether `old_logprobs` must be the sampler's, since no correction makes up for the samples' age."""
        return self.stale and self.needs_old_logprobs and not (self.correction and self.correction.weight)

    @property
    def idle_without_advantage(self) -> bool:
        """Whether a sequence whose advantages are all 0 has no gradient."""
        return self.surrogate.proportional and not self.beta and not self.entropy_coef

    def __call__(self, scores: Scores, batch: Batch) -> tuple[Tensor, Metrics]:
        assert scores.entropy is not None
        weights = batch["weights"]
        samples = Samples(
            scores, batch, self._old_logprobs(scores, batch), batch["advantages"], weights != 0, self.level
        )
        losses, own = self._surrogate_losses(samples)
        metrics = {"entropy": Mean(scores.entropy, samples.counted), **own, **self._sampler_gap(samples)}
        kept = self._entropy_mask(scores.entropy, samples)
        losses = losses.where(kept, 0)
        if self.off_policy_threshold is not None:
            losses = losses.where(~_off_policy(samples, self.off_policy_threshold), 0)
        if self.beta:
            kl = self._kl(samples)
            losses, metrics["kl"] = losses + self.beta * kl, Mean(kl, samples.counted)
        loss = (weights * losses).sum()
        if self.entropy_coef is None:
            return loss, metrics
        metrics |= {"policy_loss": Sum(loss), "entropy_coef": Max(loss.new_full((), self.entropy_coef))}
        return loss - self.entropy_coef * self._entropy_bonus(scores.entropy, kept, samples), metrics

    def _old_logprobs(self, scores: Scores, batch: Batch) -> Tensor:
        if self.surrogate.from_sampler:
            return batch["sampler_logprobs"]
        return batch["old_logprobs"] if "old_logprobs" in batch else scores.logprobs.detach()

    def _surrogate_losses(self, samples: Samples) -> tuple[Tensor, Metrics]:
        if self.correction is None:
            return self.surrogate(samples)
        factors, metrics = self.correction(self._mismatch(samples), samples)
        losses, own = self.surrogate(replace(samples, factors=factors))
        return losses if self.surrogate.takes_factors else losses * factors, {**own, **metrics}

    def _mismatch(self, samples: Samples) -> Tensor:
        """[N], the learner's logprobs less the sampler's: the old ones, unless those are the sampler's own."""
        from_sampler = self.surrogate.from_sampler or self.old_is_sampler
        own = samples.scores.logprobs.detach() if from_sampler else samples.old_logprobs
        return (own - samples.batch["sampler_logprobs"]).where(samples.counted, 0)

    def _entropy_mask(self, entropy: Tensor, samples: Samples) -> Tensor:
        """[N], the counted tokens that pass the entropy mask."""
        if self.top_entropy_quantile == 1:
            return samples.counted
        threshold = samples.per_unit(lambda unit: unit.nanquantile(1 - self.top_entropy_quantile), entropy)
        return samples.counted & (entropy >= threshold)

    def _kl(self, samples: Samples) -> Tensor:
        assert samples.scores.reference is not None
        log_ratio = (samples.scores.logprobs - samples.scores.reference).where(samples.counted, 0)
        kl = kl_estimate(log_ratio, self.kl_estimator)
        return kl * samples.token_ratio if self.bias_correction else kl

    def _entropy_bonus(self, entropy: Tensor, kept: Tensor, samples: Samples) -> Tensor:
        """Return the mean entropy (arXiv:2505.22312). Tokens that pass the mask carry their whole unit's weight."""
        if self.top_entropy_quantile < 1:
            entropy = entropy / samples.per_unit(torch.nanmean, kept).where(kept, 1)
        return (samples.batch["entropy_weights"] * entropy.where(kept, 0)).sum()

    def _sampler_gap(self, samples: Samples) -> Metrics:
        """Measure how far the sampler's logprobs are from the learner's, under the same weights unless `stale`."""
        if not self.needs_old_logprobs or "sampler_logprobs" not in samples.batch or self.sampler_support == "unknown":
            return {}
        return gap_metrics(self._mismatch(samples), samples.counted)


@dataclass(frozen=True)
class ClippedPolicyLoss:
    """sum(weights * (clipped surrogate + beta * KL)).

    Reads the columns `weights` and `advantages`, and `old_logprobs` if the weights have changed since sampling.
    `sampler_logprobs`, if present, only feeds a metric.
    """

    epsilon_low: float = 0.2
    epsilon_high: float = 0.2
    delta: float | None = None
    beta: float = 0.0
    bias_correction: bool = True
    temperature: float = 1.0

    @property
    def head(self) -> Head:
        return self._loss.head

    def __call__(self, scores: Scores, batch: Batch) -> tuple[Tensor, Metrics]:
        return self._loss(scores, batch)

    @property
    def _loss(self) -> PolicyLoss:
        clip = Clip(self.epsilon_low, self.epsilon_high, self.delta)
        return PolicyLoss(clip, beta=self.beta, bias_correction=self.bias_correction, temperature=self.temperature)


@dataclass(frozen=True)
class ValueLoss:
    """coefficient * sum(weights * squared error / 2). A move of over `clip` from `old_values` earns nothing more.

    Reads the columns `weights`, `returns` and `old_values`.
    """

    clip: float | None = 0.2
    coefficient: float = 1.0
    head = Head()

    def __call__(self, scores: Scores, batch: Batch) -> tuple[Tensor, Metrics]:
        assert scores.values is not None
        values, weights, returns, old = scores.values, batch["weights"], batch["returns"], batch["old_values"]
        error = bounded = (values - returns).square()
        if self.clip is not None:
            bounded = (values.clamp(old - self.clip, old + self.clip) - returns).square()
        loss, counted = (weights * torch.maximum(error, bounded)).sum() / 2, weights != 0
        return self.coefficient * loss, {
            "critic_loss": Sum(loss),
            "values_mean": Mean(values, counted),
            "values_clipfrac": Mean(bounded > error, counted),
        }


def _off_policy(samples: Samples, threshold: float) -> Tensor:
    """[N], true under a negative advantage in a sequence whose mean logprob has fallen by more than `threshold`."""
    batch = samples.batch
    sampled = batch["sampler_logprobs"] if "sampler_logprobs" in batch else samples.old_logprobs  # noqa: SIM401
    fall = samples.sequence_mean(sampled - samples.scores.logprobs.detach())
    return (samples.advantages < 0) & (fall[batch.owner] > threshold)
