"""The options that GRPO and RLOO share."""

from dataclasses import dataclass
from typing import Any, ClassVar

from burnish.configs.base import Condition, option
from burnish.configs.online import OnlineConfig
from burnish.configs.options import FINITE, NON_NEGATIVE, SWITCH, Ledger, honoured, list_of
from burnish.configs.reference import REFERENCE_LEDGER, ReferenceOptions


def scale_name(scale_rewards: Any) -> Any:
    """TRL also takes a bool for `scale_rewards`, which the command line hands over as a word."""
    return {"true": "group", "false": "none"}.get(str(scale_rewards).lower(), scale_rewards)


@dataclass
class PolicyConfig(ReferenceOptions, OnlineConfig):
    """`OnlineConfig` with rewards, a clipped ratio and a reference."""

    beta: float = option(0.0, "Weight of the KL divergence from the starting model. 0: no reference is kept.")
    epsilon: float = option(0.2, "How far the policy ratio may move from 1 before it is clipped.")
    epsilon_high: float | None = option(None, "The same, upwards. Unset: epsilon.")
    reward_weights: list[float] | None = option(None, "One weight for each reward function. Unset: all 1.")
    mask_truncated_completions: bool = option(False, "Do not train on completions that the length limit cut off.")

    _ledger: ClassVar[Ledger] = (
        OnlineConfig._ledger
        | REFERENCE_LEDGER
        | honoured("beta epsilon", NON_NEGATIVE)
        | honoured("epsilon_high", NON_NEGATIVE.or_none())
        | honoured("reward_weights", list_of(FINITE).or_none())
        | honoured("mask_truncated_completions", SWITCH)
    )

    @property
    def epsilon_bounds(self) -> tuple[float, float]:
        return self.epsilon, self.epsilon if self.epsilon_high is None else self.epsilon_high

    def _requirements(self) -> list[Condition]:
        return [*super()._requirements(), ("sync_ref_model", self.beta, "beta above 0")]

    def _tunings(self) -> list[Condition]:
        return [*super()._tunings(), self._sync_tunings]
