"""Tinker's losses: plain sums over tokens, which the client has weighed as it likes. Nothing is normalised."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from burnish.errors import InputError
from burnish.objectives.loss import Batch, Head, Scores
from burnish.objectives.metrics import Metrics
from burnish.objectives.ratios import Samples, Surrogate
from burnish.objectives.surrogates import Cispo, Clip, ImportanceSampling

_TARGETS = Head()


@dataclass(frozen=True)
class Likelihood:
    """-sum(weights * logprobs), of the candidates where the head scores any."""

    head: Head = _TARGETS
    columns: ClassVar = ("weights",)

    def __call__(self, scores: Scores, batch: Batch) -> tuple[Tensor, Metrics]:
        logprobs = scores.logprobs if scores.candidate_logprobs is None else scores.candidate_logprobs
        weights = batch["weights"]
        return -(weights * logprobs.where(weights != 0, 0)).sum(), {}


@dataclass(frozen=True)
class SummedSurrogate:
    """A policy term whose ratios start from the column `logprobs`, the sampler's."""

    surrogate: Surrogate
    head: Head = _TARGETS
    columns: ClassVar = ("logprobs", "advantages")

    def __call__(self, scores: Scores, batch: Batch) -> tuple[Tensor, Metrics]:
        advantages = batch["advantages"]
        losses, _ = self.surrogate(Samples(scores, batch, batch["logprobs"], advantages, advantages != 0, "token"))
        return losses.sum(), {}


@dataclass(frozen=True)
class Dro:
    """REINFORCE with a quadratic pull to the sampler's logprobs (arXiv:2405.19107), also where the advantage is 0."""

    beta: float
    head: Head = _TARGETS
    columns: ClassVar = ("logprobs", "advantages")

    def __call__(self, scores: Scores, batch: Batch) -> tuple[Tensor, Metrics]:
        drift = scores.logprobs - batch["logprobs"]
        return (self.beta / 2 * drift.square() - scores.logprobs * batch["advantages"]).sum(), {}


TokenSum = Likelihood | SummedSurrogate | Dro
_LOW, _HIGH = "clip_low_threshold", "clip_high_threshold"  # bounds of the ratio itself
_LOSSES: dict[str, tuple[Callable[..., TokenSum], dict[str, float]]] = {
    "cross_entropy": (Likelihood, {}),
    "importance_sampling": (lambda: SummedSurrogate(ImportanceSampling()), {}),
    "ppo": (lambda low, high: SummedSurrogate(Clip(low=1 - low, high=high - 1)), {_LOW: 0.8, _HIGH: 1.2}),
    "cispo": (lambda low, high: SummedSurrogate(Cispo(floor=low, cap=high)), {_LOW: 0.0, _HIGH: 4.0}),
    # Tinker publishes no formula for this name. Ours is REINFORCE with truncated importance weights (arXiv:1802.01561).
    "stable_reinforce": (lambda high: SummedSurrogate(Cispo(cap=high)), {_HIGH: 2.0}),
    "dro": (Dro, {"beta": 0.05}),
}


def token_sum(name: str, config: Mapping[str, float]) -> TokenSum:
    if name not in _LOSSES:
        raise InputError(
            f"The loss {name!r} is not supported. Use one of {', '.join(_LOSSES)}, or forward_backward_custom."
        )
    build, defaults = _LOSSES[name]
    for key, value in config.items():
        if key not in defaults:
            raise InputError(f"{name} has no setting {key!r}. It takes {' and '.join(defaults) or 'none'}.")
        if not (isinstance(value, int | float) and 0 <= value < math.inf):
            raise InputError(f"{key}={value!r} is out of range: give a finite number that is not negative.")
    settings = defaults | dict(config)
    if settings.get(_LOW, 0) > settings.get(_HIGH, 0):
        raise InputError(f"{_LOW} is above {_HIGH}. They bound the ratio itself, as 0.8 and 1.2 do.")
    return build(*settings.values())
