"""Files and datasets, to rows, to token sequences, and the order in which training visits them."""

from burnish.data.order import Order
from burnish.data.preferences import PreferenceFormat, encode_preferences
from burnish.data.prompts import PromptRow, Prompts, encode_prompts
from burnish.data.rows import Rows
from burnish.data.sources import as_rows, load_rows
from burnish.data.store import Examples
from burnish.data.supervised import SupervisedFormat, encode_supervised

__all__ = [
    "Examples",
    "Order",
    "PreferenceFormat",
    "PromptRow",
    "Prompts",
    "Rows",
    "SupervisedFormat",
    "as_rows",
    "encode_preferences",
    "encode_prompts",
    "encode_supervised",
    "load_rows",
]
