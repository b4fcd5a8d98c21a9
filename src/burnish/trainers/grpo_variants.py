"""TRL's names for three choices of GRPO's pieces. They only set defaults, and every option of `GRPOConfig` remains."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from transformers import TrainingArguments

from burnish.notices import warn_once
from burnish.trainers.base import Optimizers
from burnish.trainers.config import option
from burnish.trainers.grpo import GRPOTrainer
from burnish.trainers.grpo_config import GRPOConfig
from burnish.trainers.ledger import Ledger, refused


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


class DPPOTrainer(GRPOTrainer):
    """GRPO with a trust region on the distribution in place of the clipped ratio (arXiv:2602.04879)."""

    _config_class = DPPOConfig

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: GRPOConfig | TrainingArguments | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        callbacks: list[Any] | None = None,
        optimizers: Optimizers = (None, None),
        peft_config: Any = None,
        tools: Any = None,
        rollout_func: Any = None,
        environment_factory: Any = None,
    ) -> None:
        given = (model, reward_funcs, args, train_dataset, eval_dataset, processing_class, reward_processing_classes)
        super().__init__(*given, callbacks, optimizers, None, peft_config, tools, rollout_func, environment_factory)


class GFPOTrainer(GRPOTrainer):
    """GRPO on the few completions of each group that `group_filter_func` scores highest (arXiv:2508.09726)."""

    _config_class = GFPOConfig

    def __init__(
        self,
        model: Any,
        reward_funcs: Any,
        args: GRPOConfig | TrainingArguments | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        group_filter_func: Callable[..., Any] | None = None,
        callbacks: list[Any] | None = None,
        optimizers: Optimizers = (None, None),
        peft_config: Any = None,
        *,
        tools: Any = None,
        rollout_func: Any = None,
        environment_factory: Any = None,
    ) -> None:
        self._group_filter_func = group_filter_func
        given = (model, reward_funcs, args, train_dataset, eval_dataset, processing_class, reward_processing_classes)
        super().__init__(*given, callbacks, optimizers, None, peft_config, tools, rollout_func, environment_factory)


class GRPOWithReplayBufferTrainer(GRPOTrainer):
    """GRPO that replaces flat groups with informative earlier ones. `kwargs` are `GRPOTrainer`'s other arguments."""

    _config_class = GRPOWithReplayBufferConfig

    def __init__(self, args: GRPOConfig | TrainingArguments | None = None, **kwargs: Any) -> None:
        super().__init__(args=args, **kwargs)
