"""Stores a tree of state whose tensors may be spread over ranks, so that any other number of ranks can read it."""

import math
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.utils._pytree import tree_map_only, tree_map_with_path

from burnish.distributed.collectives import on_first
from burnish.distributed.world import World
from burnish.errors import InputError
from burnish.model.parallel.shards import fill, is_spread, local, num_parts
from burnish.runtime.serialization import SHARDS_SUFFIX, ShardRef, load_state, save_state

_FILE_BYTES = 2**30  # the writer holds a whole file in memory, more than once
_MOST_SENT = 1024  # numbers in a tensor that is handed to the first rank, and not written by its own


def write_shards(tensors: dict[str, Tensor], folder: Path, world: World) -> None:
    """Each rank writes its own parts, and a part that several hold is written once. All raise if one fails.

    A tensor on the meta device is another rank's to write.
    """
    files, size = {}, 0
    for key, tensor in tensors.items():
        files[key] = 1 + size // _FILE_BYTES
        size += tensor.numel() * tensor.element_size() // num_parts(tensor)
    writer = dcp.HuggingFaceStorageWriter(str(folder), files, save_distributed=True)
    planner = _Planner(flatten_state_dict=False)
    own = {key: tensor for key, tensor in tensors.items() if not tensor.is_meta}
    with _unwrapping_errors():
        dcp.save(own, storage_writer=writer, planner=planner, process_group=world.group, no_dist=world.size == 1)


class ShardReader(dcp.HuggingFaceStorageReader):
    """Needs no other rank, and reads the files' headers once."""

    def __init__(self, folder: Path) -> None:
        super().__init__(str(folder))
        self._headers = super().read_metadata() if folder.is_dir() else dcp.Metadata({})

    def read_metadata(self) -> dcp.Metadata:
        return self._headers

    def fill(self, target: Tensor, saved: ShardRef) -> None:
        chunks = getattr(self._headers.state_dict_metadata.get(saved.key), "chunks", [])
        if sum(math.prod(chunk.sizes) for chunk in chunks) != math.prod(saved.shape):  # torch would leave a gap unread
            raise InputError(f"{self.path} lacks part of {saved.key}. It needs the files of all ranks that saved it.")
        planner = dcp.DefaultLoadPlanner(flatten_state_dict=False)
        with _unwrapping_errors():
            dcp.load({saved.key: target}, storage_reader=self, planner=planner, no_dist=True)


class _Planner(dcp.DefaultSavePlanner):
    def create_local_plan(self) -> dcp.SavePlan:
        """Without empty parts: the reader takes a tensor's size from its parts' offsets, and theirs mean nothing."""
        plan = super().create_local_plan()
        self.plan = replace(plan, items=[i for i in plan.items if i.tensor_data and all(i.tensor_data.chunk.sizes)])
        return self.plan

    def transform_object(self, write_item: dcp.WriteItem, object: Any) -> Any:
        return object.contiguous()


@contextmanager
def _unwrapping_errors() -> Iterator[None]:
    """torch wraps any failure in an exception that `except Exception` misses."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        try:
            yield
        except dcp.CheckpointException as error:
            raise error.failures[min(error.failures)][0] from None


@dataclass(frozen=True)
class _OnOneRank:
    tensor: Tensor  # on the meta device on all the others


def merge_ranks(own: dict[Any, Any], world: World) -> dict[Any, Any]:
    """All ranks' entries as one tree for `store`, whose large tensors stay where they are."""

    def hollow(tensor: Tensor) -> Any:
        return _OnOneRank(tensor.to("meta")) if tensor.numel() > _MOST_SENT else tensor.cpu()

    def held(tensor: Tensor) -> Any:
        return _OnOneRank(tensor) if tensor.numel() > _MOST_SENT else tensor

    entries = {key: entry for each in world.gather(tree_map_only(Tensor, hollow, own)) for key, entry in each.items()}
    return entries | tree_map_only(Tensor, held, own)


def extract_shards(tree: Any) -> tuple[Any, dict[str, Tensor]]:
    """The tree with notes, and the spread tensors by their paths in it."""
    spread: dict[str, Tensor] = {}

    def note(path: Any, value: Any) -> Any:
        if isinstance(value, _OnOneRank):
            value = value.tensor
        elif not (isinstance(value, Tensor) and is_spread(value) and type(local(value)) is Tensor):
            return value
        key = "/".join(str(part).strip("[']") for part in path)
        spread[key] = value.detach()
        return ShardRef(key, list(value.shape), value.dtype)

    return tree_map_with_path(note, tree), spread


def store(tree: Any, path: Path, world: World) -> None:
    """All ranks call this. What is not spread is taken from the first."""
    (noted, spread), folder = extract_shards(tree), path.with_suffix(SHARDS_SUFFIX)

    def write_tree() -> None:
        shutil.rmtree(folder, ignore_errors=True)  # another layout's files would be read with the new ones
        save_state(noted, path, has_apart=bool(spread))

    on_first(world, write_tree)
    if spread:
        from burnish.learner.sharded_state import write_shards

        write_shards(spread, folder, world)


class StoredState:
    """What `store` wrote. No tensor of `tree` is in memory until it is read."""

    def __init__(self, path: Path) -> None:
        self.tree, self._folder = load_state(path, mapped=True), path.with_suffix(SHARDS_SUFFIX)

    def read(self, saved: Tensor | ShardRef, like: Any) -> Tensor:
        """A tensor of the tree, spread as `like` is. If that is not spread, the result may still be the mapped file."""
        if isinstance(saved, Tensor) and not is_spread(like):
            return saved
        target: Any = _empty(saved, like)
        if isinstance(saved, ShardRef):
            self._shards.fill(target, saved)
        else:
            fill(target, saved)
        return target

    @cached_property
    def _shards(self) -> Any:
        from burnish.learner.sharded_state import ShardReader

        return ShardReader(self._folder)


def _empty(saved: Tensor | ShardRef, like: Any) -> Tensor:
    if not is_spread(like):
        return torch.empty(saved.shape, dtype=saved.dtype, device=like.device)
    if list(saved.shape) == list(like.shape):
        return torch.empty_like(like, dtype=saved.dtype)
    return like.new_empty(saved.shape, dtype=saved.dtype)  # whole on every rank, as a factored moment may be
