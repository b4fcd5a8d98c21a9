"""The original chat templates that TRL ships, split by family, each with a small tokenizer that knows its markers.

Probing is developed on one half of the families, so that the other half can tell whether it generalises.
"""

import re
from importlib.util import find_spec
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if "_training" not in path.stem)
BOS, EOS = "<bos>", "<eos>"

_RELATIVES = {"deepseekv": "deepseek", "diffusion": "gemma", "smollm": "smol", "smolvlm": "smol"}
_MARKER = re.compile(r"<[^<>\s{}'+~=]{1,40}>|\[/?[A-Z][A-Z_]+\]")


def family(name):
    stem = re.match("[a-z]+", name)[0]
    return _RELATIVES.get(stem, stem)


# Other tests use these two families, so they cannot be held out. The rest alternate in sorted order.
_PINNED = {"qwen", "smol"}
_DEVELOPED = _PINNED | set(sorted({family(name) for name in NAMES} - _PINNED)[::2])
DEVELOPMENT = [name for name in NAMES if family(name) in _DEVELOPED]
HELD_OUT = [name for name in NAMES if family(name) not in _DEVELOPED]


def source(name):
    return (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


def byte_tokenizer(template=None, *, special=(), plain=(), **options):
    """A byte-level tokenizer with a few merges, some of which straddle the end of a prompt."""
    merges = [("Ċ", "Ċ"), ("Ġ", "a"), ("a", "n"), (":", "Ġ"), (">", "Ċ")]
    words = sorted(pre_tokenizers.ByteLevel.alphabet()) + ["".join(pair) for pair in merges]
    backend = Tokenizer(models.BPE({word: i for i, word in enumerate(words)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(list(special))
    backend.add_tokens([AddedToken(token, normalized=False) for token in plain])
    options = {"bos_token": BOS, "eos_token": EOS} | options
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **options)


def tokenizer_for(name):
    """A tokenizer with this template, and every marker in it registered as a special token."""
    template = source(name)
    return byte_tokenizer(template, special=sorted(set(_MARKER.findall(template))))
