"""The options of on-policy distillation."""

from dataclasses import dataclass
from typing import ClassVar

from burnish.trainers.config import option
from burnish.trainers.ledger import Ledger, refused, without_effect
from burnish.trainers.online_config import OnlineConfig
from burnish.trainers.teacher_config import BETA, TEACHER_LEDGER, UNSCORED_LEDGER, TeacherOptions

_ONE_SAMPLE = "Distillation samples once for each prompt of a step. Set the step's size instead."


@dataclass
class DistillationConfig(TeacherOptions, OnlineConfig):
    """Options for `DistillationTrainer`, with the names and defaults of TRL's."""

    beta: float = option(1.0, BETA)
    num_generations: int = option(1, "Always 1.")

    _ledger: ClassVar[Ledger] = (
        OnlineConfig._ledger
        | TEACHER_LEDGER
        | UNSCORED_LEDGER
        | without_effect("num_generations_eval", "Evaluation samples once for each prompt.")
        | refused("num_generations num_iterations generation_batch_size steps_per_generation", _ONE_SAMPLE)
    )

    def _settle_generation_batch(self) -> None:
        """A generation batch is one step's rows."""

    def rows_for_steps(self, num_steps: int) -> int:
        return super(OnlineConfig, self).rows_for_steps(num_steps)
