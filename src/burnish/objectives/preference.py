"""The losses of preference methods: on pairs of sequences, on labelled ones, and of a reward model."""

from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from burnish.errors import InputError
from burnish.objectives.loss import Batch, Head, Scores
from burnish.objectives.metrics import Max, Mean, Metrics, Min
from burnish.objectives.pair_losses import F_DIVERGENCES, PAIR_LOSSES, PairLoss, Pairs, smoothed

LOSS_TYPES = (*PAIR_LOSSES, "sft")
_NEARLY_CERTAIN = -1e-10  # a mean logprob. One that has rounded to 0 would have infinite odds


@dataclass(frozen=True)
class PreferenceLoss:
    """sum(weights * loss) over pairs; by default the loss is -log sigmoid(beta * margin) (DPO, arXiv:2305.18290).

    Both sequences of a pair hold its weight, as one number, in the column `weights`. The "sft" loss divides by a
    further column, `mean_chosen_length`. The options are those of `DPOConfig`.
    """

    beta: float = 0.1
    _: KW_ONLY
    loss_type: tuple[str, ...] = ("sigmoid",)
    loss_weights: tuple[float, ...] | None = None
    label_smoothing: float = 0.0
    discopop_tau: float = 0.05
    f_divergence_type: str = "reverse_kl"
    f_alpha_divergence_coef: float = 0.5
    ld_alpha: float | None = None
    use_weighting: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.loss_type, str):
            object.__setattr__(self, "loss_type", (self.loss_type,))
        if not self.loss_type or not all(name in LOSS_TYPES for name in self.loss_type):
            raise InputError(f"loss_type={list(self.loss_type)} is not valid: choose from {', '.join(LOSS_TYPES)}.")
        if self.loss_weights is not None and len(self.loss_weights) != len(self.loss_type):
            raise InputError(f"loss_weights needs one number for each of the {len(self.loss_type)} in loss_type.")
        losses = {name: PAIR_LOSSES[name] for name in self.loss_type if name != "sft"}
        _check_divergence(self.f_divergence_type, losses)
        _check_smoothing(self.label_smoothing, losses)
        if self.ld_alpha is not None and not losses:
            raise InputError("ld_alpha does not apply to the sft loss. Leave it out, or add another to loss_type.")

    @property
    def head(self) -> Head:
        return Head(entropy=True, correct=True, mean_logit=True, reference=True, collision=self.use_weighting)

    @property
    def compares_pairs(self) -> bool:
        """Whether a pair's loss depends on the other pairs of its unit."""
        return any(self.use_weighting if name == "sft" else PAIR_LOSSES[name].compares_peers for name in self.loss_type)

    def __call__(self, scores: Scores, batch: Batch) -> tuple[Tensor, Metrics]:
        assert scores.reference is not None and scores.entropy is not None and scores.correct is not None
        emphasis = 1.0 if self.ld_alpha is None else _desensitised(batch, self.ld_alpha)
        # Subtract before adding up: a long sequence's two sums are large and nearly equal.
        logratios = _sides(batch.sum(emphasis * (scores.logprobs - scores.reference)))
        pairs = Pairs(
            logratios,
            reference=_sides(batch.sum(emphasis * scores.reference)),
            scores=F_DIVERGENCES[self.f_divergence_type](logratios, self.f_alpha_divergence_coef),
            lengths=_sides(batch.lengths),
            peers=[(unit.stop - unit.start) // 2 for unit in batch.unit_sequences],
            beta=self.beta,
            smoothing=self.label_smoothing,
            tau=self.discopop_tau,
        )
        metrics = {
            "entropy": Mean(scores.entropy),
            "mean_token_accuracy": Mean(scores.correct, batch.owner % 2 == 0),
            **_logit_metrics(scores, batch),
            **_pair_metrics(pairs.logprobs, pairs.rewards),
        }
        return (batch.per_sequence("weights")[0::2] * self._costs(pairs, scores, batch)).sum(), metrics

    def _costs(self, pairs: Pairs, scores: Scores, batch: Batch) -> Tensor:
        """[P], the weighted sum of the losses."""
        weights = _on_policy_weights(scores, batch) if self.use_weighting else torch.ones_like(pairs.margin)
        total = torch.zeros_like(weights)
        for name, share in zip(self.loss_type, self.loss_weights or (1.0,) * len(self.loss_type), strict=True):
            if name != "sft":
                total = total + share * weights * PAIR_LOSSES[name].cost(pairs)
                continue
            costs = _chosen_nll(scores, batch)
            if self.use_weighting:  # a mean over tokens belongs to no one pair, so it takes its peers' mean weight
                costs = costs * torch.cat([group.mean().expand_as(group) for group in weights.split(pairs.peers)])
            total = total + share * costs
        return total


@dataclass(frozen=True)
class OddsRatioLoss:
    """sum(weights * (nll - beta * log sigmoid(log odds ratio))) over pairs (ORPO, arXiv:2403.07691, eq. 6 and 7).

    It reads the columns of `PreferenceLoss`, and `prompt_targets`: so many of a side's first targets count in `nll`
    alone. The odds are those of the mean logprob of the others.
    """

    beta: float = 0.1
    head = Head(mean_logit=True)
    compares_pairs = False

    def __call__(self, scores: Scores, batch: Batch) -> tuple[Tensor, Metrics]:
        in_reply = _places(batch) >= batch["prompt_targets"]
        logprobs = _sides(batch.sum(scores.logprobs * in_reply) / batch.sum(in_reply.float()))
        chosen, rejected = logprobs - (-logprobs.clamp(max=_NEARLY_CERTAIN).expm1()).log()
        preference, nll = logsigmoid(chosen - rejected), _chosen_nll(scores, batch)
        metrics = {
            **_pair_metrics(logprobs, self.beta * logprobs),
            **_logit_metrics(scores, batch, in_reply),
            "nll_loss": Mean(nll),
            "log_odds_ratio": Mean(preference),
            "log_odds_chosen": Mean(chosen - rejected),
        }
        return (batch.per_sequence("weights")[0::2] * (nll - self.beta * preference)).sum(), metrics


@dataclass(frozen=True)
class ContrastiveLoss:
    """sum(weights * (a pair loss without a reference + nll_weight * nll)) over pairs (CPO, arXiv:2401.08417).

    "sigmoid" and "hinge" compare the sums of the sides' logprobs. "ipo" and "simpo" compare their means, and the latter
    asks for a `margin` (arXiv:2405.14734). It reads the columns of `PreferenceLoss`.
    """

    beta: float = 0.1
    _: KW_ONLY
    loss_type: str = "sigmoid"
    nll_weight: float = 1.0
    margin: float = 0.0
    alpha: float = 0.0  # makes (1 - p^-alpha) / alpha of log p (AlphaPO, arXiv:2501.03884)
    label_smoothing: float = 0.0
    head = Head(mean_logit=True)
    compares_pairs = False

    def __call__(self, scores: Scores, batch: Batch) -> tuple[Tensor, Metrics]:
        sums = batch.sum(scores.logprobs)
        logprobs = _sides(sums / batch.lengths if self.loss_type in ("ipo", "simpo") else sums)
        shaped = F_DIVERGENCES["alpha_divergence"](logprobs, 1 - self.alpha)
        zeros = torch.zeros_like(logprobs)
        pairs = Pairs(logprobs, zeros, shaped, zeros + 1, [zeros.shape[1]], self.beta, self.label_smoothing)
        nll = _chosen_nll(scores, batch)
        metrics = {
            **_pair_metrics(logprobs, self.beta * shaped),
            **_logit_metrics(scores, batch),
            "nll_loss": Mean(nll),
        }
        return (batch.per_sequence("weights")[0::2] * (self._cost(pairs) + self.nll_weight * nll)).sum(), metrics

    def _cost(self, pairs: Pairs) -> Tensor:
        if self.loss_type in ("hinge", "ipo"):
            return PAIR_LOSSES[self.loss_type].cost(pairs)
        return smoothed(pairs, (pairs.margin - self.margin) / self.beta)


OfflinePairLoss = PreferenceLoss | OddsRatioLoss | ContrastiveLoss


@dataclass(frozen=True)
class SampledPreferenceLoss:
    """The loss of Online DPO (arXiv:2402.04792). A pair of weight 0 shows no preference, and has no chosen side."""

    beta: float
    loss_type: str
    head = Head(reference=True)

    def __call__(self, scores: Scores, batch: Batch) -> tuple[Tensor, Metrics]:
        assert scores.reference is not None
        logratios = _sides(batch.sum(scores.logprobs - scores.reference))
        weights, reference = batch.per_sequence("weights")[0::2], _sides(batch.sum(scores.reference))
        # With lengths of 1, "ipo" is the paper's loss on whole sequences.
        pairs = Pairs(logratios, reference, logratios, torch.ones_like(logratios), [len(weights)], self.beta)
        metrics = {
            "objective/kl": Mean(logratios),
            "objective/entropy": Mean(-(reference + logratios)),
            "objective/non_score_reward": Mean(-pairs.rewards),
            **_pair_metrics(pairs.logprobs, pairs.rewards, weights > 0),
        }
        return (weights * PAIR_LOSSES[self.loss_type].cost(pairs)).sum(), metrics


@dataclass(frozen=True)
class UnpairedLoss:
    """sum(weights * sigmoid(∓beta * (log ratio - baseline))), minus where `label` is 1 (KTO, arXiv:2402.01306, eq. 8).

    The columns `weights`, `label` and `baseline` hold one number for each sequence. The baseline is KTO's estimate of
    the KL divergence; at 0 this is unpaired APO-zero (arXiv:2408.06266).
    """

    beta: float = 0.1
    measured: tuple[str, ...] = ("chosen", "rejected")  # the classes to give metrics for
    head = Head(entropy=True, mean_logit=True, reference=True)

    def __call__(self, scores: Scores, batch: Batch) -> tuple[Tensor, Metrics]:
        assert scores.reference is not None and scores.entropy is not None and scores.mean_logit is not None
        desirable = batch.per_sequence("label") > 0
        log_ratios = batch.sum(scores.logprobs - scores.reference)
        gains = self.beta * (log_ratios - batch.per_sequence("baseline"))
        losses = torch.sigmoid(torch.where(desirable, -gains, gains))

        metrics, logprobs = {"entropy": Mean(scores.entropy)}, batch.sum(scores.logprobs)
        for name in self.measured:
            rows = desirable if name == "chosen" else ~desirable
            metrics[f"rewards/{name}"] = Mean(self.beta * log_ratios, rows)
            metrics[f"logps/{name}"] = Mean(logprobs, rows)
            metrics[f"logits/{name}"] = Mean(scores.mean_logit, rows[batch.owner])
        return (batch.per_sequence("weights") * losses).sum(), metrics


@dataclass(frozen=True)
class RankingLoss:
    """sum(weights * -log sigmoid(chosen - rejected - margin)) over pairs (Bradley-Terry, arXiv:2203.02155, eq. 1).

    `centring` weighs the square of each pair's sum (arXiv:2312.09244). Both sequences hold `weights` and `margin`.
    """

    centring: float = 0.0
    head = Head()

    def __call__(self, scores: Scores, batch: Batch) -> tuple[Tensor, Metrics]:
        rewards = scores.values
        assert rewards is not None
        chosen, rejected = rewards.view(-1, 2).T
        losses = -logsigmoid(chosen - rejected - batch.per_sequence("margin")[0::2])
        losses = losses + self.centring * (chosen + rejected) ** 2
        metrics = {
            "accuracy": Mean(chosen > rejected),
            "margin": Mean(chosen - rejected),
            "min_reward": Min(rewards),
            "mean_reward": Mean(rewards),
            "max_reward": Max(rewards),
        }
        return (batch.per_sequence("weights")[0::2] * losses).sum(), metrics


def _sides(values: Tensor) -> Tensor:
    """[B] -> [2, P], the chosen sides and then the rejected ones."""
    return values.view(-1, 2).T


def _chosen_nll(scores: Scores, batch: Batch) -> Tensor:
    """[P], whose mean over a step's pairs is the mean cross-entropy of all targets of their chosen sides."""
    return -(batch.sum(scores.logprobs) / batch.per_sequence("mean_chosen_length"))[0::2]


def _places(batch: Batch) -> Tensor:
    """[N], how many targets come before each in its sequence."""
    lengths, owner = batch.lengths, batch.owner
    return torch.arange(len(owner), device=owner.device) - (lengths.cumsum(0) - lengths)[owner]


def _logit_metrics(scores: Scores, batch: Batch, where: Tensor | bool = True) -> Metrics:
    assert scores.mean_logit is not None
    is_chosen = batch.owner % 2 == 0
    return {
        "logits/chosen": Mean(scores.mean_logit, is_chosen & where),
        "logits/rejected": Mean(scores.mean_logit, ~is_chosen & where),
    }


def _pair_metrics(logprobs: Tensor, rewards: Tensor, where: Tensor | None = None) -> Metrics:
    """Measure [2, P] logprobs and rewards."""
    chosen, rejected = rewards
    values = {
        "logps/chosen": logprobs[0],
        "logps/rejected": logprobs[1],
        "rewards/chosen": chosen,
        "rewards/rejected": rejected,
        "rewards/margins": chosen - rejected,
        "rewards/accuracies": chosen > rejected,
    }
    return {name: Mean(value, where) for name, value in values.items()}


def _desensitised(batch: Batch, alpha: float) -> Tensor:
    """[N], `alpha` for targets past the length of their pair's shorter side, and else 1 (arXiv:2409.06411)."""
    return torch.where(_places(batch) < _sides(batch.lengths).amin(0)[batch.owner // 2], 1.0, alpha)


def _on_policy_weights(scores: Scores, batch: Batch) -> Tensor:
    """[P], how much each pair resembles the model's own samples, without gradient (WPO, arXiv:2406.11827)."""
    assert scores.collision is not None
    aligned = batch.sum((scores.logprobs - scores.collision).detach()) / batch.lengths.clamp(min=1)
    return _sides(aligned).sum(0).exp()


def _check_divergence(divergence: str, losses: dict[str, PairLoss]) -> None:
    if divergence not in F_DIVERGENCES:
        raise InputError(f"f_divergence_type={divergence!r} is not valid: choose from {', '.join(F_DIVERGENCES)}.")
    unfit = [name for name, loss in losses.items() if not loss.any_divergence] if losses else ["sft"]
    if unfit and divergence != "reverse_kl":
        fit = ", ".join(name for name, loss in PAIR_LOSSES.items() if loss.any_divergence)
        raise InputError(
            f"f_divergence_type={divergence!r} does not apply to the {unfit[0]} loss. "
            f"Leave it out, or choose loss_type from {fit}."
        )


def _check_smoothing(smoothing: float, losses: dict[str, PairLoss]) -> None:
    setting = f"label_smoothing={smoothing}"
    if smoothing and all(loss.smoothing == "unused" for loss in losses.values()):
        fit = ", ".join(name for name, loss in PAIR_LOSSES.items() if loss.smoothing != "unused")
        raise InputError(f"{setting} is used by no loss in loss_type. Leave it out, or choose from {fit}.")
    for name, loss in losses.items():
        if loss.smoothing == "below half" and not 0 <= smoothing < 0.5:
            raise InputError(f"{setting} does not suit the {name} loss. Make it 0 or more, and below 0.5.")
        if loss.smoothing == "needed" and not 0 < smoothing < 1:
            raise InputError(f"{setting} does not suit the {name} loss. Make it above 0 and below 1, such as 0.001.")
