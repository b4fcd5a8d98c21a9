"""The options of the methods in which the model is its own teacher: SDFT, SDPO and SSD."""

from dataclasses import dataclass
from string import Formatter
from typing import Any, ClassVar

from burnish.configs.base import Condition, option
from burnish.configs.online import OnlineConfig
from burnish.configs.options import (
    FINITE,
    POSITIVE,
    SWITCH,
    Ledger,
    Values,
    at_least,
    honoured,
    one_of,
    refused,
    without_effect,
)
from burnish.configs.policy import PolicyConfig, scale_name
from burnish.configs.reference import SHARE
from burnish.configs.teacher import UNSCORED_LEDGER
from burnish.data.formats.prompts import ContextFormat
from burnish.errors import InputError

MODE = "Compare full_logits, the student's topk_logits, or the sampled_token alone."
ALPHA = "0: forward KL. 1: reverse KL. Between: Jensen-Shannon."
TOP_K = "How many tokens topk_logits compares."
TEACHER_KIND = "The teacher's weights: base (the initial ones), live, or ema (a moving average)."
_POLICY_OPTIONS = "loss_type beta epsilon epsilon_high importance_sampling_level scale_rewards"
_SOLUTION_OPTIONS = "solution_template dont_reprompt_on_self_success remove_thinking_from_demonstration"
_FEEDBACK_OPTIONS = "feedback_template environment_feedback_only_without_solution"
_DISTILLATION_OPTIONS = """distillation_mode distillation_alpha distillation_is_clip teacher_model_kind
    teacher_update_rate teacher_sync_steps reprompt_template include_environment_feedback max_reprompt_len"""
_PAPER = {"temperature": 1.6, "top_k": 20, "top_p": 0.8}  # what its authors sample instruction-tuned models with
_PAPER_TEXT = ", ".join(f"{name}={value}" for name, value in _PAPER.items())


def template_of(*required: str, optional: tuple[str, ...] = ()) -> Values:
    """Format strings with just these fields."""

    def contains(value: Any) -> bool:
        try:
            found = {(name, spec, how) for _, name, spec, how in Formatter().parse(value) if name is not None}
        except (TypeError, ValueError):
            return False
        return found - {(name, "", None) for name in optional} == {(name, "", None) for name in required}

    words = f"text with {' and '.join(f'{{{name}}}' for name in required)}"
    words += "".join(f", {{{name}}} if wanted" for name in optional)
    return Values(contains, f"{words}, and any other brace doubled")


@dataclass
class OwnSamplesConfig(OnlineConfig):
    """`OnlineConfig` with the defaults that SDFT, SDPO and SSD have in TRL."""

    learning_rate: float = option(5e-5, "The peak learning rate.")
    disable_dropout: bool = option(True, "No effect: dropout is always off.")
    max_prompt_length: int | None = option(512, "Warn of longer prompts. None is ever cut.")
    max_completion_length: int | None = option(256, "The most tokens in a completion.")

    _ledger: ClassVar[Ledger] = (
        OnlineConfig._ledger
        | honoured("num_generations", at_least(1))
        | honoured("max_prompt_length", at_least(1).or_none())
        | without_effect("disable_dropout", "Dropout is always off.")
    )


@dataclass
class SelfDistillationConfig(OwnSamplesConfig):
    distillation_mode: str = option("topk_logits", MODE)
    distillation_alpha: float = option(0.5, ALPHA)
    distillation_topk: int | None = option(100, TOP_K)
    distillation_add_tail: bool = option(False, "Give the remaining tokens one bucket, rather than renormalising.")
    distillation_is_clip: float | None = option(2.0, "Caps the ratio that reweights a reused sample. None: no ratio.")
    teacher_model_kind: str = option("base", TEACHER_KIND)
    teacher_update_rate: float = option(0.05, "The share of the way that an ema teacher moves towards the model.")
    teacher_sync_steps: int = option(1, "Steps between two such moves.")
    use_teacher_server: bool = option(False, "Not supported: ask a vLLM server for the teacher's logprobs.")

    _ledger: ClassVar[Ledger] = (
        OwnSamplesConfig._ledger
        | honoured("distillation_mode", one_of("full_logits", "topk_logits", "sampled_token"))
        | honoured("distillation_alpha teacher_update_rate", SHARE)
        | honoured("distillation_topk", at_least(1).or_none())
        | honoured("distillation_add_tail", SWITCH)
        | honoured("distillation_is_clip", POSITIVE.or_none())
        | honoured("teacher_model_kind", one_of("base", "live", "ema"))
        | honoured("teacher_sync_steps", at_least(1))
        | refused("use_teacher_server", "Leave it out: the teacher runs beside the student.")
    )

    def validate(self) -> None:
        super().validate()
        if self.distillation_mode == "sampled_token" and self.distillation_alpha != 1:
            raise InputError('distillation_mode="sampled_token" estimates the reverse KL. Set distillation_alpha=1.')
        least = 1 if self.distillation_add_tail else 2
        if self.distillation_mode == "topk_logits" and (self.distillation_topk or 0) < least:
            raise InputError(f'distillation_mode="topk_logits" needs distillation_topk. Set it to {least} or more.')

    def _requirements(self) -> list[Condition]:
        top_k = self.distillation_mode == "topk_logits"
        return [
            *super()._requirements(),
            ("distillation_topk distillation_add_tail", top_k, 'distillation_mode="topk_logits"'),
            ("teacher_update_rate teacher_sync_steps", self.teacher_model_kind == "ema", 'teacher_model_kind="ema"'),
        ]


@dataclass
class SDFTConfig(SelfDistillationConfig):
    """Options for `SDFTTrainer`, with the names and defaults of TRL's."""

    teacher_prompt_template: str = option("{prompt}\n\n{privileged_context}", "What the teacher is asked.")
    generate_from_teacher: bool = option(False, "Sample after the teacher's prompt rather than the student's.")
    num_loss_tokens_to_skip: int = option(0, "Leave this many tokens at the start of a completion untrained.")

    _ledger: ClassVar[Ledger] = (
        SelfDistillationConfig._ledger
        | UNSCORED_LEDGER
        | honoured("teacher_prompt_template", template_of("privileged_context", optional=("prompt",)))
        | honoured("generate_from_teacher", SWITCH)
        | honoured("num_loss_tokens_to_skip", at_least(0))
    )

    def validate(self) -> None:
        super().validate()
        if (most := self.sampling_options()["max_tokens"]) and self.num_loss_tokens_to_skip >= most:
            raise InputError(f"num_loss_tokens_to_skip leaves nothing of a completion. Set it below {most}.")

    def _requirements(self) -> list[Condition]:
        ratio = ("distillation_is_clip", not self.generate_from_teacher, "generate_from_teacher=False")
        return [*super()._requirements(), ratio]

    def make_format(self, context: int | None = None) -> ContextFormat:
        return ContextFormat(template=self.teacher_prompt_template, reserved=self.sampling_options()["max_tokens"])


@dataclass
class SDPOConfig(SelfDistillationConfig, PolicyConfig):
    """Options for `SDPOTrainer`, with the names and defaults of TRL's, except for the wording of the templates."""

    distillation_mode: str = option("sampled_token", MODE)
    distillation_alpha: float = option(1.0, ALPHA)
    distillation_topk: int | None = option(None, TOP_K)
    teacher_model_kind: str = option("ema", TEACHER_KIND)
    distillation_weight: float = option(1.0, "The share of distillation in the loss. The rest is GRPO's clipped loss.")

    success_reward_threshold: float = option(1.0, "A sample with at least this reward counts as a solution.")
    use_successful_as_teacher: bool = option(True, "Show the teacher a solution from the same group.")
    dont_reprompt_on_self_success: bool = option(True, "Never show a sample as its own solution.")
    remove_thinking_from_demonstration: bool = option(False, "Take <think> spans out of a solution.")
    include_environment_feedback: bool = option(False, "Show the teacher the column privileged_context.")
    environment_feedback_only_without_solution: bool = option(False, "Show it only where there is no solution.")
    reprompt_template: str = option(
        "{prompt}{solution}{feedback}\n\nWith that in mind, give a right answer to the task above.",
        "What the teacher is asked.",
    )
    solution_template: str = option(
        "\n\nThis answer was judged right:\n{successful_previous_attempt}", "Fills {solution}, if there is one."
    )
    feedback_template: str = option(
        "\n\nAn attempt at this task drew these remarks:\n{feedback_raw}", "Fills {feedback}, if there is any."
    )
    max_reprompt_len: int = option(10240, "A sample whose teacher's prompt is longer is counted, and not distilled.")

    loss_type: str = option("dapo", "How the clipped loss is averaged: dapo, bnpo, grpo or dr_grpo.")
    importance_sampling_level: str = option("token", "Where the policy ratio is taken: token or sequence.")
    scale_rewards: str = option("group", "Divide advantages by the deviation of the group or the batch, or none.")

    diagnostics_warning_interval: int = option(10, "Warn after this many batches with nothing to distil. 0: never.")
    diagnostics_flat_tolerance: float = option(1e-8, "No effect: a group is flat if its rewards are equal.")

    _ledger: ClassVar[Ledger] = (
        PolicyConfig._ledger
        | SelfDistillationConfig._ledger
        | honoured("loss_type", one_of("dapo", "bnpo", "grpo", "dr_grpo"))
        | honoured("importance_sampling_level", one_of("token", "sequence"))
        | honoured("scale_rewards", one_of("group", "batch", "none"))
        | honoured("distillation_weight", SHARE)
        | honoured("success_reward_threshold", FINITE)
        | honoured("reprompt_template", template_of("prompt", optional=("solution", "feedback")))
        | honoured("solution_template", template_of("successful_previous_attempt"))
        | honoured("feedback_template", template_of("feedback_raw"))
        | honoured("max_reprompt_len", at_least(1))
        | honoured("diagnostics_warning_interval", at_least(0))
        | honoured(
            """use_successful_as_teacher dont_reprompt_on_self_success remove_thinking_from_demonstration
            include_environment_feedback environment_feedback_only_without_solution""",
            SWITCH,
        )
        | without_effect("diagnostics_flat_tolerance", "A group is flat if its rewards are equal.")
    )

    def validate(self) -> None:
        self.scale_rewards = scale_name(self.scale_rewards)
        super().validate()
        if self.distillation_weight < 1 and self.num_generations < 2:
            raise InputError("The clipped loss compares the samples of a group. Set num_generations to 2 or more.")
        if self.loss_type == "dr_grpo" and self.sampling_options()["max_tokens"] is None:
            raise InputError('loss_type="dr_grpo" divides by max_completion_length. Set it to a number.')
        if self.distillation_weight:
            self._validate_hints()

    def _requirements(self) -> list[Condition]:
        return [
            (_POLICY_OPTIONS, self.distillation_weight < 1, "a distillation_weight below 1"),
            (f"{_DISTILLATION_OPTIONS} {_SOLUTION_OPTIONS}", self.distillation_weight, "a distillation_weight above 0"),
            *super()._requirements(),
            (_SOLUTION_OPTIONS, self.use_successful_as_teacher, "use_successful_as_teacher"),
            (_FEEDBACK_OPTIONS, self.include_environment_feedback, "include_environment_feedback"),
        ]

    def _validate_hints(self) -> None:
        solutions = self.use_successful_as_teacher and (
            self.num_generations > 1 or not self.dont_reprompt_on_self_success
        )
        if not solutions and not self.include_environment_feedback:
            raise InputError(
                "The teacher would never be shown anything. Set include_environment_feedback, or "
                "use_successful_as_teacher with num_generations of 2 or more."
            )
        for field, shown in (("{solution}", solutions), ("{feedback}", self.include_environment_feedback)):
            if shown and field not in self.reprompt_template:
                raise InputError(f"reprompt_template has no {field}, so the teacher would not see it. Add it.")


@dataclass
class SSDConfig(OwnSamplesConfig):
    """Options for `SSDTrainer`, with the names and defaults of TRL's, but for a temperature that teaches nothing."""

    num_generations: int = option(1, "Completions sampled for each prompt.")
    temperature: float | None = option(  # type: ignore[assignment]
        None, f"Divides the logits in sampling alone. Unset: 1 beside a filter or a penalty, and else {_PAPER_TEXT}."
    )
    filter_empty: bool = option(True, "Skip samples that are empty, or one line of under 10 characters.")
    sample_from_live_model: bool = option(False, "Sample from the model being trained, not from its initial weights.")

    _ledger: ClassVar[Ledger] = (
        OwnSamplesConfig._ledger
        | UNSCORED_LEDGER
        | honoured("filter_empty sample_from_live_model", SWITCH)
        | honoured("temperature", POSITIVE.or_none())
    )

    def sampling_options(self) -> dict[str, Any]:
        chosen = super().sampling_options()
        if chosen["top_k"] or chosen["top_p"] < 1 or chosen["min_p"] or chosen["repetition_penalty"] != 1:
            return chosen | {"temperature": chosen["temperature"] or 1.0}
        if chosen["temperature"] == 1:
            raise InputError(
                "SSD learns from the gap between how it samples and what the model predicts, and temperature=1 with "
                f"no top_k or top_p leaves none. Set one of those, or leave temperature out to get {_PAPER_TEXT}."
            )
        return chosen if chosen["temperature"] else chosen | _PAPER

    @property
    def _samples_from_policy(self) -> bool:
        return bool(self.sample_from_live_model)
