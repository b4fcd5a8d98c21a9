"""Proximal policy optimization with a critic (arXiv:1707.06347), under the name that TRL had for it."""

from dataclasses import replace
from typing import Any, cast

from torch import nn
from transformers import TrainingArguments

from burnish.algorithms.controllers import KLPenalty
from burnish.algorithms.credit import Credit
from burnish.algorithms.grpo import GRPO, GRPOComponents, GRPOSettings
from burnish.algorithms.online import GenerationSettings
from burnish.configs.ppo import PLACEHOLDER, PPOConfig
from burnish.errors import InputError
from burnish.objectives.kl import Estimator
from burnish.objectives.policy_gradient import ValueLoss
from burnish.rollouts.collector import Collector
from burnish.trainers.base import Optimizers
from burnish.trainers.critic import CriticTrainer
from burnish.trainers.loading import model_name


class PPOTrainer(CriticTrainer[PPOConfig]):
    """Moves `model` towards tokens that earn more than `value_model` expected, and trains that critic alongside."""

    _config_class = PPOConfig

    def __init__(
        self,
        args: PPOConfig | TrainingArguments | None = None,
        processing_class: Any = None,
        model: Any = None,
        ref_model: Any = None,
        reward_model: Any = None,
        train_dataset: Any = None,
        value_model: Any = None,
        data_collator: Any = None,
        eval_dataset: Any = None,
        optimizers: Optimizers = (None, None),
        callbacks: list[Any] | None = None,
        peft_config: Any = None,
        *,
        reward_funcs: Any = None,
        reward_processing_classes: Any = None,
        tools: Any = None,
        rollout_func: Any = None,
        environment_factory: Any = None,
    ) -> None:
        self._configure(model, args, data_collator=data_collator)
        model = self._either("model", model, "sft_model_path")
        reward_model = self._either("reward_model", reward_model, "reward_model_path")
        value_model = self._either("value_model", value_model, "critic_model_name_or_path")
        if model is None:
            raise InputError("model is missing. Give a causal language model, or its name.")
        if ref_model is not None and not self.args.kl_coef:
            raise InputError("ref_model is unused while kl_coef is 0. Leave it out, or raise kl_coef.")
        if isinstance(value_model, nn.Module) and value_model is reward_model:
            raise InputError("value_model is reward_model, so training would change the rewards. Give it a copy.")
        self._use_episodes(tools, environment_factory, rollout_func)
        if reward_model is not None:
            if reward_funcs is None and reward_processing_classes is None and not model_name(reward_model):
                reward_processing_classes = processing_class  # it has no folder to find its own tokenizer in
            given = list(reward_funcs) if isinstance(reward_funcs, list | tuple) else [reward_funcs]
            reward_funcs = [*(func for func in given if func is not None), reward_model]
        self._use_rewards(reward_funcs, reward_processing_classes, self.args.reward_weights)
        self._load(model, train_dataset, eval_dataset, processing_class, callbacks, optimizers, peft_config)
        if self.args.kl_coef:
            self._load_reference(ref_model)
        self._load_critic(value_model, peft_config)

    @property
    def value_model(self) -> Any:
        assert self._critic is not None
        return self._critic.learner.model

    def _either(self, argument: str, given: Any, option: str) -> Any:
        """A model as given, or else as the config names it. TRL's script sets both, loading one from the other."""
        path = getattr(self.args, option)
        if path in (None, PLACEHOLDER):
            return given
        if given is not None and not isinstance(given, nn.Module) and model_name(given) != path:
            raise InputError(f"{argument} is {model_name(given)} and {option} is {path}. Give only one.")
        return path if given is None else given

    def _collector(self, weights: str = "policy") -> Collector:
        collect, stop = super()._collector(weights), self.args.stop_token_id
        if stop is None:
            return collect
        if stop >= self.learner.policy.vocab_size:
            raise InputError(f"stop_token_id={stop} is not among the model's {self.learner.policy.vocab_size} tokens.")
        return replace(collect, params=replace(collect.params, stop_tokens=collect.params.stop_tokens | {stop}))

    def _training_schedule(self) -> GenerationSettings:
        args = self.args
        assert args.generation_batch_size
        return replace(
            super()._training_schedule(),
            batch_size=args.generation_batch_size // args.num_mini_batches,
            accumulation_steps=1,
            steps_per_generation=args.num_mini_batches,
            num_iterations=args.num_ppo_epochs,
        )

    def _algorithm(self) -> GRPO:
        args, collect = self.args, self._collector()
        credit = Credit(
            estimator="gae",
            gamma=args.gamma,
            lambd=args.lam,
            missing_eos_penalty=args.missing_eos_penalty or 0.0,
            whiten_rewards=bool(args.whiten_rewards),
        )
        settings = GRPOSettings(schedule=self._schedule(), loss=args.make_loss(), reduction="token", credit=credit)
        value_loss = ValueLoss(args.cliprange_value, args.vf_coef)
        pieces = GRPOComponents(
            critic=self._critic if self._split.held_out else self._ready_critic(value_loss, "token"),
            kl_penalty=KLPenalty(args.kl_coef, cast(Estimator, args.kl_estimator)) if args.kl_coef else None,
        )
        return GRPO(self._prompts, self.learner, collect, settings, pieces)
