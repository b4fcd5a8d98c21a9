"""The options that decide the tokens of labelled completions, as KTO takes them. No trainer reads them."""

from dataclasses import dataclass
from typing import ClassVar

from burnish.data import Format, UnpairedFormat
from burnish.trainers.dpo_config import DPOConfig


@dataclass
class UnpairedConfig(DPOConfig):
    """For `burnish inspect`."""

    _format_class: ClassVar[type[Format]] = UnpairedFormat
