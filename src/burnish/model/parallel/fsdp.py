"""A policy whose layers are sharded with FSDP2, and perhaps split by tensor parallelism, on one device mesh.

A forward pass is a collective: all ranks must make the same number of them, under the same weights.
"""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from burnish.errors import InputError
from burnish.model.backbone import backbone_of
from burnish.model.checks import Capabilities, check_miniature
from burnish.model.hooks import carry_gradient_hooks, has_gradient_hooks
from burnish.model.layers import attached, decoder_layers
from burnish.model.layouts import Layout
from burnish.model.load import base_model
from burnish.model.parallel.gathering import ShardedPolicy, Sharding, skeleton
from burnish.model.parallel.shards import local
from burnish.model.parallel.tensor_parallel import TensorPlan
from burnish.model.weights import ShardedWeights
from burnish.sequence import Prompt


class FsdpPolicy(ShardedPolicy):
    """Shards `model`, which may be on the CPU and mapped from its files: only one layer is ever whole on the device."""

    def __init__(self, model: Any, sharding: Sharding, **options: Any) -> None:
        if getattr(model, "is_quantized", False):
            raise InputError("A quantized model cannot be sharded. Leave out FSDP and tensor parallelism.")
        dtype, pool = sharding.dtype, sharding.pool
        if sharding.frozen:
            model.requires_grad_(False)
        if dtype == torch.float32 and not sharding.align_frozen:
            _widen_constants(base_model(model))
        unsharded = skeleton(model)
        self._outputs: list[Tensor] = []
        if pool:
            _replace_frozen(model, lambda name, like: torch.empty_like(like, device="meta", dtype=pool[name].dtype))
        hooked = {name: parameter for name, parameter in model.named_parameters() if has_gradient_hooks(parameter)}
        per_head = _shard(model, sharding)
        for name, parameter in hooked.items():
            carry_gradient_hooks(parameter, model.get_parameter(name))
        if pool is not None:  # before the first forward pass, at which FSDP2 takes hold of the shards
            _replace_frozen(model, lambda name, own: pool.setdefault(name, own.detach()))
        model.register_forward_hook(self._note_output)
        self._parts = [module for module in model.modules() if isinstance(module, FSDPModule)]
        self._fsdp = FsdpWeights(model, sharding.device)
        super().__init__(model, sharding, weights=self._fsdp, unsharded=unsharded, **options)
        self.partial = [p for module in per_head for p in module.parameters() if p.requires_grad]

    def _check_capabilities(self) -> Capabilities:
        """Check a small copy, since an experiment that fails halfway would leave the ranks out of step."""
        self.backbone = backbone_of(self.model)
        return check_miniature(base_model(self.unsharded_model))

    def check_media(self, prompt: Prompt, what: str, layout: Layout | None = None) -> None:
        """Rehearse the trial on each rank alone first, since it may fail halfway on one of them."""
        if self._needs_media_trial(prompt, layout) and self._mesh.parallel.tensor == 1:
            with self._fsdp.without_collectives():
                super().check_media(prompt, what, layout)
            self.vision.needs_rows = any(self._mesh.world.gather(self.vision.needs_rows)) or None
        super().check_media(prompt, what, layout)

    @contextmanager
    def running(self, *, dropout: bool = False, own_attention: bool = False) -> Iterator[None]:
        with super().running(dropout=dropout, own_attention=own_attention):
            try:
                yield
            except BaseException:
                self._fsdp.end_pass()
                raise
            finally:
                self._outputs.clear()
                for part in self._parts:
                    part.reshard()

    def backward(self, value: Tensor, *, last: bool = True, media: bool = False) -> None:
        self.model.set_requires_gradient_sync(last or not self.defers_reduction)
        self.model.set_requires_all_reduce(last)
        # FSDP2 starts its backward pass at the model's output, which the head bypasses. And it needs a gradient for
        # the same parameters on every rank, though only some may have had an image for the vision tower.
        outside = [p for p in self.model.parameters() if p.requires_grad and not hasattr(p, "device_mesh")]
        nothing = sum(tensor.flatten()[:0].sum() for tensor in self._outputs + (outside if media else []))
        (value * self._mesh.data_size + nothing).backward()  # it averages over ranks, and losses are sums

    def _note_output(self, _: nn.Module, args: object, output: Any) -> None:
        if torch.is_grad_enabled() and (logits := getattr(output, "logits", None)) is not None:
            self._outputs[:] = [logits]


class FsdpWeights(ShardedWeights):
    """Weights that FSDP2 has sharded. This is the only class that touches FSDP2's private state."""

    def __init__(self, model: Any, device: torch.device) -> None:
        super().__init__(model)
        self._state = model._get_fsdp_state()
        self._offloaded_from = device if any(master.device.type != device.type for master in self.masters) else None

    @contextmanager
    def using(self, name: str) -> Iterator[None]:
        self._await_uploads(name)
        with super().using(name):
            try:
                yield
            finally:
                self._await_uploads(name)

    def _await_uploads(self, name: str) -> None:
        """The GPU reads offloaded shards in its own time, and must be done before the CPU trades them."""
        if self._offloaded_from is not None and name != "policy":
            torch.cuda.synchronize(self._offloaded_from)

    @contextmanager
    def without_collectives(self) -> Iterator[None]:
        """Within this, passes that are not a step's last run the same code and need no other rank.

        They compute with this rank's shards, repeated, so their numbers and gradients are not the model's.
        """
        alone = dict.fromkeys(self._groups, _NoExchange())
        with attached("_all_gather_comm", alone), attached("_reduce_scatter_comm", alone):
            yield

    @property
    def _groups(self) -> list[Any]:
        parts = [module for module in self._model.modules() if hasattr(module, "_get_fsdp_state")]
        return list(filter(None, (part._get_fsdp_state()._fsdp_param_group for part in parts)))

    def end_pass(self) -> None:
        """End a pass after an error. FSDP2 would take the next for the rest of it, and never reduce its gradients."""
        if self._state._is_root and hasattr(self._model, "reset_iter_state"):
            self._model.reset_iter_state()

    def discard_gradients(self) -> None:
        """Forget the gradients that FSDP2 holds whole, to be reduced with the last micro-batch's."""
        self.end_pass()
        if self._state._state_ctx.post_backward_final_callback_queued:
            raise InputError("This torch cannot go on after an error in a sharded backward pass. Use 2.13 or newer.")
        for group in self._groups:
            group._partial_reduce_output = None
            for held in group.fsdp_params:
                held.unsharded_accumulated_grad = None
                if hasattr(held, "_unsharded_param"):
                    held.unsharded_param.grad = None


class _NoExchange:
    """Stands in for FSDP2's all-gather and reduce-scatter, and fills the result with this rank's own numbers."""

    def allocate(self, size: Iterable[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, *_: object, **__: object) -> None:
        part = input_tensor[: len(output_tensor)].clone()  # the two may overlap
        output_tensor.view(-1, len(part)).copy_(part)


def _widen_constants(model: Any) -> None:
    """Recompute in fp32 the constants that a model built in bf16 has rounded, such as the scale of its embeddings."""
    computed = dict(model.named_non_persistent_buffers())
    if rounded := [name for name, buffer in computed.items() if buffer.dtype in (torch.bfloat16, torch.float16)]:
        with init_empty_weights(include_buffers=False), torch.random.fork_rng(devices=[]):
            copied = type(model)._from_config(copy.deepcopy(model.config), dtype=torch.float32)
        for name in rounded:
            computed[name].data = copied.get_buffer(name)


def _replace_frozen(model: nn.Module, other: Callable[[str, Tensor], Tensor]) -> None:
    """Replace each frozen parameter by `other` of it, which is given its name without peft's wrappers."""
    fresh = {
        parameter: nn.Parameter(other(name.replace(".base_layer", ""), parameter), False)
        for name, parameter in model.named_parameters()
        if not parameter.requires_grad
    }
    named = {name: fresh[p] for name, p in model.named_parameters(remove_duplicate=False) if p in fresh}
    model.load_state_dict(named, strict=False, assign=True)


def _shard(model: Any, sharding: Sharding) -> list[nn.Module]:
    """Shard the model, and return the modules whose gradients must still be added up over tensor-parallel ranks."""
    mesh, device, dtype = sharding.mesh, sharding.device, sharding.dtype
    parallel, devices, layers = mesh.parallel, mesh.devices(device), decoder_layers(base_model(model))
    plan = TensorPlan(model, layers, devices["tensor"]) if parallel.tensor > 1 else None
    offload = CPUOffloadPolicy(pin_memory=device.type == "cuda") if parallel.cpu_offload else OffloadPolicy()
    # The embeddings, the head and any vision tower stay in the root's group, which is gathered for the whole pass.
    for module in [*layers, model]:
        for parameter in module.parameters():
            if local(parameter) is parameter and not parameter.is_meta:
                wanted = torch.float32 if parameter.requires_grad else dtype
                parameter.data = parameter.data.to(device, wanted if parameter.is_floating_point() else None)
                if parameter.requires_grad or sharding.align_frozen:
                    mesh.world.align(parameter.data)
        if plan and module is not model:
            plan.split(module)
        fully_shard(
            module,
            mesh=devices["replicas", "shards"] if parallel.replicas > 1 else devices["shards"],
            reshard_after_forward=parallel.reshard_after_forward and module is not model,
            mp_policy=MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False),
            offload_policy=offload,
        )
    return plan.per_head if plan else []
