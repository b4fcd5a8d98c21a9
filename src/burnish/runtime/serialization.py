"""Stores a tree of plain values, tensors, arrays and sequences in one safetensors file. Reading it runs no code.

The file's metadata holds the tree as JSON. Whatever JSON cannot say is an object with a single key that names its kind.
"""

import json
import os
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from burnish.errors import InputError, unknown_format
from burnish.sequence import Media, Sequence, Teacher

State = dict[str, Any]
FORMAT_VERSION = 2  # 1 has no `ShardRef`, and is written wherever that is enough
SHARDS_SUFFIX = ".shards"


@dataclass(frozen=True)
class ShardRef:
    """Stands for a tensor that is kept in parts, in the folder that has the file's name with `SHARDS_SUFFIX`."""

    key: str
    shape: list[int]
    dtype: torch.dtype


_RECORDS: dict[str, type] = {"sequence": Sequence, "teacher": Teacher, "media": Media, "apart": ShardRef}
_KINDS = {record: kind for kind, record in _RECORDS.items()}


class UnstorableError(InputError):
    """A value that only pickle could store."""


def save_state(tree: Any, path: str | os.PathLike[str], *, has_shard_refs: bool = False) -> None:
    """Store a tree of plain values, tensors, arrays and sequences."""
    outline, tensors = flatten(tree)
    on_cpu = {key: tensor.detach().to("cpu", memory_format=torch.contiguous_format) for key, tensor in tensors.items()}
    seen: set[int] = set()
    for key, tensor in on_cpu.items():  # safetensors refuses tensors that share memory
        if (memory := tensor.untyped_storage().data_ptr()) in seen or not tensor.is_contiguous():
            on_cpu[key] = tensor.clone(memory_format=torch.contiguous_format)
        seen.add(memory)
    save_file(
        on_cpu, path, {"format_version": str(FORMAT_VERSION if has_shard_refs else 1), "tree": json.dumps(outline)}
    )


def load_state(path: str | os.PathLike[str], *, mapped: bool = False) -> Any:
    """Load a tree. `mapped` tensors take no memory, but they read from the file: copy any that is to outlast it."""
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
        if int(metadata["format_version"]) > FORMAT_VERSION:
            raise unknown_format(path, metadata["format_version"], FORMAT_VERSION)
        tensors = {key: tensor if mapped else tensor.clone() for key, tensor in file.get_tensors().items()}
        return unflatten(json.loads(metadata["tree"]), tensors)


def flatten(tree: Any) -> tuple[Any, dict[str, Tensor]]:
    """Return the tree's outline, and its tensors by their paths in it. One that occurs twice is kept once."""
    tensors: dict[str, Tensor] = {}
    keys: dict[int, str] = {}

    def outline(value: Any, path: str) -> Any:
        if _is_dense(value):
            if id(value) not in keys:
                keys[id(value)] = key = path if path not in tensors else f"{path}#{len(tensors)}"
                tensors[key] = value if isinstance(value, Tensor) else torch.tensor(value)
            return {"tensor" if isinstance(value, Tensor) else "array": keys[id(value)]}
        if isinstance(value, torch.dtype):
            return {"dtype": dtype_name(value)}
        if isinstance(value, np.generic):
            return value.item()
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, list | tuple):
            items = [outline(item, f"{path}/{index}") for index, item in enumerate(value)]
            return items if isinstance(value, list) else {"tuple": items}
        if isinstance(value, dict):
            return {"dict": [[outline(key, path), outline(item, f"{path}/{key}")] for key, item in value.items()]}
        if kind := _KINDS.get(type(value)):
            return {kind: {f.name: outline(getattr(value, f.name), f"{path}/{f.name}") for f in fields(value)}}
        raise UnstorableError(f"{path.strip('/')} is a {type(value).__name__}, which cannot be stored without pickle.")

    return outline(tree, ""), tensors


def unflatten(outline: Any, tensors: dict[str, Tensor]) -> Any:
    # Not a nested function that calls itself: that cycle would keep a mapped file open until the next collection.
    tree = partial(unflatten, tensors=tensors)
    match outline:
        case list():
            return list(map(tree, outline))
        case {"tensor": key}:
            return tensors[key]
        case {"array": key}:
            return tensors[key].numpy()
        case {"dtype": name}:
            return getattr(torch, name)
        case {"tuple": items}:
            return tuple(map(tree, items))
        case {"dict": pairs}:
            return dict(map(tree, pairs))
        case dict():
            [(kind, members)] = outline.items()
            return _RECORDS[kind](**{name: tree(member) for name, member in members.items()})
    return outline


def _is_dense(value: Any) -> bool:
    """Return whether `value` is only its numbers, which a subclass of Tensor, such as a quantized one, is not."""
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biuf"
    return type(value) in (Tensor, torch.nn.Parameter) and value.layout == torch.strided


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
