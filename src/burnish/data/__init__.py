"""Reads files and datasets as rows, encodes those as token sequences, and orders them for training."""

from burnish.data.encoding.encode import EncodeSettings, encode_rows
from burnish.data.encoding.prompts import PromptRow, Prompts, encode_prompts
from burnish.data.formats.base import Format
from burnish.data.formats.prompts import PromptFormat
from burnish.data.formats.supervised import SupervisedFormat
from burnish.data.order import Order
from burnish.data.readers.rows import Rows
from burnish.data.sources import as_rows, load_rows
from burnish.data.store.examples import Examples

__all__ = [
    "EncodeSettings",
    "Examples",
    "Format",
    "Order",
    "PromptFormat",
    "PromptRow",
    "Prompts",
    "Rows",
    "SupervisedFormat",
    "as_rows",
    "encode_prompts",
    "encode_rows",
    "load_rows",
]
