"""What a policy loss must know of the weights that sampled, recorded before they change."""

from dataclasses import replace

from burnish.algorithms.controllers import KLPenalty
from burnish.errors import InputError
from burnish.learner import Learner
from burnish.objectives import Scores
from burnish.objectives.policy_gradient import PolicyLoss
from burnish.objectives.trust_region import with_candidates
from burnish.sequence import Sequence


def add_old_logprobs(
    batch: list[Sequence], learner: Learner, loss: PolicyLoss, penalty: KLPenalty | None, *, outlives: bool
) -> tuple[list[Sequence], dict[str, float]]:
    """`batch` with those columns, and metrics. It takes one pass, and mostly none unless it `outlives` the weights.

    Of a stale sample only the sampler's logprobs are left. The penalty's KL is the present weights' even then, as its
    gradient requires.
    """
    _check(batch, loss)
    if loss.anchored_to_sampler:
        batch = _anchored_to_sampler(batch)
    old = outlives and loss.needs_old_logprobs and not loss.anchored_to_sampler
    reference = (outlives and loss.head.reference) or penalty is not None
    top_k = min(loss.surrogate.num_candidates, learner.policy.vocab_size)
    if not (old or reference or top_k):
        return batch, {}

    def anchored(sequence: Sequence, scores: Scores) -> Sequence:
        if old:
            sequence = sequence.with_columns(old_logprobs=scores.logprobs.numpy())
        if scores.reference is not None:
            sequence = sequence.with_columns(reference_logprobs=scores.reference.numpy())
        return with_candidates(sequence, scores) if top_k else sequence

    scores = learner.forward(batch, replace(loss.head.logprobs_only, reference=reference, top_k=top_k))
    batch = list(map(anchored, batch, scores))
    return penalty.charge(batch, scores) if penalty else (batch, {})


def _anchored_to_sampler(batch: list[Sequence]) -> list[Sequence]:
    """Ratios that start from the sampler correct for older weights and for its arithmetic at once."""
    require_sampler_logprobs(batch)
    return [sequence.with_columns(old_logprobs=sequence.columns["sampler_logprobs"]) for sequence in batch]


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
    if loss.head.within_candidates and any(sequence.candidates is None for sequence in batch):
        raise InputError(
            "Under top_k, top_p or min_p a server's logprobs are normalised over the tokens that it drew from, and "
            "the samples do not say which those were. Start each server with --return-sampling-mask, or leave those "
            "options out. A rollout_func cannot return them."
        )


def _require_logprobs(batch: list[Sequence], reason: str) -> None:
    if not all("sampler_logprobs" in sequence.columns for sequence in batch):
        raise InputError(f"rollout_func returned logprobs=None, but {reason}.")
