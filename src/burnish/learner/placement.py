"""Loads a model as a policy: whole on each rank where it fits, and otherwise sharded. What cannot fit is refused."""

import os
import warnings
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from burnish.distributed.mesh import Mesh, Parallel, prepare_cuda
from burnish.distributed.world import World, world
from burnish.errors import InputError
from burnish.learner.megatron.support import refuse, require_engine, require_supported
from burnish.learner.micro_batches import MicroBatchRunner
from burnish.model.hardware import choose_device, choose_dtype, keep_freed_memory
from burnish.model.hub_kernels import asks_for_kernels
from burnish.model.layouts import LAYOUTS, Layout
from burnish.model.load import ModelSource, load_model
from burnish.model.memory.loading import refusing_too_large
from burnish.model.memory.machine import Machine
from burnish.model.memory.meta import bytes_on, must_shard, planner_before_loading, size_before_loading
from burnish.model.memory.report import require_room
from burnish.model.memory.workload import MemoryOptions, Workload
from burnish.model.overflow import load_in_range
from burnish.model.parallel.gathering import Sharding
from burnish.model.policy import Policy
from burnish.model.quantized import asks_to_quantize
from burnish.runtime.logs import log

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Placement:
    """The ranks, the device and the precision that a learner's models are loaded for."""

    mesh: Mesh
    device: torch.device
    dtype: torch.dtype
    fp16_asked: bool = False  # otherwise a model that overflows in fp16 gets fp32
    fixed_machine: Machine | None = None  # the memory to plan for, if it is not to be measured each time

    @staticmethod
    def choose(
        device: str | torch.device | None, bf16: bool | None, parallel: Parallel | None, fp16: bool | None = None
    ) -> "Placement":
        if parallel and parallel.engine == "megatron":
            fp16 = refuse("fp16") if fp16 else False
        prepare_cuda(parallel.engine if parallel else "torch")
        mesh = Mesh(parallel, world()) if parallel else Mesh()  # first, since joining selects this rank's GPU
        place = choose_device(device)
        kinds, dtypes = zip(*mesh.world.gather((place.type, choose_dtype(place, bf16, fp16))), strict=True)
        if len(set(kinds)) > 1:
            raise InputError(
                f"Rank {kinds.index('cuda')} has a GPU and rank {kinds.index('cpu')} has none. Give each rank one, or "
                "set use_cpu."
            )
        dtype = dtypes[0] if len(set(dtypes)) == 1 else torch.float32  # ranks exchange tensors of this type
        if place.type == "cpu":
            keep_freed_memory()
        elif mesh.world.size > 1:
            _require_own_gpu(mesh.world, place)
        return Placement(mesh, place, dtype, bool(fp16))

    def policy(
        self,
        source: ModelSource,
        *,
        layout: Layout | None = None,
        trained: bool,
        pool: dict[str, torch.Tensor] | None = None,
        quiet: bool = False,
        workload: Workload | None = None,
        memory_options: MemoryOptions | None = None,
        **loading: Any,
    ) -> Policy:
        """Load a model as a policy. `loading` goes to `load_model`.

        Models with the same frozen weights, read from files, may have one `pool`. Where they are spread over ranks,
        the first puts its part of those weights there, and the others compute with that.
        """
        world, parallel = self.mesh.world, self.mesh.parallel
        given = isinstance(source, nn.Module) and pool is None
        options: dict[str, Any] = {"layout": layout, "quiet": quiet}
        sharding = Sharding(self.mesh, self.device, self.dtype, frozen=not trained, align_frozen=given, pool=pool)
        note, shards = None, self._must_shard(source, trained, loading)
        if pool is None:
            shards = self._plan(source, shards, workload or Workload(trains=trained), memory_options, loading)
        if parallel.engine == "megatron":
            policy = self._on_megatron(source, sharding, loading, options)
            note = (
                f"Megatron: {parallel.tensor} tensor-parallel ranks x {parallel.pipeline} pipeline stages x "
                f"{self.mesh.data_size} shares of the data."
            )
        elif shards:
            from burnish.model.parallel.fsdp import FsdpPolicy  # slow to import

            model, dtype = self._load(source, _CPU, tried=pool is not None, trained=trained, mapped=True, **loading)
            policy = FsdpPolicy(model, replace(sharding, dtype=dtype), **options)
            note = f"The weights are sharded over {world.size // parallel.replicas} ranks."
        else:
            model, dtype = self._load(source, self.device, tried=pool is not None, trained=trained, **loading)
            for parameter in model.parameters():  # what was drawn at random may differ between ranks
                if given or (trained and parameter.requires_grad):
                    world.align(parameter.data)
            with refusing_too_large(model, self.device):
                policy = Policy(model, dtype, frozen=not trained, **options)
            if parallel.shard and trained:
                note = "The weights are not sharded, since there is only one process."
        if note and not quiet:
            log.info(note)
        # Equal on all ranks, since they decide how the work is partitioned and cut.
        slowest = max(world.gather(policy.capabilities.fastest_layout), key=LAYOUTS.index)
        policy.capabilities = replace(policy.capabilities, fastest_layout=slowest)
        free = self.machine()
        policy.spare_memory = int(free.capacity - free.used)
        return policy

    def machine(self) -> Machine:
        return self.fixed_machine or Machine.present(self.device, self.mesh.world)

    def sharding(self, shard: bool) -> "Placement":
        """Return a placement that has this choice made for it. Megatron spreads every model in its own way."""
        if self.mesh.parallel.engine == "megatron":
            return self
        return replace(self, mesh=replace(self.mesh, parallel=replace(self.mesh.parallel, shard=shard)))

    def for_shared_base(self, source: ModelSource, **loading: Any) -> tuple["Placement", bool]:
        """Decide once for all adapters on this base. Returns that placement, and whether it shards them."""
        if self.mesh.parallel.engine == "megatron":
            return self, True
        shards = self._plan(
            source, self._must_shard(source, True, loading), Workload(), None, loading, any_adapter=True
        )
        return self.sharding(shards), shards

    @property
    def runner_class(self) -> type[MicroBatchRunner]:
        if self.mesh.parallel.engine != "megatron":
            return MicroBatchRunner
        from burnish.learner.megatron.runner import MegatronRunner

        return MegatronRunner

    def _load(
        self, source: ModelSource, device: torch.device, *, tried: bool = False, **loading: Any
    ) -> tuple[Any, torch.dtype]:
        """Return the model, and the dtype that it can compute in. A shared base has been `tried` in it already."""

        def load(dtype: torch.dtype) -> Any:
            model = load_model(source, device, dtype, **loading)
            self.mesh.world.barrier()  # another machine's download may take longer than NCCL would wait
            return model

        if tried:
            return load(self.dtype), self.dtype
        return load_in_range(source, load, self.dtype, asked=self.fp16_asked, world=self.mesh.world)

    def _on_megatron(
        self, source: ModelSource, sharding: Sharding, loading: dict[str, Any], options: dict[str, Any]
    ) -> Policy:
        require_engine(self.mesh.parallel, self.device)
        if asks_to_quantize(loading.get("init_kwargs") or {}):
            refuse("a quantized model")
        model, _ = self._load(source, _CPU, trained=not sharding.frozen, mapped=True, **loading)
        require_supported(model, self.mesh.parallel)
        with warnings.catch_warnings(action="ignore"):  # it misses Transformer Engine and Apex, which are not used
            from burnish.learner.megatron.policy import MegatronPolicy

        return MegatronPolicy(model, sharding, **options)

    def _must_shard(self, source: ModelSource, trained: bool, loading: dict[str, Any]) -> bool | None:
        options = loading.get("init_kwargs") or {}
        quantized = getattr(source, "is_quantized", False) or asks_to_quantize(options)
        if quantized and not trained:
            return False
        return must_shard(self.mesh.parallel, self.mesh.world.size, needs_whole=quantized or asks_for_kernels(options))

    def _plan(
        self,
        source: ModelSource,
        shards: bool | None,
        workload: Workload,
        options: MemoryOptions | None,
        loading: dict[str, Any],
        *,
        any_adapter: bool = False,
    ) -> bool:
        """Tell whether the model is to be sharded. One that cannot fit is refused before any weight is downloaded.

        An object is not refused, since its owner may yet freeze a part of it.
        """
        size, machine, world = size_before_loading(source, self.dtype, **loading), self.machine(), self.mesh.world
        sizes, there, others = zip(
            *world.gather((size, bytes_on(self.device, source), workload.other_bytes)), strict=True
        )
        if None in sizes:
            return bool(shards)
        size = sizes[0].with_lora() if any_adapter else sizes[0] if workload.trains else sizes[0].frozen()
        machine, workload = replace(machine, used=machine.used - min(there)), replace(workload, other_bytes=max(others))
        planner = planner_before_loading(size, workload, options, machine, self.mesh.parallel, world.size, shards)
        if not isinstance(source, nn.Module):
            require_room(planner, os.fspath(source))
        return planner.size.is_sharded


def _require_own_gpu(ranks: World, device: torch.device) -> None:
    gpus = ranks.gather(str(torch.cuda.get_device_properties(device).uuid))
    for rank, used in enumerate(gpus):
        if (other := gpus.index(used)) != rank:
            raise InputError(f"Ranks {other} and {rank} are on the same GPU. Start one process for each GPU.")
