"""Group relative policy optimization under TRL's name."""

from typing import Any, cast

from transformers import TrainingArguments

from burnish.algorithms.grpo import GRPO, GRPOSettings
from burnish.data import Effort, Examples, encode_prompts
from burnish.errors import InputError
from burnish.objectives.advantages import Scale
from burnish.rollouts.rewards import Rewards
from burnish.sampling import Sampler, SamplingParams
from burnish.trainers.base import BaseTrainer, Optimizers
from burnish.trainers.grpo_config import GRPOConfig
from burnish.trainers.loading import load_reference


class GRPOTrainer(BaseTrainer[GRPOConfig]):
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
            reward_processing_classes=reward_processing_classes,
            quantization_config=quantization_config,
            tools=tools,
            rollout_func=rollout_func,
            environment_factory=environment_factory,
        )
        if reward_funcs is None:
            raise InputError("reward_funcs is missing. Give a function that scores completions, or a list of them.")
        self._rewards = Rewards(reward_funcs, self.args.reward_weights)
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
            load_reference(self.learner, None, self.args)
        self._sampler = Sampler(self.learner.policy, seed=self.args.seed)

    def _encode(self, effort: Effort) -> Examples:
        self._prompts = encode_prompts(self._rows, self.chat, effort)
        self._rewards.check(self._prompts.columns)
        return self._prompts.examples

    def _algorithm(self) -> GRPO:
        args = self.args
        assert args.steps_per_generation is not None
        self._rewards.trainer_state = self.state
        settings = GRPOSettings(
            sampling=SamplingParams(**args._sampling(), stop_tokens=self.chat.stop_tokens),
            num_generations=args.num_generations,
            batch_size=args.per_device_train_batch_size,
            accumulation_steps=args.gradient_accumulation_steps,
            steps_per_generation=args.steps_per_generation,
            num_iterations=args.num_iterations,
            loss_type=args.loss_type,
            beta=args.beta,
            epsilon=args.epsilon,
            epsilon_high=args.epsilon_high,
            delta=args.delta,
            use_bias_correction_kl=args.use_bias_correction_kl,
            scale_rewards=cast(Scale, args.scale_rewards),
            mask_truncated_completions=args.mask_truncated_completions,
            shuffle=bool(args.shuffle_dataset) and args.train_sampling_strategy == "random",
            seed=args._order_seed,
        )
        return GRPO(self._prompts, self.chat, self.learner, self._sampler, self._rewards, settings)
