"""The options of distillation from a separate teacher model: on-policy distillation and GKD."""

from dataclasses import dataclass
from typing import Any, ClassVar

from burnish.configs.base import Condition, option
from burnish.configs.episodes import EPISODE_LEDGER, EpisodeOptions
from burnish.configs.online import OnlineConfig
from burnish.configs.options import MAPPING, POSITIVE, SWITCH, Ledger, at_least, honoured, refused, without_effect
from burnish.configs.reference import SHARE
from burnish.configs.sampling import HELP, chosen_sampling
from burnish.configs.sft import SFTConfig
from burnish.configs.teacher import BETA, TEACHER_LEDGER, UNSCORED_LEDGER, TeacherOptions
from burnish.data.formats.prompts import AnsweredFormat

_ONE_SAMPLE = "Distillation samples once for each prompt of a step. Set the step's size instead."
_LAST_ANSWER = "GKD trains on the answer that follows a prompt. Leave it out."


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


@dataclass
class GKDConfig(EpisodeOptions, TeacherOptions, SFTConfig):
    """Options for `GKDTrainer`, with the names and defaults of TRL's."""

    lmbda: float = option(0.5, "The share of steps on which the student writes the completions.")
    seq_kd: bool = option(False, "On the other steps the teacher writes them, in place of the dataset.")
    beta: float = option(0.5, BETA)
    temperature: float = option(0.9, "Divides the logits in sampling. The loss is at temperature 1.")
    max_new_tokens: int = option(128, "The most tokens in a sampled completion.")
    disable_dropout: bool = option(True, "Train the student without dropout.")
    generation_kwargs: dict[str, Any] | str | None = option(None, HELP)

    _ledger: ClassVar[Ledger] = (
        SFTConfig._ledger
        | TEACHER_LEDGER
        | EPISODE_LEDGER
        | honoured("lmbda", SHARE)
        | honoured("seq_kd disable_dropout", SWITCH)
        | honoured("temperature", POSITIVE)
        | honoured("max_new_tokens", at_least(1))
        | honoured("generation_kwargs", MAPPING)
        | refused("loss_type", "beta chooses GKD's loss.", unless=lambda value: value in ("nll", "chunked_nll"))
        | refused("completion_only_loss", _LAST_ANSWER, unless=lambda value: value is not False)
        | refused("assistant_only_loss dataset_text_field packing dataset_kwargs", _LAST_ANSWER)
    )

    def validate(self) -> None:
        super().validate()
        self._check_vllm()
        self.sampling_options()

    def sampling_options(self) -> dict[str, Any]:
        return chosen_sampling(self, self._ledger, {name: name for name in ("temperature", "max_new_tokens")})

    @property
    def _samples_from_policy(self) -> bool:
        return self.lmbda > 0

    def _requirements(self) -> list[Condition]:
        return [("seq_kd", self.lmbda < 1, "lmbda below 1")]

    def _tunings(self) -> list[Condition]:
        sampled = (
            "temperature max_new_tokens generation_kwargs max_staleness",
            self.lmbda or self.seq_kd,
            "sampling: lmbda above 0, or seq_kd",
        )
        return [*super()._tunings(), sampled, *self._vllm_tunings()]

    def make_format(self, context: int | None = None, *, held_out: bool = False) -> AnsweredFormat:
        return AnsweredFormat(max_length=self.resolve_max_length(context), truncation_mode=self.truncation_mode)
