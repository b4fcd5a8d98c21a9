"""The options of simple self-distillation."""

from dataclasses import dataclass
from typing import Any, ClassVar

from burnish.errors import InputError
from burnish.trainers.config import option
from burnish.trainers.ledger import POSITIVE, SWITCH, Ledger, honoured
from burnish.trainers.self_distillation_config import OwnSamplesConfig
from burnish.trainers.teacher_config import UNSCORED_LEDGER

_PAPER = {"temperature": 1.6, "top_k": 20, "top_p": 0.8}  # what its authors sample instruction-tuned models with
_PAPER_TEXT = ", ".join(f"{name}={value}" for name, value in _PAPER.items())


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
