"""TRL's names for three choices of GRPO's pieces. They only set defaults, and every option of `GRPOConfig` remains."""

from dataclasses import dataclass
from typing import Any, ClassVar

from burnish.configs.base import option
from burnish.configs.grpo import GRPOConfig
from burnish.configs.options import Ledger, refused
from burnish.runtime.logs import warn_once


def _default(name: str, value: Any) -> Any:
    return option(value, GRPOConfig.__dataclass_fields__[name].metadata["help"])


@dataclass
class DPPOConfig(GRPOConfig):
    """Options for `DPPOTrainer`, with the defaults of TRL 1.8."""

    policy_loss_type: str | None = option("dppo", "The policy term: dppo.")
    epsilon: float = option(0.15, "The divergence from the sampler at which a falling token is left alone.")
    epsilon_high: float | None = option(0.15, "The same for a rising token.")
    clip_ratio_c: float | None = option(20.0, "The cap on the ratio to the sampler.")
    use_bias_correction_kl: bool = _default("use_bias_correction_kl", False)
    max_completion_length: int | None = _default("max_completion_length", 256)

    _ledger: ClassVar[Ledger] = GRPOConfig._ledger | refused(
        "policy_loss_type", 'Set it to "dppo", or use GRPOTrainer.', unless=lambda value: value == "dppo"
    )


@dataclass
class GFPOConfig(GRPOConfig):
    """Options for `GFPOTrainer`, with the defaults of TRL 1.7."""

    use_bias_correction_kl: bool = _default("use_bias_correction_kl", False)
    max_completion_length: int | None = _default("max_completion_length", 256)

    def validate(self) -> None:
        super().validate()
        if self.num_remains_in_group is None:
            warn_once("num_remains_in_group is unset, so nothing is filtered: this is plain GRPO.")


@dataclass
class GRPOWithReplayBufferConfig(GRPOConfig):
    """Options for `GRPOWithReplayBufferTrainer`."""

    replay_buffer_size: int = _default("replay_buffer_size", 64)

    def validate(self) -> None:
        super().validate()
        if not self.replay_buffer_size:
            warn_once("replay_buffer_size is 0, so nothing is replayed: this is plain GRPO.")
