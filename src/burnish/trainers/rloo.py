"""REINFORCE leave-one-out (arXiv:2402.14740) under TRL's name: a whole completion is one action."""

from typing import Any

from transformers import TrainingArguments

from burnish.algorithms.controllers import KLPenalty
from burnish.algorithms.credit import Credit
from burnish.algorithms.grpo import GRPO, GRPOComponents, GRPOSettings
from burnish.configs.rloo import RLOOConfig
from burnish.trainers.base import Optimizers
from burnish.trainers.online import OnlineTrainer


class RLOOTrainer(OnlineTrainer[RLOOConfig]):
    """Moves `model` towards the completions that `reward_funcs` prefer to the others of the same prompt."""

    _config_class = RLOOConfig

    def __init__(
        self,
        model: Any,
        reward_funcs: Any,
        args: RLOOConfig | TrainingArguments | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        callbacks: list[Any] | None = None,
        optimizers: Optimizers = (None, None),
        quantization_config: Any = None,
        peft_config: Any = None,
        *,
        tools: Any = None,
        rollout_func: Any = None,
        environment_factory: Any = None,
    ) -> None:
        self._configure(model, args, quantization_config=quantization_config)
        self._use_episodes(tools, environment_factory, rollout_func)
        self._use_rewards(reward_funcs, reward_processing_classes, self.args.reward_weights)
        self._load(model, train_dataset, eval_dataset, processing_class, callbacks, optimizers, peft_config)
        if self.args.beta:
            self._load_reference(None)

    def _algorithm(self) -> GRPO:
        args, collect = self.args, self._collector()
        bounds = args.reward_clip_range
        settings = GRPOSettings(
            schedule=self._schedule(),
            loss=args.make_loss(),
            reduction="sequence",
            credit=Credit(
                estimator="rloo",
                scale="batch" if args.normalize_advantages else "none",
                reward_range=(bounds[0], bounds[1]) if bounds else None,
            ),
            mask_truncated_completions=args.mask_truncated_completions,
        )
        pieces = GRPOComponents(kl_penalty=KLPenalty(args.beta) if args.beta else None)
        return GRPO(self._prompts, self.learner, collect, settings, pieces)
