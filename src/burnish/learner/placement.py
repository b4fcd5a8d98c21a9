"""Loads a model as a policy: whole on each rank where it fits, and otherwise sharded."""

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
from burnish.model import budgets
from burnish.model.hardware import choose_device, choose_dtype, free_memory, keep_freed_memory
from burnish.model.hub_kernels import asks_for_kernels
from burnish.model.layouts import LAYOUTS, Layout
from burnish.model.load import ModelSource, has_adapter, load_model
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

    @staticmethod
    def choose(device: str | torch.device | None, bf16: bool | None, parallel: Parallel | None) -> "Placement":
        prepare_cuda(parallel.engine if parallel else "torch")
        mesh = Mesh(parallel, world()) if parallel else Mesh()  # first, since joining selects this rank's GPU
        place = choose_device(device)
        kinds, dtypes = zip(*mesh.world.gather((place.type, choose_dtype(place, bf16))), strict=True)
        if len(set(kinds)) > 1:
            raise InputError(
                f"Rank {kinds.index('cuda')} has a GPU and rank {kinds.index('cpu')} has none. Give each rank one, or "
                "set use_cpu."
            )
        dtype = torch.float32 if torch.float32 in dtypes else dtypes[0]  # ranks exchange tensors of this type
        if place.type == "cpu":
            keep_freed_memory()
        elif mesh.world.size > 1:
            _require_own_gpu(mesh.world, place)
        return Placement(mesh, place, dtype)

    def policy(
        self,
        source: ModelSource,
        *,
        layout: Layout | None = None,
        trained: bool,
        pool: dict[str, torch.Tensor] | None = None,
        quiet: bool = False,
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
        note = None
        if parallel.engine == "megatron":
            policy = self._on_megatron(source, sharding, loading, options)
            note = (
                f"Megatron: {parallel.tensor} tensor-parallel ranks x {parallel.pipeline} pipeline stages x "
                f"{self.mesh.data_size} shares of the data."
            )
        elif self._shards(source, trained, loading):
            from burnish.model.parallel.fsdp import FsdpPolicy  # slow to import

            model = self._load(source, _CPU, trained=trained, mapped=True, **loading)
            policy = FsdpPolicy(model, sharding, **options)
            note = f"The weights are sharded over {world.size // parallel.replicas} ranks."
        else:
            model = self._load(source, self.device, trained=trained, **loading)
            for parameter in model.parameters():  # what was drawn at random may differ between ranks
                if given or (trained and parameter.requires_grad):
                    world.align(parameter.data)
            policy = Policy(model, self.dtype, frozen=not trained, **options)
            if parallel.shard and trained:
                note = "The weights are not sharded, since there is only one process."
        if note and not quiet:
            log.info(note)
        # Equal on all ranks, since they decide how the work is partitioned and cut.
        slowest = max(world.gather(policy.capabilities.fastest_layout), key=LAYOUTS.index)
        policy.capabilities = replace(policy.capabilities, fastest_layout=slowest)
        policy.spare_memory = min(world.gather(policy.spare_memory // self._num_sharing))
        return policy

    def for_shared_base(self, source: ModelSource, **loading: Any) -> tuple["Placement", bool]:
        """Decide once for all adapters on this base. Returns that placement, and whether it shards them."""
        if self.mesh.parallel.engine == "megatron":
            return self, True
        shard = self._shards(source, True, loading | {"peft_config": "any"})
        return replace(self, mesh=replace(self.mesh, parallel=replace(self.mesh.parallel, shard=shard))), shard

    @property
    def runner_class(self) -> type[MicroBatchRunner]:
        if self.mesh.parallel.engine != "megatron":
            return MicroBatchRunner
        from burnish.learner.megatron.runner import MegatronRunner

        return MegatronRunner

    def _load(self, source: ModelSource, device: torch.device, **loading: Any) -> Any:
        model = load_model(source, device, self.dtype, **loading)
        self.mesh.world.barrier()  # another machine's download may take longer than NCCL would wait
        return model

    def _on_megatron(
        self, source: ModelSource, sharding: Sharding, loading: dict[str, Any], options: dict[str, Any]
    ) -> Policy:
        require_engine(self.mesh.parallel, self.device)
        if asks_to_quantize(loading.get("init_kwargs") or {}):
            refuse("a quantized model")
        model = self._load(source, _CPU, trained=not sharding.frozen, mapped=True, **loading)
        require_supported(model, self.mesh.parallel)
        with warnings.catch_warnings(action="ignore"):  # it misses Transformer Engine and Apex, which are not used
            from burnish.learner.megatron.policy import MegatronPolicy

        return MegatronPolicy(model, sharding, **options)

    @property
    def _num_sharing(self) -> int:
        return self.mesh.world.local_size if self.device.type == "cpu" else 1

    def _shards(self, source: ModelSource, trained: bool, loading: dict[str, Any]) -> bool:
        parallel, world = self.mesh.parallel, self.mesh.world
        quantized = getattr(source, "is_quantized", False) or asks_to_quantize(loading.get("init_kwargs") or {})
        if quantized and not trained:
            return False
        if parallel.tensor > 1 or parallel.cpu_offload:
            return True
        needs_whole = quantized or asks_for_kernels(loading.get("init_kwargs") or {})
        if world.size == 1 or parallel.shard is not None or needs_whole:
            return world.size > 1 and bool(parallel.shard)
        if isinstance(source, nn.Module):
            model = source
        else:
            options: dict[str, Any] = loading | {"peft_config": None}
            with torch.random.fork_rng(devices=[]):
                model = load_model(source, _CPU, self.dtype, mapped=True, **options)
        in_full = trained and loading.get("peft_config") is None and not has_adapter(model)
        num_trained = sum(p.numel() for p in model.parameters() if in_full and p.requires_grad)
        num_frozen = sum(p.numel() for p in model.parameters()) - num_trained
        free = free_memory(self.device) / self._num_sharing
        return any(world.gather(budgets.needs_sharding(num_trained, num_frozen, self.dtype, free)))


def _require_own_gpu(ranks: World, device: torch.device) -> None:
    gpus = ranks.gather(str(torch.cuda.get_device_properties(device).uuid))
    for rank, used in enumerate(gpus):
        if (other := gpus.index(used)) != rank:
            raise InputError(f"Ranks {other} and {rank} are on the same GPU. Start one process for each GPU.")
