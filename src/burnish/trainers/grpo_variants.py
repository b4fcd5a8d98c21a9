"""TRL's names for three choices of GRPO's pieces. They only set defaults, and every option of `GRPOConfig` remains."""

from collections.abc import Callable
from typing import Any

from transformers import TrainingArguments

from burnish.configs.grpo import DPPOConfig, GFPOConfig, GRPOConfig, GRPOWithReplayBufferConfig
from burnish.trainers.grpo import GRPOTrainer
from burnish.trainers.optimizers import Optimizers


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
