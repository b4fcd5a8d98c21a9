"""The options of simple self-distillation."""

from dataclasses import dataclass
from typing import ClassVar

from burnish.trainers.config import option
from burnish.trainers.ledger import SWITCH, Ledger, honoured
from burnish.trainers.self_distillation_config import OwnSamplesConfig
from burnish.trainers.teacher_config import UNSCORED_LEDGER


@dataclass
class SSDConfig(OwnSamplesConfig):
    """Options for `SSDTrainer`, with the names and defaults of TRL's."""

    num_generations: int = option(1, "Completions sampled for each prompt.")
    temperature: float = option(1.0, "Divides the logits in sampling. The loss is at temperature 1.")
    filter_empty: bool = option(True, "Skip samples that are empty, or one line of under 10 characters.")
    sample_from_live_model: bool = option(False, "Sample from the model being trained, not from its initial weights.")

    _ledger: ClassVar[Ledger] = (
        OwnSamplesConfig._ledger | UNSCORED_LEDGER | honoured("filter_empty sample_from_live_model", SWITCH)
    )

    @property
    def _samples_from_policy(self) -> bool:
        return bool(self.sample_from_live_model)
