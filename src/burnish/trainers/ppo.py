"""Proximal policy optimization with a critic (arXiv:1707.06347), under the name that TRL had for it."""

from dataclasses import replace
from typing import Any, cast

from torch import nn
from transformers import TrainingArguments

from burnish.algorithms.controllers import Critic, KLPenalty
from burnish.algorithms.credit import Credit
from burnish.algorithms.grpo import GRPO
from burnish.algorithms.online import GenerationSettings
from burnish.chat import Chat
from burnish.chat.loading import name_of
from burnish.configs.ppo import PLACEHOLDER, PPOConfig
from burnish.errors import InputError
from burnish.learner import Learner
from burnish.objectives.policy_gradient import ValueLoss
from burnish.objectives.ratios import Estimator
from burnish.rollouts.rollouts import Rollouts, as_list
from burnish.sampling import SamplingParams
from burnish.trainers.loading import load_critic, load_reference, set_rewards
from burnish.trainers.method import Models
from burnish.trainers.online import OnlineMethod, make_rollouts
from burnish.trainers.optimizers import Optimizers
from burnish.trainers.trainer import Trainer
from burnish.training.split import Split


class PPOMethod(OnlineMethod[PPOConfig]):
    """GRPO's algorithm with GAE and TRL's batch arithmetic for PPO. `peft_config` is the critic's."""

    def __init__(self, args: PPOConfig, rollouts: Rollouts, ref_model: Any, value_model: Any, peft_config: Any) -> None:
        super().__init__(args, rollouts)
        self._ref_model, self._value_model, self._peft_config = ref_model, value_model, peft_config

    @property
    def given_models(self) -> dict[str, Any]:
        return {"reference": self._ref_model, "critic": self._value_model}

    def load(self, learner: Learner, split: Split) -> Models:
        if self.args.kl_coef:
            load_reference(learner, self.args, self._ref_model)
        critic = load_critic(self._value_model, learner, split, self.args, self._peft_config)
        self._ref_model = self._value_model = None  # the learners may hold copies
        return Models(learner, critic)

    def algorithm(self, split: Split, models: Models) -> GRPO:
        args = self.args
        assert models.critic is not None
        value_loss = ValueLoss(args.cliprange_value, args.vf_coef)
        return GRPO(
            setup=self.setup(split, models.learner),
            loss=args.make_loss(),
            reduction="token",
            credit=Credit(
                estimator="gae",
                gamma=args.gamma,
                lambd=args.lam,
                missing_eos_penalty=args.missing_eos_penalty or 0.0,
                whiten_rewards=bool(args.whiten_rewards),
            ),
            critic=Critic(models.critic, value_loss, "token", args.max_grad_norm or None),
            kl_penalty=KLPenalty(args.kl_coef, cast(Estimator, args.kl_estimator)) if args.kl_coef else None,
        )

    def sampling_params(self, chat: Chat, learner: Learner) -> SamplingParams:
        params, stop = super().sampling_params(chat, learner), self.args.stop_token_id
        if stop is None:
            return params
        if stop >= learner.policy.vocab_size:
            raise InputError(f"stop_token_id={stop} is not among the model's {learner.policy.vocab_size} tokens.")
        return replace(params, stop_tokens=params.stop_tokens | {stop})

    def _training_generation(self, max_staleness: int) -> GenerationSettings:
        args = self.args
        assert args.generation_batch_size
        return replace(
            super()._training_generation(max_staleness),
            batch_size=args.generation_batch_size // args.num_mini_batches,
            accumulation_steps=1,
            steps_per_generation=args.num_mini_batches,
            num_iterations=args.num_ppo_epochs,
        )


class PPOTrainer(Trainer[PPOConfig]):
    """Moves `model` towards tokens that earn more than `value_model` expected, and trains that critic alongside."""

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
        args = self._config(PPOConfig, model, args, data_collator=data_collator)
        model = _given_or_named(args, "model", model, "sft_model_path")
        reward_model = _given_or_named(args, "reward_model", reward_model, "reward_model_path")
        value_model = _given_or_named(args, "value_model", value_model, "critic_model_name_or_path")
        if model is None:
            raise InputError("model is missing. Give a causal language model, or its name.")
        if ref_model is not None and not args.kl_coef:
            raise InputError("ref_model is unused while kl_coef is 0. Leave it out, or raise kl_coef.")
        if isinstance(value_model, nn.Module) and value_model is reward_model:
            raise InputError("value_model is reward_model, so training would change the rewards. Give it a copy.")
        rollouts = make_rollouts(self, args, tools, environment_factory, rollout_func)
        if reward_model is not None:
            if reward_funcs is None and reward_processing_classes is None and not name_of(reward_model):
                reward_processing_classes = processing_class  # it has no folder to find its own tokenizer in
            reward_funcs = [*as_list(reward_funcs), reward_model]
        set_rewards(rollouts, args, reward_funcs, reward_processing_classes)
        method = PPOMethod(args, rollouts, ref_model, value_model, peft_config)
        super().__init__(
            model, method, train_dataset, eval_dataset, processing_class, callbacks, optimizers, peft_config
        )

    @property
    def value_model(self) -> Any:
        return self._models.trained["critic"].model


def _given_or_named(args: PPOConfig, argument: str, given: Any, option: str) -> Any:
    """A model as given, or else as the config names it. TRL's script sets both, loading one from the other."""
    path = getattr(args, option)
    if path in (None, PLACEHOLDER):
        return given
    if given is not None and not isinstance(given, nn.Module) and name_of(given) != path:
        raise InputError(f"{argument} is {name_of(given)} and {option} is {path}. Give only one.")
    return path if given is None else given
