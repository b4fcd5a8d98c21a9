"""The options of self-distillation policy optimization."""

from dataclasses import dataclass
from typing import ClassVar

from burnish.errors import InputError
from burnish.trainers.config import Condition, option
from burnish.trainers.ledger import FINITE, SWITCH, Ledger, at_least, honoured, one_of, without_effect
from burnish.trainers.policy_config import PolicyConfig, scale_name
from burnish.trainers.reference_config import SHARE
from burnish.trainers.self_distillation_config import (
    ALPHA,
    MODE,
    TEACHER_KIND,
    TOP_K,
    SelfDistillationConfig,
    template_of,
)

_POLICY_OPTIONS = "loss_type beta epsilon epsilon_high importance_sampling_level scale_rewards"
_SOLUTION_OPTIONS = "solution_template dont_reprompt_on_self_success remove_thinking_from_demonstration"
_FEEDBACK_OPTIONS = "feedback_template environment_feedback_only_without_solution"
_DISTILLATION_OPTIONS = """distillation_mode distillation_alpha distillation_is_clip teacher_model_kind
    teacher_update_rate teacher_sync_steps reprompt_template include_environment_feedback max_reprompt_len"""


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
