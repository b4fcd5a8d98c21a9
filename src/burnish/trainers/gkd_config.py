"""The options of generalised knowledge distillation."""

from dataclasses import dataclass
from typing import Any, ClassVar

from burnish.data.prompts import AnsweredFormat
from burnish.trainers.config import Condition, option
from burnish.trainers.episode_config import EPISODE_LEDGER, EpisodeOptions
from burnish.trainers.generation_kwargs import HELP, chosen_sampling
from burnish.trainers.ledger import MAPPING, POSITIVE, SWITCH, Ledger, at_least, honoured, refused
from burnish.trainers.reference_config import SHARE
from burnish.trainers.sft_config import SFTConfig
from burnish.trainers.teacher_config import BETA, TEACHER_LEDGER, TeacherOptions

_LAST_ANSWER = "GKD trains on the answer that follows a prompt. Leave it out."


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
