"""Writes and reads the files of sharded tensors. It is slow to import, so only a run that has such tensors does."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import Tensor

from burnish.distributed.world import World
from burnish.errors import InputError
from burnish.model.parallel.shards import num_parts
from burnish.runtime.serialization import ShardRef

_FILE_BYTES = 2**30  # the writer holds a whole file in memory, more than once


def write_shards(tensors: dict[str, Tensor], folder: Path, world: World) -> None:
    """Write this rank's shards, of which any that several ranks hold is written once. All raise if one fails.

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
    """Reads shards without the help of any other rank, and the files' headers only once."""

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
        """Leave empty shards out: the reader takes a tensor's size from the offsets, and theirs mean nothing."""
        plan = super().create_local_plan()
        self.plan = replace(plan, items=[i for i in plan.items if i.tensor_data and all(i.tensor_data.chunk.sizes)])
        return self.plan

    def transform_object(self, write_item: dcp.WriteItem, object: Any) -> Any:
        return object.contiguous()


@contextmanager
def _unwrapping_errors() -> Iterator[None]:
    """Raise a failure as it is, since torch wraps it in an exception that `except Exception` misses."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        try:
            yield
        except dcp.CheckpointException as error:
            raise error.failures[min(error.failures)][0] from None
