"""The options of self-distillation fine-tuning."""

from dataclasses import dataclass
from typing import ClassVar

from burnish.data.prompts import ContextFormat
from burnish.errors import InputError
from burnish.trainers.config import Condition, option
from burnish.trainers.ledger import SWITCH, Ledger, at_least, honoured
from burnish.trainers.self_distillation_config import SelfDistillationConfig, template_of
from burnish.trainers.teacher_config import UNSCORED_LEDGER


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
