"""The options of the methods in which the model is its own teacher: SDFT, SDPO and SSD."""

from dataclasses import dataclass
from string import Formatter
from typing import Annotated, Any

from burnish.configs.base import ReferenceOptions
from burnish.configs.online import OnlineConfig, PolicyOptions, UnscoredOptions, scale_name
from burnish.configs.options import inherited, option
from burnish.configs.rules import Needs, NoEffect, Refused, Values, needs_option, needs_value, one_of
from burnish.configs.types import FiniteFloat, NonNegativeInt, PositiveFloat, PositiveInt, UnitFloat
from burnish.data.formats.prompts import ContextFormat
from burnish.errors import InputError

_TOP_K = needs_value("distillation_mode", "topk_logits")
_EMA = needs_value("teacher_model_kind", "ema")
_OWN_PROMPT = Needs(lambda args: not args.generate_from_teacher, "generate_from_teacher=False")
_CLIPS = Needs(lambda args: args.distillation_weight < 1, "a distillation_weight below 1")
_DISTILS = Needs(lambda args: args.distillation_weight, "a distillation_weight above 0")
_SOLUTIONS = needs_option("use_successful_as_teacher")
_FEEDBACK = needs_option("include_environment_feedback")
_PAPER = {"temperature": 1.6, "top_k": 20, "top_p": 0.8}  # what SSD's authors sample instruction-tuned models with
_PAPER_TEXT = ", ".join(f"{name}={value}" for name, value in _PAPER.items())


def _template(*required: str, optional: tuple[str, ...] = ()) -> Values:
    """Accepts the format strings that have just these fields."""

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
class OwnSamplesOptions:
    """The defaults that SDFT, SDPO and SSD share in TRL, and their one option on prompts."""

    learning_rate: float = option(5e-5, "The peak learning rate.")
    disable_dropout: Annotated[bool, NoEffect("Dropout is always off.")] = option(True, "No effect: dropout is off.")
    num_generations: PositiveInt = option(8, "Completions sampled for each prompt.")
    max_prompt_length: PositiveInt | None = option(512, "Warn of prompts with more tokens than this. None is ever cut.")
    max_completion_length: PositiveInt | None = option(256, "The most tokens in a completion.")


@dataclass
class SelfDistillationOptions:
    """Which weights are the teacher, and how the student is compared with it."""

    distillation_mode: Annotated[str, one_of("full_logits", "topk_logits", "sampled_token")] = option(
        "topk_logits", "Compare full_logits, the student's topk_logits, or the sampled_token alone."
    )
    distillation_alpha: UnitFloat = option(0.5, "0: forward KL. 1: reverse KL. Between: Jensen-Shannon.")
    distillation_topk: Annotated[PositiveInt | None, _TOP_K] = option(100, "How many tokens topk_logits compares.")
    distillation_add_tail: Annotated[bool, _TOP_K] = option(
        False, "Give the tokens outside the top k one bucket, rather than renormalising."
    )
    distillation_is_clip: PositiveFloat | None = option(
        2.0, "Caps the ratio that reweights a reused sample. None: no ratio."
    )
    teacher_model_kind: Annotated[str, one_of("base", "live", "ema")] = option(
        "base", "The teacher's weights: base (the initial ones), live, or ema (a moving average)."
    )
    teacher_update_rate: Annotated[UnitFloat, _EMA] = option(0.05, "The share of the way that an ema teacher moves.")
    teacher_sync_steps: Annotated[PositiveInt, _EMA] = option(1, "Steps between two moves of an ema teacher.")
    use_teacher_server: Annotated[bool, Refused("Leave it out: the teacher runs beside the student.")] = option(
        False, "Not supported: ask a vLLM server for the teacher's logprobs."
    )

    def _check_divergence(self) -> None:
        if self.distillation_mode == "sampled_token" and self.distillation_alpha != 1:
            raise InputError('distillation_mode="sampled_token" estimates the reverse KL. Set distillation_alpha=1.')
        least = 1 if self.distillation_add_tail else 2
        if self.distillation_mode == "topk_logits" and (self.distillation_topk or 0) < least:
            raise InputError(f'distillation_mode="topk_logits" needs distillation_topk. Set it to {least} or more.')


@dataclass
class SDFTConfig(SelfDistillationOptions, OwnSamplesOptions, UnscoredOptions, OnlineConfig):
    """Options for `SDFTTrainer`, with the names and defaults of TRL's."""

    teacher_prompt_template: Annotated[str, _template("privileged_context", optional=("prompt",))] = option(
        "{prompt}\n\n{privileged_context}", "What the teacher is asked."
    )
    generate_from_teacher: bool = option(False, "Sample after the teacher's prompt rather than the student's.")
    num_loss_tokens_to_skip: NonNegativeInt = option(0, "Leave this many tokens at a completion's start untrained.")
    distillation_is_clip: Annotated[float | None, _OWN_PROMPT] = inherited()

    def validate(self) -> None:
        super().validate()
        self._check_divergence()
        if (most := self.sampling_options()["max_tokens"]) and self.num_loss_tokens_to_skip >= most:
            raise InputError(f"num_loss_tokens_to_skip leaves nothing of a completion. Set it below {most}.")

    def make_format(self, context: int | None = None) -> ContextFormat:
        return ContextFormat(template=self.teacher_prompt_template, reserved=self.sampling_options()["max_tokens"])


@dataclass
class SDPOConfig(SelfDistillationOptions, OwnSamplesOptions, PolicyOptions, ReferenceOptions, OnlineConfig):
    """Options for `SDPOTrainer`, with the names and defaults of TRL's, except for the wording of the templates."""

    distillation_weight: UnitFloat = option(1.0, "The share of distillation in the loss. GRPO's loss has the rest.")
    distillation_mode: Annotated[str, _DISTILS] = inherited("sampled_token")
    distillation_alpha: Annotated[float, _DISTILS] = inherited(1.0)
    distillation_topk: int | None = inherited(None)
    distillation_is_clip: Annotated[float | None, _DISTILS] = inherited()
    teacher_model_kind: Annotated[str, _DISTILS] = inherited("ema")
    teacher_update_rate: Annotated[float, _DISTILS] = inherited()
    teacher_sync_steps: Annotated[int, _DISTILS] = inherited()

    success_reward_threshold: FiniteFloat = option(1.0, "A sample with at least this reward counts as a solution.")
    use_successful_as_teacher: bool = option(True, "Show the teacher a solution from the same group.")
    dont_reprompt_on_self_success: Annotated[bool, _DISTILS, _SOLUTIONS] = option(
        True, "Never show a sample as its own solution."
    )
    remove_thinking_from_demonstration: Annotated[bool, _DISTILS, _SOLUTIONS] = option(
        False, "Take <think> spans out of a solution."
    )
    include_environment_feedback: Annotated[bool, _DISTILS] = option(
        False, "Show the teacher the column privileged_context as feedback."
    )
    environment_feedback_only_without_solution: Annotated[bool, _FEEDBACK] = option(
        False, "Show the teacher feedback only where there is no solution."
    )
    reprompt_template: Annotated[str, _template("prompt", optional=("solution", "feedback")), _DISTILS] = option(
        "{prompt}{solution}{feedback}\n\nWith that in mind, give a right answer to the task above.",
        "What the teacher is asked.",
    )
    solution_template: Annotated[str, _template("successful_previous_attempt"), _DISTILS, _SOLUTIONS] = option(
        "\n\nThis answer was judged right:\n{successful_previous_attempt}", "Fills {solution} in reprompt_template."
    )
    feedback_template: Annotated[str, _template("feedback_raw"), _FEEDBACK] = option(
        "\n\nAn attempt at this task drew these remarks:\n{feedback_raw}", "Fills {feedback} in reprompt_template."
    )
    max_reprompt_len: Annotated[PositiveInt, _DISTILS] = option(
        10240, "A sample whose teacher's prompt has more tokens than this is counted, and not distilled."
    )

    loss_type: Annotated[str, one_of("dapo", "bnpo", "grpo", "dr_grpo"), _CLIPS] = option(
        "dapo", "How the clipped loss is averaged."
    )
    importance_sampling_level: Annotated[str, one_of("token", "sequence"), _CLIPS] = option(
        "token", "Take a policy ratio for each token, or one for each sequence."
    )
    scale_rewards: Annotated[str, one_of("group", "batch", "none"), _CLIPS] = option(
        "group", "Divide advantages by the deviation of the group or the batch, or by none."
    )
    beta: Annotated[float, _CLIPS] = inherited()
    epsilon: Annotated[float, _CLIPS] = inherited()
    epsilon_high: Annotated[float | None, _CLIPS] = inherited()

    diagnostics_warning_interval: NonNegativeInt = option(
        10, "Warn after this many batches with nothing to distil. 0: never."
    )
    diagnostics_flat_tolerance: Annotated[float, NoEffect("A group is flat if its rewards are equal.")] = option(
        1e-8, "No effect: rewards are compared exactly."
    )

    def validate(self) -> None:
        self.scale_rewards = scale_name(self.scale_rewards)
        super().validate()
        self._check_divergence()
        if self.distillation_weight < 1 and self.num_generations < 2:
            raise InputError("The clipped loss compares the samples of a group. Set num_generations to 2 or more.")
        if self.loss_type == "dr_grpo" and self.sampling_options()["max_tokens"] is None:
            raise InputError('loss_type="dr_grpo" divides by max_completion_length. Set it to a number.')
        if self.distillation_weight:
            self._check_reprompt()

    def _check_reprompt(self) -> None:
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
class SSDConfig(OwnSamplesOptions, UnscoredOptions, OnlineConfig):
    """Options for `SSDTrainer`, with the names and defaults of TRL's, except for a temperature that teaches nothing."""

    num_generations: int = inherited(1)
    temperature: float | None = option(  # type: ignore[assignment]
        None, f"Divides the logits in sampling alone. Unset: 1 beside a filter or a penalty, and else {_PAPER_TEXT}."
    )
    filter_empty: bool = option(True, "Skip samples that are empty, or one line of under 10 characters.")
    sample_from_live_model: bool = option(False, "Sample from the model being trained, not from its initial weights.")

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
    def samples_from_policy(self) -> bool:
        return bool(self.sample_from_live_model)
