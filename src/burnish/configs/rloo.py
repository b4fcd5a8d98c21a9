"""The options of REINFORCE with a leave-one-out baseline."""

from dataclasses import dataclass
from typing import ClassVar

from burnish.configs.base import option
from burnish.configs.importance_sampling import MismatchConfig
from burnish.configs.options import SWITCH, Ledger, Values, honoured
from burnish.configs.policy import PolicyConfig
from burnish.objectives.policy_gradient import PolicyLoss
from burnish.objectives.surrogates import Clip


def _is_range(value: object) -> bool:
    if not isinstance(value, list | tuple) or not all(isinstance(end, int | float) for end in value):
        return False
    return len(value) == 2 and value[0] < value[1]


@dataclass
class RLOOConfig(MismatchConfig, PolicyConfig):
    """Options for `RLOOTrainer`, with the names and defaults of TRL's."""

    num_generations: int = option(2, "Completions sampled for each prompt.")
    beta: float = option(0.05, "The price of KL from the starting model, taken from the reward. 0: no reference.")
    normalize_advantages: bool = option(False, "Divide advantages by their deviation over the generation batch.")
    reward_clip_range: list[float] | None = option(None, "The lowest and highest reward that counts.")

    _ledger: ClassVar[Ledger] = (
        MismatchConfig._ledger
        | PolicyConfig._ledger
        | honoured("normalize_advantages", SWITCH)
        | honoured("reward_clip_range", Values(_is_range, "two numbers, the lower first").or_none())
    )

    def _uncorrected_loss(self) -> PolicyLoss:
        return PolicyLoss(
            Clip(*self.epsilon_bounds), level="product", temperature=self.sampling_options()["temperature"]
        )
