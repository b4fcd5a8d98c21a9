"""Group relative policy optimization under TRL's name."""

from collections.abc import Callable
from typing import Any, cast

from transformers import TrainingArguments

from burnish.algorithms.controllers import EntropyController, KLPenalty
from burnish.algorithms.critic import Critic
from burnish.algorithms.grpo import GRPO, GRPOComponents, GRPOSettings
from burnish.algorithms.selection import MEASURES, DynamicSampling, GroupFilter, ReplayBuffer, users_measure
from burnish.configs import grpo_choices as choices
from burnish.configs.grpo import GRPOConfig
from burnish.errors import InputError
from burnish.objectives import kl
from burnish.objectives.policy_gradient import ValueLoss
from burnish.trainers.base import Optimizers
from burnish.trainers.critic import CriticTrainer


class GRPOTrainer(CriticTrainer[GRPOConfig]):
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
        self._configure(model, args, quantization_config=quantization_config)
        self._group_filter()  # a mistake in it shows before anything is loaded
        self._use_episodes(tools, environment_factory, rollout_func)
        self._use_rewards(reward_funcs, reward_processing_classes, self.args.reward_weights)
        self._load(model, train_dataset, eval_dataset, processing_class, callbacks, optimizers, peft_config)
        if self.args.beta:
            self._load_reference(None)
        if self.args.advantage_estimator == "gae":
            self._load_critic(self.args.critic_model_name_or_path, peft_config)

    def _algorithm(self) -> GRPO:
        args = self.args
        if (args.advantage_estimator == "gae") != (self._critic is not None):
            raise InputError("advantage_estimator decides whether there is a critic. Set it before making a trainer.")
        settings = GRPOSettings(
            schedule=self._schedule(),
            loss=args.make_loss(),
            reduction=choices.reduction(args),
            credit=choices.credit(args),
            mask_truncated_completions=args.mask_truncated_completions,
            mask_flat_groups=args.zero_variance_filter,
        )
        if self._split.held_out:  # nothing that chooses among samples, or steers itself
            pieces = GRPOComponents(kl_penalty=_kl_penalty(args, None), critic=self._critic)
        else:
            critic = self._ready_critic(ValueLoss(args.value_clip)) if self._critic else None
            pieces = _pieces(args, self._group_filter(), critic)
        return GRPO(self._prompts, self.learner, self._collector(), settings, pieces)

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


def _kl_penalty(args: GRPOConfig, target: float | None) -> KLPenalty | None:
    estimator = cast(kl.Estimator, args.kl_estimator_type)
    return KLPenalty(args.beta, estimator, target, args.kl_horizon) if args.use_kl_in_reward else None


def _pieces(args: GRPOConfig, group_filter: GroupFilter | None, critic: Critic | None) -> GRPOComponents:
    copy_above = args.min_replace_ratio if args.dynamic_sampling_type == "replace" else None
    entropy = EntropyController(
        args.entropy_coef, args.entropy_target, args.entropy_coef_delta, args.entropy_coef_min, args.entropy_coef_max
    )
    return GRPOComponents(
        group_filter=group_filter,
        dynamic_sampling=DynamicSampling(args.max_sample_batches, copy_above) if args.dynamic_sampling_type else None,
        kl_penalty=_kl_penalty(args, args.kl_target if args.kl_ctrl_type == "adaptive" else None),
        critic=critic,
        replay=ReplayBuffer(args.replay_buffer_size) if args.replay_buffer_size else None,
        entropy=entropy if args.use_adaptive_entropy else None,
    )
