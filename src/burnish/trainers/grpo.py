"""Group relative policy optimization under TRL's name."""

from typing import Any, cast

from transformers import TrainingArguments

from burnish.algorithms.grpo import GRPO, GRPOSettings
from burnish.objectives import ClippedPolicyLoss
from burnish.objectives.advantages import Scale
from burnish.objectives.reductions import Reduction
from burnish.trainers.base import Optimizers
from burnish.trainers.grpo_config import GRPOConfig
from burnish.trainers.online import OnlineTrainer

_REDUCTIONS: dict[str, Reduction] = {"dapo": "generation", "grpo": "sequence", "dr_grpo": "constant"}


class GRPOTrainer(OnlineTrainer[GRPOConfig]):
    """Samples several completions of each prompt, and moves `model` towards those that `reward_funcs` prefer."""

    _config_class = GRPOConfig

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
        quantization_config: Any = None,
        peft_config: Any = None,
        tools: Any = None,
        rollout_func: Any = None,
        environment_factory: Any = None,
    ) -> None:
        self._configure(
            model,
            args,
            quantization_config=quantization_config,
            tools=tools,
            rollout_func=rollout_func,
            environment_factory=environment_factory,
        )
        self._use_rewards(reward_funcs, reward_processing_classes, self.args.reward_weights)
        self._load(
            model,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            processing_class=processing_class,
            callbacks=callbacks,
            optimizers=optimizers,
            peft_config=peft_config,
            dropout=False,
        )
        if self.args.beta:
            self._load_reference(None)

    def _algorithm(self) -> GRPO:
        args, collect = self.args, self._collector()
        loss = ClippedPolicyLoss(
            epsilon_low=args.epsilon,
            epsilon_high=args.epsilon if args.epsilon_high is None else args.epsilon_high,
            delta=args.delta,
            beta=args.beta,
            bias_correction=args.use_bias_correction_kl,
            temperature=collect.params.temperature,
        )
        settings = GRPOSettings(
            schedule=self._schedule(),
            loss=loss,
            reduction=_REDUCTIONS[args.loss_type],
            scale_rewards=cast(Scale, args.scale_rewards),
            mask_truncated_completions=args.mask_truncated_completions,
        )
        return GRPO(self._prompts, self.learner, collect, settings)
