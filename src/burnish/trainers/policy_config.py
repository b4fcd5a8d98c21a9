"""The options that GRPO and RLOO share."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from burnish.errors import InputError
from burnish.notices import warn_once
from burnish.trainers.config import option
from burnish.trainers.ledger import FINITE, NON_NEGATIVE, SWITCH, Ledger, honoured, is_default, list_of
from burnish.trainers.online_config import OnlineConfig
from burnish.trainers.reference_config import REFERENCE_LEDGER, ReferenceOptions

Condition = tuple[str, object, str]
"""Options separated by spaces, whether they are read, and what they need if they are not."""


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

    def validate(self) -> None:
        super().validate()
        for name, needs in self._unread(self._requirements()):
            raise InputError(f"{name} has no effect without {needs}. Set that, or leave {name} out.")
        for name, needs in self._unread(self._tunings()):
            warn_once(f"{name} has no effect without {needs}.")

    @property
    def _clip_range(self) -> tuple[float, float]:
        return self.epsilon, self.epsilon if self.epsilon_high is None else self.epsilon_high

    def _requirements(self) -> list[Condition]:
        """Options that are refused when they are set and not read."""
        return [("sync_ref_model", self.beta, "beta above 0")]

    def _tunings(self) -> list[Condition]:
        """Options that only get a warning then, since TRL's recipes carry them along unused."""
        return [("ref_model_mixup_alpha ref_model_sync_steps", self.sync_ref_model, "sync_ref_model")]

    def _unread(self, conditions: list[Condition]) -> Iterator[tuple[str, str]]:
        for names, is_read, needs in conditions:
            for name in names.split():
                if not is_read and not is_default(self.__dataclass_fields__[name], getattr(self, name)):
                    yield name, needs
