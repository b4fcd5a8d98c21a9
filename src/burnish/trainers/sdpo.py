"""Self-distillation policy optimization under TRL's name."""

from typing import Any, cast

from transformers import TrainingArguments

from burnish.algorithms.sdpo import SDPO, Reprompter, SDPOSettings
from burnish.configs.grpo_choices import LOSS_TYPES
from burnish.configs.importance_sampling import MismatchConfig
from burnish.configs.self_distillation import SDPOConfig
from burnish.data.formats.prompts import last_user_turn, privileged_context
from burnish.objectives.advantages import Scale
from burnish.objectives.mismatch import Bounds, Correction, stale_scope
from burnish.objectives.policy_gradient import PolicyLoss
from burnish.objectives.ratios import Level
from burnish.objectives.surrogates import Clip
from burnish.trainers.base import Optimizers
from burnish.trainers.self_distillation import SelfDistillationTrainer


class SDPOTrainer(SelfDistillationTrainer[SDPOConfig]):
    """Trains `model` to answer a prompt as it does when it is also shown a rewarded answer, or feedback."""

    _config_class = SDPOConfig

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: SDPOConfig | TrainingArguments | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        callbacks: list[Any] | None = None,
        optimizers: Optimizers = (None, None),
        peft_config: Any = None,
        *,
        tools: Any = None,
        rollout_func: Any = None,
        environment_factory: Any = None,
    ) -> None:
        self._configure(model, args)
        self._use_episodes(tools, environment_factory, rollout_func)
        self._use_rewards(reward_funcs, reward_processing_classes, self.args.reward_weights)
        self._load(model, train_dataset, eval_dataset, processing_class, callbacks, optimizers, peft_config)
        if self.args.beta:
            self._load_reference(None)

    def _prepare(self) -> None:
        super()._prepare()
        for number, row in zip(self._prompts.row_numbers.tolist(), self._prompts, strict=True):
            with self._rows.blame(number):
                privileged_context(row.columns)
                if not isinstance(row.prompt, str):
                    last_user_turn(row.prompt)

    def _algorithm(self) -> SDPO:
        args, policy = self.args, None
        if args.distillation_weight < 1:
            level = cast(Level, args.importance_sampling_level)
            weight = Bounds(
                stale_scope(level), high=args.distillation_is_clip or MismatchConfig.token_tis_ratio_clip_high
            )
            policy = PolicyLoss(
                Clip(*args.epsilon_bounds),
                level=level,
                beta=args.beta,
                temperature=args.sampling_options()["temperature"],
                stale=self._max_staleness > 0,
                correction=Correction(weight) if self._max_staleness else None,
                sampler_support="unknown" if any(args.server_distortions()) else "vocabulary",
            )
        reprompter = Reprompter(
            chat=self.chat,
            template=args.reprompt_template,
            solution_template=args.solution_template,
            feedback_template=args.feedback_template,
            use_solutions=args.use_successful_as_teacher,
            use_own_solution=not args.dont_reprompt_on_self_success,
            remove_thinking=args.remove_thinking_from_demonstration,
            use_feedback=args.include_environment_feedback,
            feedback_beside_solution=not args.environment_feedback_only_without_solution,
        )
        settings = SDPOSettings(
            reprompter=reprompter,
            success_threshold=args.success_reward_threshold,
            max_reprompt_length=args.max_reprompt_len,
            reduction=LOSS_TYPES[args.loss_type][1],
            scale_rewards=cast(Scale, args.scale_rewards),
            mask_truncated_completions=args.mask_truncated_completions,
            patience=0 if self._split.held_out else args.diagnostics_warning_interval,
        )
        return SDPO(self._self_teaching(policy, args.distillation_weight), settings)
