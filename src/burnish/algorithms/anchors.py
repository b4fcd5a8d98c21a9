"""What a policy loss must know of the weights that sampled, recorded before they change."""

from burnish.algorithms.controllers import KLPenalty
from burnish.learner import Learner
from burnish.objectives import Head, Scores
from burnish.objectives.policy_gradient import PolicyLoss
from burnish.objectives.trust_region import with_candidates
from burnish.sequence import Sequence


def anchor(
    batch: list[Sequence], learner: Learner, loss: PolicyLoss, penalty: KLPenalty | None, *, outlives: bool
) -> tuple[list[Sequence], dict[str, float]]:
    """`batch` with those columns, and metrics. It takes one pass, and mostly none unless it `outlives` the weights."""
    old = outlives and loss.needs_old_logprobs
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

    scores = learner.forward(batch, Head(loss.temperature, reference=reference, top_k=top_k))
    batch = list(map(anchored, batch, scores))
    return penalty.charge(batch, scores) if penalty else (batch, {})
