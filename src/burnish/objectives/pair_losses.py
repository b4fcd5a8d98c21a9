"""The published preference losses, each as a function from P pairs of completions to their [P] losses."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, relu

_MAX_EXPONENT = 80.0  # fp32 overflows at 88


def _power(logratios: Tensor, a: float) -> Tensor:
    if abs(a - 1) < 1e-6:
        return logratios
    return torch.expm1(((a - 1) * logratios).clamp(max=_MAX_EXPONENT)) / (a - 1)


# The derivative f' of each divergence (arXiv:2309.16240), from the log-ratio and the coefficient of the last.
F_DIVERGENCES: dict[str, Callable[[Tensor, float], Tensor]] = {
    "reverse_kl": lambda h, _: h,
    "forward_kl": lambda h, _: _power(h, 0),
    "js_divergence": lambda h, _: math.log(2) + logsigmoid(h),
    "alpha_divergence": _power,
}


@dataclass(frozen=True)
class Pairs:
    """What the losses read of P pairs. Each tensor is [2, P]: the chosen sides, then the rejected ones."""

    logratios: Tensor  # of the model to the reference
    reference: Tensor  # logprobs
    scores: Tensor  # f'(logratios)
    lengths: Tensor
    peers: list[int]  # the sizes of the consecutive groups of pairs that are compared as distributions
    beta: float
    smoothing: float = 0.0
    tau: float = 1.0

    @property
    def margin(self) -> Tensor:
        return self.beta * (self.scores[0] - self.scores[1])

    @property
    def gap_per_token(self) -> Tensor:
        chosen, rejected = self.scores / self.lengths.clamp(min=1)
        return chosen - rejected

    @property
    def logprobs(self) -> Tensor:
        return self.reference + self.logratios

    @property
    def rewards(self) -> Tensor:
        return self.beta * self.logratios

    def sorted(self, values: Tensor) -> Tensor:
        """[P] -> [P], ascending among peers."""
        return torch.cat([group.sort().values for group in values.split(self.peers)])


def sigmoid(p: Pairs) -> Tensor:
    """The loss of DPO (arXiv:2305.18290, eq. 7)."""
    return -logsigmoid(p.margin)


def sigmoid_norm(p: Pairs) -> Tensor:
    """arXiv:2411.15124."""
    return -logsigmoid(p.beta * p.gap_per_token)


def hinge(p: Pairs) -> Tensor:
    """arXiv:2309.06657."""
    return relu(1 - p.margin)


def ipo(p: Pairs) -> Tensor:
    """arXiv:2310.12036, with each score divided by its length."""
    return (p.gap_per_token - 0.5 / p.beta).square()


def robust(p: Pairs) -> Tensor:
    """arXiv:2403.00409."""
    return (p.smoothing * logsigmoid(-p.margin) - (1 - p.smoothing) * logsigmoid(p.margin)) / (1 - 2 * p.smoothing)


def udpo(p: Pairs) -> Tensor:
    """arXiv:2607.03248."""
    if not (odds := p.smoothing / (1 - p.smoothing)):
        return sigmoid(p)
    scale = (1 + math.sqrt(odds)) / (1 - math.sqrt(odds))
    return -scale * torch.logaddexp(logsigmoid(p.margin), math.log(odds) + logsigmoid(-p.margin))


def exo_pair(p: Pairs) -> Tensor:
    """arXiv:2402.00856: the KL divergence from the model's preference to the smoothed label."""
    right, wrong = logsigmoid(p.margin), logsigmoid(-p.margin)
    return right.exp() * (right - math.log1p(-p.smoothing)) + wrong.exp() * (wrong - math.log(p.smoothing))


def discopop(p: Pairs) -> Tensor:
    """arXiv:2406.08414. The gate joins the exponent, since far below 0 the two factors would be 0 and inf."""
    gate = p.margin / p.tau
    return -torch.sigmoid(-gate) * logsigmoid(p.margin) + (logsigmoid(gate) - p.margin).exp()


def nca_pair(p: Pairs) -> Tensor:
    """arXiv:2402.05369."""
    return -logsigmoid(p.rewards[0]) - logsigmoid(-p.rewards).mean(0)


def bco_pair(p: Pairs) -> Tensor:
    """arXiv:2404.04656, without a running shift of the rewards."""
    return -logsigmoid(p.rewards[0]) - logsigmoid(-p.rewards[1])


def sppo_hard(p: Pairs) -> Tensor:
    """arXiv:2405.00675."""
    return (p.logratios[0] - 0.5 / p.beta).square() + (p.logratios[1] + 0.5 / p.beta).square()


def apo_zero(p: Pairs) -> Tensor:
    """arXiv:2408.06266."""
    return torch.sigmoid(-p.rewards[0]) + torch.sigmoid(p.rewards[1])


def apo_down(p: Pairs) -> Tensor:
    """arXiv:2408.06266."""
    return torch.sigmoid(p.rewards[0]) + torch.sigmoid(p.rewards[1] - p.rewards[0])


def aot(p: Pairs) -> Tensor:
    """arXiv:2406.05882: the model's margins against the reference's, quantile by quantile."""
    reference = p.reference[0] - p.reference[1]
    return smoothed(p, p.sorted(reference + p.logratios[0] - p.logratios[1]) - p.sorted(reference))


def aot_unpaired(p: Pairs) -> Tensor:
    """arXiv:2406.05882: the chosen sides against the rejected ones, quantile by quantile."""
    return smoothed(p, p.sorted(p.logratios[0]) - p.sorted(p.logratios[1]))


def smoothed(p: Pairs, gaps: Tensor) -> Tensor:
    """[P] -> [P], the cross-entropy of sigmoid(beta * gaps) with a label that is wrong by the chance `smoothing`."""
    return -(1 - p.smoothing) * logsigmoid(p.beta * gaps) - p.smoothing * logsigmoid(-p.beta * gaps)


@dataclass(frozen=True)
class PairLoss:
    """A loss with the options that it can be combined with."""

    cost: Callable[[Pairs], Tensor]  # -> [P]
    any_divergence: bool = False  # whether it reads `scores`
    smoothing: Literal["unused", "optional", "below half", "needed"] = "unused"
    compares_peers: bool = False


PAIR_LOSSES = {
    loss.cost.__name__: loss
    for loss in (
        *(PairLoss(cost, any_divergence=True) for cost in (sigmoid, sigmoid_norm, hinge, ipo, discopop)),
        *(PairLoss(cost, any_divergence=True, smoothing="below half") for cost in (robust, udpo)),
        PairLoss(exo_pair, any_divergence=True, smoothing="needed"),
        *map(PairLoss, (nca_pair, bco_pair, sppo_hard, apo_zero, apo_down)),
        *(PairLoss(cost, smoothing="optional", compares_peers=True) for cost in (aot, aot_unpaired)),
    )
}
