"""Describes how the processes of a run divide a model and a step among them."""

import os
from dataclasses import dataclass
from functools import cache
from typing import Literal, TypeVar

import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from burnish.distributed.world import ALONE, World, require_group
from burnish.errors import InputError

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Parallel:
    """The parallelism of a run. The ranks that `tensor` and `pipeline` leave over each take a share of the data."""

    shard: bool | None = None  # the weights, with FSDP2. None: only if they do not fit one device
    replicas: int = 1  # whole copies of the sharded weights, as in hybrid sharding
    tensor: int = 1  # ranks that split each layer
    pipeline: int = 1  # ranks that each hold some of the layers
    cpu_offload: bool = False
    reshard_after_forward: bool = True
    engine: Literal["torch", "megatron"] = "torch"


def prepare_cuda(engine: str) -> None:
    """Set CUDA's variables. Call this before joining the other ranks, which starts CUDA and has it read them.

    Megatron overlaps a layer's all-reduce with its computing only if kernels start in the order of their calls.
    """
    if engine == "megatron" and not torch.cuda.is_initialized():
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")


@dataclass(frozen=True)
class Mesh:
    """The ranks arranged as pipeline x replicas x shards x tensor, so that those that talk most are neighbours."""

    parallel: Parallel = Parallel()
    world: World = ALONE

    def __post_init__(self) -> None:
        parallel, size = self.parallel, self.world.size
        if min(parallel.replicas, parallel.tensor, parallel.pipeline) < 1:
            raise InputError("The numbers of replicas, tensor-parallel ranks and pipeline stages must be at least 1.")
        if parallel.pipeline > 1 and parallel.engine != "megatron":
            raise InputError("Pipeline stages need Megatron. Choose that engine, or shard the model with FSDP.")
        if size % (needed := parallel.replicas * parallel.tensor * parallel.pipeline):
            raise InputError(
                f"{parallel.replicas} replicas x {parallel.tensor} tensor-parallel ranks x {parallel.pipeline} "
                f"pipeline stages need a multiple of {needed} processes, not {size}. Start that many."
            )

    @property
    def data_size(self) -> int:
        return self.world.size // (self.parallel.tensor * self.parallel.pipeline)

    @property
    def data_rank(self) -> int:
        return self.world.rank // self.parallel.tensor % self.data_size

    def gather(self, value: T) -> list[T]:
        """Return one value for each share of the data, from a rank that has seen the model's output for it."""
        tensor, rank = self.parallel.tensor, self.world.rank
        senders = range(self.world.size - self.data_size * tensor, self.world.size, tensor)
        values = self.world.gather([value] if rank in senders else [])
        return [sent for each in values for sent in each]

    def devices(self, device: torch.device) -> DeviceMesh:
        parallel = self.parallel
        shards = self.data_size // parallel.replicas
        return _device_mesh(device.type, (parallel.pipeline, parallel.replicas, shards, parallel.tensor))


@cache
def _device_mesh(device_type: str, shape: tuple[int, ...]) -> DeviceMesh:
    require_group()
    return init_device_mesh(device_type, shape, mesh_dim_names=("pipeline", "replicas", "shards", "tensor"))
