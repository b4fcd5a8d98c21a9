"""The options of distillation from a separate teacher model: on-policy distillation and GKD."""

from dataclasses import dataclass
from typing import Annotated, Any

from burnish.configs.online import OnlineConfig, UnscoredOptions
from burnish.configs.options import inherited, option
from burnish.configs.rollouts import RolloutOptions
from burnish.configs.rules import SWITCH, Ignored, Needs, NoEffect, Refused
from burnish.configs.sampling import apply_generation_kwargs
from burnish.configs.sft import SFTConfig
from burnish.configs.types import Kwargs, PositiveFloat, PositiveInt, UnitFloat
from burnish.data.formats.prompts import AnsweredFormat

_BETA = "0: forward KL, which covers the teacher. 1: reverse KL, which seeks its modes. Between: Jensen-Shannon."
_ONE_SAMPLE = Refused("Distillation samples once for each prompt of a step. Set the step's size instead.")
_LAST_ANSWER = "GKD trains on the answer that follows a prompt. Leave it out."
_ONLY_SFT = Refused("Only SFT has it. Leave it out.")
_OTHER_LOSS = Refused("beta chooses GKD's loss.", unless=lambda value: value in ("nll", "chunked_nll"))
_OFF_POLICY = Needs(lambda args: args.lmbda < 1, "lmbda below 1")
_SAMPLES = Needs(lambda args: args.lmbda or args.seq_kd, "sampling: lmbda above 0, or seq_kd", only_warns=True)


@dataclass
class TeacherOptions:
    """The options that name a separate teacher model."""

    teacher_model_name_or_path: str | None = option(None, "The teacher, unless the trainer is given teacher_model.")
    teacher_model_revision: str | None = option(None, "The teacher's branch, tag or commit.")
    teacher_model_init_kwargs: Kwargs = option(None, "Keyword arguments for the teacher's from_pretrained.")


@dataclass
class DistillationConfig(TeacherOptions, UnscoredOptions, OnlineConfig):
    """Options for `DistillationTrainer`, with the names and defaults of TRL's."""

    beta: UnitFloat = option(1.0, _BETA)
    num_generations: Annotated[int, _ONE_SAMPLE] = inherited(1)
    num_generations_eval: Annotated[int | None, NoEffect("Evaluation samples once for each prompt.")] = inherited()
    generation_batch_size: Annotated[int | None, _ONE_SAMPLE] = inherited()
    steps_per_generation: Annotated[int | None, _ONE_SAMPLE] = inherited()
    num_iterations: Annotated[int, _ONE_SAMPLE] = inherited()

    has_generation_batch = False


@dataclass
class GKDConfig(RolloutOptions, TeacherOptions, SFTConfig):
    """Options for `GKDTrainer`, with the names and defaults of TRL's."""

    lmbda: UnitFloat = option(0.5, "The share of steps on which the student writes the completions.")
    seq_kd: Annotated[bool, _OFF_POLICY] = option(
        False, "On steps where the student does not sample, train on the teacher's completions, not the dataset's."
    )
    beta: UnitFloat = option(0.5, _BETA)
    temperature: Annotated[PositiveFloat, _SAMPLES] = option(0.9, "Divides the logits in sampling, not in the loss.")
    max_new_tokens: Annotated[PositiveInt, _SAMPLES] = option(128, "The most tokens in a sampled completion.")
    disable_dropout: bool = option(True, "Train the student without dropout.")
    generation_kwargs: Annotated[Kwargs, _SAMPLES] = option(
        None, "Gives stop_strings, or overrides temperature or max_new_tokens."
    )
    max_staleness: Annotated[int, _SAMPLES] = inherited()
    loss_type: Annotated[str, _OTHER_LOSS] = inherited()
    completion_only_loss: Annotated[bool | None, Refused(_LAST_ANSWER, lambda value: value is not False)] = inherited()
    assistant_only_loss: Annotated[bool, Refused(_LAST_ANSWER)] = inherited()
    dataset_text_field: Annotated[str, Refused(_LAST_ANSWER)] = inherited()
    packing: Annotated[bool, Refused(_LAST_ANSWER)] = inherited()
    packing_strategy: Ignored[str] = inherited()
    eval_packing: Annotated[bool | None, NoEffect("GKD packs no rows.", SWITCH)] = inherited()
    remove_unused_columns: Ignored[bool] = option(True, "No effect: only the columns that make the rows are read.")
    label_smoothing_factor: Annotated[float, _ONLY_SFT] = inherited()
    neftune_noise_alpha: Annotated[float | None, _ONLY_SFT] = inherited()
    dataset_kwargs: Annotated[dict[str, Any] | str | None, Refused(_LAST_ANSWER)] = inherited()

    def validate(self) -> None:
        super().validate()
        self._check_vllm()
        self.sampling_options()

    def sampling_options(self) -> dict[str, Any]:
        return apply_generation_kwargs(self, {name: name for name in ("temperature", "max_new_tokens")})

    @property
    def samples_from_policy(self) -> bool:
        return self.lmbda > 0

    def make_format(self, context: int | None = None, *, held_out: bool = False) -> AnsweredFormat:
        return AnsweredFormat(max_length=self.resolve_max_length(context), truncation_mode=self.truncation_mode)
