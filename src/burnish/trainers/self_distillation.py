"""The methods in which a model is its own teacher: SSD, SDFT and SDPO."""

from abc import abstractmethod
from typing import Any, TypeVar, cast

from transformers import TrainingArguments

from burnish.algorithms.base import WeightSync
from burnish.algorithms.sdpo import SDPO, Reprompter
from burnish.algorithms.self_distillation import SDFT, SSD
from burnish.chat import Chat
from burnish.configs.grpo import LOSS_TYPES
from burnish.configs.importance_sampling import ImportanceSamplingOptions
from burnish.configs.self_distillation import SDFTConfig, SDPOConfig, SSDConfig
from burnish.data import EncodeSettings, Rows
from burnish.data.formats.prompts import last_user_turn, privileged_context
from burnish.errors import InputError
from burnish.learner import Learner
from burnish.objectives import CrossEntropy, Loss
from burnish.objectives.advantages import Scale
from burnish.objectives.distillation import Divergence, SelfDistillationLoss
from burnish.objectives.mismatch import Bounds, Correction, stale_scope
from burnish.objectives.policy_gradient import PolicyLoss
from burnish.objectives.ratios import Level
from burnish.objectives.surrogates import Clip
from burnish.runtime.logs import warn_once
from burnish.trainers.loading import set_rewards
from burnish.trainers.method import Models
from burnish.trainers.online import OnlineMethod, make_rollouts
from burnish.trainers.optimizers import Optimizers
from burnish.trainers.trainer import Trainer
from burnish.training.split import Split

Config = TypeVar("Config", bound=SDFTConfig | SDPOConfig | SSDConfig)
TaughtConfig = TypeVar("TaughtConfig", bound=SDFTConfig | SDPOConfig)


class OwnSamplesMethod(OnlineMethod[Config]):
    """The teacher is the live weights, or a snapshot that starts as the initial ones."""

    @property
    @abstractmethod
    def teacher(self) -> str:
        """The name of the teacher's weights."""

    def prepare(self, rows: Rows, chat: Chat, settings: EncodeSettings) -> Split:
        split = super().prepare(rows, chat, settings)
        row, length = split.examples.longest()
        if length > (limit := self.args.max_prompt_length or length):
            warn_once(
                f"Prompts have up to {length} tokens ({rows.label(row)}), more than max_prompt_length={limit}. "
                "They are kept whole, since a cut would lose the question."
            )
        return split

    def load(self, learner: Learner, split: Split) -> Models:
        if self.teacher != "policy":
            learner.snapshot(self.teacher)
        return super().load(learner, split)


class SSDMethod(OwnSamplesMethod[SSDConfig]):
    @property
    def teacher(self) -> str:
        return "policy" if self.args.sample_from_live_model else "teacher"

    def algorithm(self, split: Split, models: Models) -> SSD:
        setup = self.setup(split, models.learner, self.teacher)
        return SSD(setup=setup, loss=CrossEntropy(), reduction="token", filter_empty=self.args.filter_empty)


class SelfDistillationMethod(OwnSamplesMethod[TaughtConfig]):
    """The student matches what the teacher says after a richer prompt."""

    @property
    def teacher(self) -> str:
        return "policy" if self.args.teacher_model_kind == "live" else "teacher"

    def syncs(self) -> tuple[WeightSync, ...]:
        args = self.args
        average = WeightSync(self.teacher, args.teacher_sync_steps, args.teacher_update_rate)
        return super().syncs() + ((average,) if args.teacher_model_kind == "ema" else ())

    def _loss(self, split: Split, policy: Loss | None = None, fraction: float = 1.0) -> SelfDistillationLoss:
        """`fraction` is the weight of the distillation loss, beside `policy`."""
        args, divergence = self.args, None
        if args.distillation_mode != "sampled_token":
            top_k = args.distillation_topk if args.distillation_mode == "topk_logits" else None
            divergence = Divergence(args.distillation_alpha, top_k, args.distillation_add_tail)
        temperature, is_stale = args.sampling_options()["temperature"], self.max_staleness(split) > 0
        return SelfDistillationLoss(divergence, temperature, args.distillation_is_clip, policy, fraction, is_stale)


class SDFTMethod(SelfDistillationMethod[SDFTConfig]):
    @property
    def sampled_prompt(self) -> int:
        return 1 if self.args.generate_from_teacher else 0

    def algorithm(self, split: Split, models: Models) -> SDFT:
        if self.rollouts.rollout_func is not None and self.args.generate_from_teacher:
            raise InputError("rollout_func is given the student's prompts. Leave out generate_from_teacher.")
        return SDFT(
            setup=self.setup(split, models.learner),
            loss=self._loss(split),
            teacher=self.teacher,
            template=self.args.teacher_prompt_template,
            generate_from_teacher=self.args.generate_from_teacher,
            num_skipped=self.args.num_loss_tokens_to_skip,
        )


class SDPOMethod(SelfDistillationMethod[SDPOConfig]):
    def prepare(self, rows: Rows, chat: Chat, settings: EncodeSettings) -> Split:
        split = super().prepare(rows, chat, settings)
        for number, row in zip(split.prompts.row_numbers.tolist(), split.prompts, strict=True):
            with rows.blame(number):
                privileged_context(row.columns)
                if not isinstance(row.prompt, str):
                    last_user_turn(row.prompt)
        return split

    def algorithm(self, split: Split, models: Models) -> SDPO:
        args = self.args
        reprompter = Reprompter(
            chat=split.chat,
            template=args.reprompt_template,
            solution_template=args.solution_template,
            feedback_template=args.feedback_template,
            use_solutions=args.use_successful_as_teacher,
            use_own_solution=not args.dont_reprompt_on_self_success,
            remove_thinking=args.remove_thinking_from_demonstration,
            use_feedback=args.include_environment_feedback,
            feedback_beside_solution=not args.environment_feedback_only_without_solution,
        )
        policy = self._policy_loss(self.max_staleness(split) > 0) if args.distillation_weight < 1 else None
        return SDPO(
            setup=self.setup(split, models.learner),
            loss=self._loss(split, policy, args.distillation_weight),
            teacher=self.teacher,
            reprompter=reprompter,
            success_threshold=args.success_reward_threshold,
            max_reprompt_length=args.max_reprompt_len,
            policy_reduction=LOSS_TYPES[args.loss_type][1],
            scale_rewards=cast(Scale, args.scale_rewards),
            mask_truncated_completions=args.mask_truncated_completions,
            patience=0 if split.held_out else args.diagnostics_warning_interval,
        )

    def _policy_loss(self, is_stale: bool) -> PolicyLoss:
        args = self.args
        level = cast(Level, args.importance_sampling_level)
        cap = args.distillation_is_clip or ImportanceSamplingOptions.token_tis_ratio_clip_high
        weight = Bounds(stale_scope(level), high=cap)
        return PolicyLoss(
            Clip(*args.epsilon_bounds),
            level=level,
            beta=args.beta,
            temperature=args.sampling_options()["temperature"],
            stale=is_stale,
            correction=Correction(weight) if is_stale else None,
            sampler_support="unknown" if any(args.server_distortions()) else "vocabulary",
        )


class OwnSamplesTrainer(Trainer[Config]):
    """The constructor that SSD and SDFT share."""

    _config_class: type[Config]
    _method_class: type[OwnSamplesMethod[Config]]

    def __init__(
        self,
        model: Any,
        args: Config | TrainingArguments | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        callbacks: list[Any] | None = None,
        optimizers: Optimizers = (None, None),
        peft_config: Any = None,
        *,
        tools: Any = None,
        rollout_func: Any = None,
        environment_factory: Any = None,
    ) -> None:
        args = self._config(self._config_class, model, args)
        method = self._method_class(args, make_rollouts(self, args, tools, environment_factory, rollout_func))
        super().__init__(
            model, method, train_dataset, eval_dataset, processing_class, callbacks, optimizers, peft_config
        )


class SSDTrainer(OwnSamplesTrainer[SSDConfig]):
    """Fine-tunes `model` on what its initial weights write under the chosen temperature, top_k and top_p."""

    _config_class, _method_class = SSDConfig, SSDMethod


class SDFTTrainer(OwnSamplesTrainer[SDFTConfig]):
    """Trains `model` to answer a prompt as it does when it is also shown the row's `privileged_context`."""

    _config_class, _method_class = SDFTConfig, SDFTMethod


class SDPOTrainer(Trainer[SDPOConfig]):
    """Trains `model` to answer a prompt as it does when it is also shown a rewarded answer, or feedback."""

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
        args = self._config(SDPOConfig, model, args)
        rollouts = make_rollouts(self, args, tools, environment_factory, rollout_func)
        set_rewards(rollouts, args, reward_funcs, reward_processing_classes)
        method = SDPOMethod(args, rollouts)
        super().__init__(
            model, method, train_dataset, eval_dataset, processing_class, callbacks, optimizers, peft_config
        )
