"""Records the logprobs of the weights that sampled, and corrects stale samples with them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from burnish.algorithms.controllers import KLPenalty
from burnish.errors import InputError
from burnish.learner import Learner
from burnish.objectives import Head, Scores
from burnish.objectives.loss import Batch
from burnish.objectives.metrics import combine, detach
from burnish.objectives.mismatch import Bounds, Correction, Scope, gap_metrics
from burnish.objectives.policy_gradient import PolicyLoss
from burnish.objectives.ratios import Samples
from burnish.objectives.surrogates import with_candidates
from burnish.sequence import Sequence, Unit

# It bounds the factor on both sides, since a product of many ratios drifts towards 0 and would leave long
# completions untrained.
_MAX_CORRECTION = 5.0


def add_old_logprobs(
    batch: list[Sequence], learner: Learner, loss: PolicyLoss, penalty: KLPenalty | None, *, is_reused: bool
) -> tuple[list[Sequence], dict[str, float]]:
    """Add the old and reference logprobs that the loss will need, in at most one pass, and return any metrics.

    Mostly none are needed unless the batch `is_reused` after the weights have changed. For a stale sample the sampler's
    logprobs stand in for the old ones. The penalty's KL is the present weights' even then, as its gradient requires.
    """
    _check(batch, loss)
    if loss.old_is_sampler:  # which corrects for the sampler's older weights and for its arithmetic at once
        require_sampler_logprobs(batch)
        batch = [sequence.with_columns(old_logprobs=sequence.columns["sampler_logprobs"]) for sequence in batch]
    old = is_reused and loss.needs_old_logprobs and not loss.old_is_sampler
    reference = (is_reused and loss.head.reference) or penalty is not None
    top_k = 0 if _has_candidate_logprobs(batch) else min(loss.surrogate.num_candidates, learner.policy.vocab_size)
    if not (old or reference or top_k):
        return batch, {}

    def with_scores(sequence: Sequence, scores: Scores) -> Sequence:
        if old:
            sequence = sequence.with_columns(old_logprobs=scores.logprobs.numpy())
        if scores.reference is not None:
            sequence = sequence.with_columns(reference_logprobs=scores.reference.numpy())
        return with_candidates(sequence, scores) if top_k else sequence

    scores = learner.forward(batch, replace(loss.head.logprobs_only, reference=reference, top_k=top_k))
    batch = list(map(with_scores, batch, scores))
    return penalty.apply(batch, scores) if penalty else (batch, {})


@dataclass(frozen=True)
class StaleCorrection:
    """Weighs each term of a loss by how much likelier the present weights are to write the tokens that it depends on.

    That takes a pass of its own, since a loss may have another temperature than the sampler, or dropout.
    """

    learner: Learner
    temperature: float  # the sampler's

    def __call__(
        self,
        units: list[Unit],
        scope: Scope,
        *,
        into: str = "weights",
        as_sampled: Callable[[Sequence], Sequence] = lambda sequence: sequence,
    ) -> tuple[list[Unit], dict[str, float]]:
        """Return `units` with the factors multiplied into the column `into`, and metrics."""
        sequences = [sequence for unit in units for sequence in unit]
        require_sampler_logprobs(sequences)
        scores = Scores.concatenate(self.learner.forward(map(as_sampled, sequences), Head(self.temperature)))
        batch = Batch(sequences, scores.logprobs.device, list(map(len, units)))
        ones = torch.ones_like(scores.logprobs)
        samples = Samples(scores, batch, batch["sampler_logprobs"], ones, ones.bool(), "token")
        factors, metrics = Correction(Bounds(scope, 1 / _MAX_CORRECTION, _MAX_CORRECTION))(samples.log_ratio, samples)
        each = iter(factors.split([len(sequence.at) for sequence in sequences]))

        def weighed(sequence: Sequence) -> Sequence:
            own = next(each).numpy()
            return sequence.with_columns(**{into: sequence.columns[into] * (own[0] if scope == "unit" else own)})

        measured = combine([detach({**metrics, **gap_metrics(samples.log_ratio, samples.counted)})])
        return [tuple(map(weighed, unit)) for unit in units], measured


def require_sampler_logprobs(batch: list[Sequence]) -> None:
    _require_logprobs(batch, "stale samples are corrected by them. Return them, or set max_staleness=0")


def _check(batch: list[Sequence], loss: PolicyLoss) -> None:
    if loss.surrogate.from_sampler:
        _require_logprobs(batch, "this loss starts from them. Return them")
    if loss.correction:
        _require_logprobs(
            batch,
            "the correction for the sampler reads them. Return them, or leave out tis_ratio_type and the masks on its "
            "ratio, and with vLLM servers set vllm_importance_sampling_correction=False",
        )
    if loss.stale and loss.surrogate.num_candidates and not _has_candidate_logprobs(batch):
        raise InputError(
            "This loss reads the logprobs of the sampler's likeliest tokens, which a rollout_func cannot return. "
            "Set score_centering=False or max_staleness=0."
        )
    if loss.head.within_candidates and any(sequence.candidates is None for sequence in batch):
        raise InputError(
            "Under top_k, top_p or min_p a server's logprobs are normalised over the tokens that it drew from, and "
            "the samples do not say which those were. Start each server with --return-sampling-mask, or leave those "
            "options out. A rollout_func cannot return them."
        )


def _has_candidate_logprobs(batch: list[Sequence]) -> bool:
    return all("sampler_candidate_logprobs" in sequence.columns for sequence in batch)


def _require_logprobs(batch: list[Sequence], reason: str) -> None:
    if not all("sampler_logprobs" in sequence.columns for sequence in batch):
        raise InputError(f"rollout_func returned logprobs=None, but {reason}.")
