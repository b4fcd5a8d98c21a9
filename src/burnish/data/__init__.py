"""Files and datasets, to rows, to token sequences, and the order in which training visits them."""

from burnish.data.encoding import EncodeSettings, encode_rows
from burnish.data.formats import Format
from burnish.data.order import Order
from burnish.data.preferences import PreferenceFormat, RewardFormat, UnpairedFormat
from burnish.data.prompts import PromptFormat, PromptRow, Prompts, encode_prompts
from burnish.data.rows import Rows
from burnish.data.sources import as_rows, load_rows
from burnish.data.store import Examples
from burnish.data.supervised import SupervisedFormat

__all__ = [
    "EncodeSettings",
    "Examples",
    "Format",
    "Order",
    "PreferenceFormat",
    "PromptFormat",
    "PromptRow",
    "Prompts",
    "RewardFormat",
    "Rows",
    "SupervisedFormat",
    "UnpairedFormat",
    "as_rows",
    "encode_prompts",
    "encode_rows",
    "load_rows",
]
