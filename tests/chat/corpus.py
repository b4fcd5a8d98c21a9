"""The original chat templates that TRL ships, split by family, each with a small tokenizer that knows its markers.

A new inference is developed on one half of the families, so that the other half can tell whether it generalises.
"""

import copy
import functools
import json
import re
from importlib.util import find_spec
from itertools import product
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.utils.chat_template_utils import render_jinja_template

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if "_training" not in path.stem)
BOS, EOS = "<bos>", "<eos>"
VOCABULARIES = ("all", "roles")

_CALL = {"type": "function", "id": "abcdefghi", "function": {"name": "f"}}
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


def tokenizer_for(name, vocabulary="all"):
    """A tokenizer with this template, whose special tokens are all its markers, or those of "roles" and turn ends."""
    return byte_tokenizer(source(name), special=sorted(markers(name, vocabulary)))


@functools.cache
def markers(name, vocabulary):
    """Markers are also read off renders, since a template may put one together from pieces."""
    question, answer = ({"role": role, "content": "Words"} for role in ("user", "assistant"))
    calls = answer | {"content": "", "tool_calls": [_CALL, _CALL]}
    result = {"role": "tool", "content": "Result", "name": "f", "tool_call_id": _CALL["id"]}
    chats = [[{"role": "system", "content": "Words"}, question], [question, answer], [question, answer, question]]
    plain = set(_MARKER.findall("".join(render_somehow(name, chat) for chat in chats)))
    turn = _after_call(name, [question, calls]) or _after_call(name, [question, calls | {"tool_calls": [_CALL]}])
    followed = _after_call(name, [question, calls | {"tool_calls": [_CALL]}, result]).rpartition("Result")[0]
    if vocabulary == "all":
        return plain | set(
            _MARKER.findall(source(name) + render_somehow(name, [question], prompt=True) + turn + followed)
        )
    in_turn = _MARKER.findall(turn)
    end_of_turn = [marker for marker in in_turn[-1:] if in_turn.count(marker) == 1]
    role_of_result = [marker for marker in _MARKER.findall(followed) if marker not in in_turn][:1]
    found = {marker for marker in end_of_turn + role_of_result if not re.fullmatch(r"</?\w+>", marker)}
    return {marker for marker in plain | found if not re.search("think|thought|reason", marker, re.IGNORECASE)}


def _after_call(name, messages):
    return render_somehow(name, messages).partition("Value")[2]


def render_somehow(name, messages, prompt=False, **variables):
    """The render of the first spelling that brings every message through, or nothing."""
    for parts, empty, write in product((False, True), ("", None), (dict, json.dumps)):
        spelt = copy.deepcopy(messages)
        for message in spelt:
            text = message["content"]
            message["content"] = [{"type": "text", "text": text}] if parts and text else text or empty
            for call in message.get("tool_calls", ()):
                call["function"]["arguments"] = write({"key": "Value"})
        try:
            (text,), _ = render_jinja_template(
                [spelt],
                chat_template=source(name),
                add_generation_prompt=prompt,
                bos_token=BOS,
                eos_token=EOS,
                **variables,
            )
        except Exception:
            continue
        if all(("Value" if "tool_calls" in message else message["content"]) in text for message in messages):
            return text
    return ""
