"""Stores a tree of state whose tensors may be spread over ranks, so that any other number of ranks can read it."""

import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only, tree_map_with_path

from burnish.distributed.collectives import on_first
from burnish.distributed.world import World
from burnish.model.parallel.shards import fill, is_spread, local
from burnish.runtime.serialization import SHARDS_SUFFIX, ShardRef, load_state, save_state

_MOST_SENT = 1024  # numbers in a tensor that is handed to the first rank, and not written by its own


def store(tree: Any, path: Path, world: World) -> None:
    """Write the tree. All ranks call this together, and what is not sharded is taken from the first."""
    (noted, spread), folder = extract_shards(tree), path.with_suffix(SHARDS_SUFFIX)

    def write_tree() -> None:
        shutil.rmtree(folder, ignore_errors=True)  # another mesh's files would be read with the new ones
        save_state(noted, path, has_shard_refs=bool(spread))

    on_first(world, write_tree)
    if spread:
        from burnish.learner.shard_files import write_shards

        write_shards(spread, folder, world)


class StoredState:
    """Reads what `store` wrote. No tensor of `tree` is in memory until it is read."""

    def __init__(self, path: Path) -> None:
        self.tree, self._folder = load_state(path, mapped=True), path.with_suffix(SHARDS_SUFFIX)

    def read(self, saved: Tensor | ShardRef, like: Any) -> Tensor:
        """Read a tensor of the tree, sharded as `like` is. If that is not, the result may still be the mapped file."""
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
        from burnish.learner.shard_files import ShardReader

        return ShardReader(self._folder)


def merge_ranks(own: dict[Any, Any], world: World) -> dict[Any, Any]:
    """Merge all ranks' entries into one tree for `store`, whose large tensors stay where they are."""

    def on_meta(tensor: Tensor) -> Any:
        return _OnOneRank(tensor.to("meta")) if tensor.numel() > _MOST_SENT else tensor.cpu()

    def held(tensor: Tensor) -> Any:
        return _OnOneRank(tensor) if tensor.numel() > _MOST_SENT else tensor

    entries = {key: entry for each in world.gather(tree_map_only(Tensor, on_meta, own)) for key, entry in each.items()}
    return entries | tree_map_only(Tensor, held, own)


def extract_shards(tree: Any) -> tuple[Any, dict[str, Tensor]]:
    """Replace the tree's sharded tensors by references. Also returns those tensors, by their paths in it."""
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


@dataclass(frozen=True)
class _OnOneRank:
    tensor: Tensor  # on the meta device on all the others


def _empty(saved: Tensor | ShardRef, like: Any) -> Tensor:
    if not is_spread(like):
        return torch.empty(saved.shape, dtype=saved.dtype, device=like.device)
    if list(saved.shape) == list(like.shape):
        return torch.empty_like(like, dtype=saved.dtype)
    return like.new_empty(saved.shape, dtype=saved.dtype)  # whole on every rank, as a factored moment may be
