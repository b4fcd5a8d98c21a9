"""The options of a reference model that follows the trained one, for every method that has a reference."""

from dataclasses import dataclass

from burnish.configs.base import Condition, option
from burnish.configs.options import SWITCH, at_least, honoured, number

SHARE = number(lambda value: 0 <= value <= 1, "from 0 to 1")
REFERENCE_LEDGER = (
    honoured("sync_ref_model", SWITCH)
    | honoured("ref_model_mixup_alpha", SHARE)
    | honoured("ref_model_sync_steps", at_least(1))
)


@dataclass
class ReferenceOptions:
    """Goes before the config among a class's bases, so that its fields come after `output_dir`."""

    sync_ref_model: bool = option(False, "Move the reference towards the model now and then.")
    ref_model_mixup_alpha: float = option(0.6, "The share of the way that it moves each time.")
    ref_model_sync_steps: int = option(512, "Steps between two such moves.")

    @property
    def _sync_tunings(self) -> Condition:
        return "ref_model_mixup_alpha ref_model_sync_steps", self.sync_ref_model, "sync_ref_model"
