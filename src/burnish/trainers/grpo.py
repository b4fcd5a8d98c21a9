"""Group relative policy optimization (arXiv:2402.03300), its variants and its asynchronous form, and RLOO."""

from collections.abc import Callable
from typing import Any, cast

from transformers import TrainingArguments

from burnish.algorithms.controllers import Critic, EntropyController, KLPenalty
from burnish.algorithms.credit import Credit
from burnish.algorithms.grpo import GRPO
from burnish.algorithms.selection import MEASURES, DynamicSampling, GroupFilter, ReplayBuffer, users_measure
from burnish.configs.async_grpo import AsyncGRPOConfig
from burnish.configs.grpo import DPPOConfig, GFPOConfig, GRPOConfig, GRPOWithReplayBufferConfig, RLOOConfig
from burnish.errors import InputError
from burnish.learner import Learner
from burnish.objectives.policy_gradient import ValueLoss
from burnish.objectives.ratios import Estimator
from burnish.rollouts.rollouts import Rollouts
from burnish.trainers.loading import load_critic, set_rewards
from burnish.trainers.method import Models
from burnish.trainers.online import OnlineMethod, make_rollouts
from burnish.trainers.optimizers import Optimizers
from burnish.trainers.trainer import Trainer
from burnish.training.split import Split


class GRPOMethod(OnlineMethod[GRPOConfig]):
    """Chooses the algorithm's loss, advantages and other components by the options. `peft_config` is a critic's."""

    def __init__(
        self,
        args: GRPOConfig,
        rollouts: Rollouts,
        peft_config: Any = None,
        group_filter_func: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__(args, rollouts)
        self._peft_config, self._group_filter_func = peft_config, group_filter_func
        self._group_filter()  # a mistake in it shows before the model is loaded

    def load(self, learner: Learner, split: Split) -> Models:
        args, models = self.args, super().load(learner, split)
        if args.advantage_estimator != "gae":
            return models
        return Models(learner, load_critic(args.critic_model_name_or_path, learner, split, args, self._peft_config))

    def algorithm(self, split: Split, models: Models) -> GRPO:
        args = self.args
        if (args.advantage_estimator == "gae") != (models.critic is not None):
            raise InputError("advantage_estimator decides whether there is a critic. Set it before making a trainer.")
        critic = None
        if models.critic:
            critic = Critic(models.critic, ValueLoss(args.value_clip), "sequence", args.max_grad_norm or None)
        trains = not split.held_out  # evaluation has nothing that chooses among samples, or steers itself
        return GRPO(
            setup=self.setup(split, models.learner),
            loss=args.make_loss(),
            reduction=args.make_reduction(),
            credit=args.make_credit(),
            mask_truncated_completions=args.mask_truncated_completions,
            mask_flat_groups=args.zero_variance_filter,
            group_filter=self._group_filter() if trains else None,
            dynamic_sampling=_dynamic_sampling(args) if trains and args.dynamic_sampling_type else None,
            kl_penalty=_kl_penalty(args, may_adapt=trains) if args.use_kl_in_reward else None,
            critic=critic,
            replay=ReplayBuffer(args.replay_buffer_size) if trains and args.replay_buffer_size else None,
            entropy=_entropy_controller(args) if trains and args.use_adaptive_entropy else None,
        )

    def _group_filter(self) -> GroupFilter | None:
        function, name, num_kept = self._group_filter_func, self.args.group_filter, self.args.num_remains_in_group
        if function is not None and not (callable(function) and num_kept and name is None):
            raise InputError("group_filter_func must be a function, with num_remains_in_group set and no group_filter.")
        if num_kept is None:
            return None
        if function is not None:
            return GroupFilter(users_measure(function), num_kept)
        if name is None:
            raise InputError(
                f"num_remains_in_group needs a filter. Set group_filter to {' or '.join(MEASURES)}, or give "
                "GFPOTrainer a group_filter_func."
            )
        return GroupFilter(MEASURES[name], num_kept)


class GRPOTrainer(Trainer[GRPOConfig]):
    """Samples several completions of each prompt, and moves `model` towards those that `reward_funcs` prefer."""

    _config_class = GRPOConfig
    _group_filter_func: Callable[..., Any] | None = None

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
        args = self._config(self._config_class, model, args)
        rollouts = make_rollouts(self, args, tools, environment_factory, rollout_func)
        method = GRPOMethod(args, rollouts, peft_config, self._group_filter_func)
        method.name = self._config_class.__name__.removesuffix("Config")
        set_rewards(rollouts, args, reward_funcs, reward_processing_classes)
        super().__init__(
            model,
            method,
            train_dataset,
            eval_dataset,
            processing_class,
            callbacks,
            optimizers,
            peft_config,
            quantization_config=quantization_config,
        )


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


class AsyncGRPOMethod(OnlineMethod[AsyncGRPOConfig]):
    """GRPO with a loss for stale samples, which is a mean over the tokens of the groups that are not flat."""

    @property
    def num_server_logprobs(self) -> int:
        return self.args.make_loss().surrogate.num_candidates

    def algorithm(self, split: Split, models: Models) -> GRPO:
        return GRPO(
            setup=self.setup(split, models.learner),
            loss=self.args.make_loss(),
            reduction="token",
            credit=Credit(population_deviation=True),
            mask_flat_groups=True,
        )


class AsyncGRPOTrainer(Trainer[AsyncGRPOConfig]):
    """GRPO in which vLLM servers sample up to `max_staleness` steps ahead of training."""

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: AsyncGRPOConfig | TrainingArguments | None = None,
        train_dataset: Any = None,
        processing_class: Any = None,
        callbacks: list[Any] | None = None,
        optimizers: Optimizers = (None, None),
        peft_config: Any = None,
        tools: Any = None,
        environment_factory: Any = None,
        *,
        eval_dataset: Any = None,
        rollout_func: Any = None,
    ) -> None:
        args = self._config(AsyncGRPOConfig, model, args)
        rollouts = make_rollouts(self, args, tools, environment_factory, rollout_func)
        set_rewards(rollouts, args, reward_funcs)
        method = AsyncGRPOMethod(args, rollouts)
        super().__init__(
            model, method, train_dataset, eval_dataset, processing_class, callbacks, optimizers, peft_config
        )


class RLOOMethod(OnlineMethod[RLOOConfig]):
    """REINFORCE leave-one-out (arXiv:2402.14740): a whole completion is one action."""

    def algorithm(self, split: Split, models: Models) -> GRPO:
        args, bounds = self.args, self.args.reward_clip_range
        return GRPO(
            setup=self.setup(split, models.learner),
            loss=args.make_loss(),
            reduction="sequence",
            credit=Credit(
                estimator="rloo",
                scale="batch" if args.normalize_advantages else "none",
                reward_range=(bounds[0], bounds[1]) if bounds else None,
            ),
            mask_truncated_completions=args.mask_truncated_completions,
            kl_penalty=KLPenalty(args.beta) if args.beta else None,
        )


class RLOOTrainer(Trainer[RLOOConfig]):
    """Moves `model` towards the completions that `reward_funcs` prefer to the others of the same prompt."""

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
        args = self._config(RLOOConfig, model, args)
        rollouts = make_rollouts(self, args, tools, environment_factory, rollout_func)
        set_rewards(rollouts, args, reward_funcs, reward_processing_classes)
        method = RLOOMethod(args, rollouts)
        super().__init__(
            model,
            method,
            train_dataset,
            eval_dataset,
            processing_class,
            callbacks,
            optimizers,
            peft_config,
            quantization_config=quantization_config,
        )


def _dynamic_sampling(args: GRPOConfig) -> DynamicSampling:
    copy_above = args.min_replace_ratio if args.dynamic_sampling_type == "replace" else None
    return DynamicSampling(args.max_sample_batches, copy_above)


def _kl_penalty(args: GRPOConfig, *, may_adapt: bool) -> KLPenalty:
    target = args.kl_target if may_adapt and args.kl_ctrl_type == "adaptive" else None
    return KLPenalty(args.beta, cast(Estimator, args.kl_estimator_type), target, args.kl_horizon)


def _entropy_controller(args: GRPOConfig) -> EntropyController:
    return EntropyController(
        args.entropy_coef, args.entropy_target, args.entropy_coef_delta, args.entropy_coef_min, args.entropy_coef_max
    )
