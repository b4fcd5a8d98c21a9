"""Runs forward passes, backward passes and optimizer steps on token ids. It adds losses up, and never divides them."""

import math
import os
import weakref
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from burnish.distributed.collectives import together
from burnish.distributed.mesh import Parallel
from burnish.errors import InputError
from burnish.learner import gradients, offloading, optimizer_step
from burnish.learner.batch_losses import BatchLoss, BatchRunner
from burnish.learner.compiling import TRIAL_TOKENS, compile_if_correct
from burnish.learner.memory import MemoryBudget
from burnish.learner.micro_batches import MicroBatchRunner
from burnish.learner.placement import Placement
from burnish.learner.storage import LearnerStorage
from burnish.model.hardware import reclaim_memory
from burnish.model.layouts import Layout
from burnish.model.load import ModelSource
from burnish.model.memory.meta import with_other_models
from burnish.model.memory.workload import MemoryOptions, Workload
from burnish.model.parallel.shards import local
from burnish.model.policy import Policy
from burnish.objectives.loss import Head, Loss, Scores
from burnish.objectives.metrics import Metrics, combine
from burnish.runtime.logs import log
from burnish.sequence import Sequence, Unit


class Result:
    """What one `forward_backward` measured. The numbers stay on the device until they are read."""

    def __init__(self, parts: list[Metrics], counts: dict[str, float]) -> None:
        self.statistics, self._counts = parts, counts

    @cached_property
    def metrics(self) -> dict[str, float]:
        """The "loss", the loss's own metrics, and "tokens/total" and "tokens/computed": before and after sharing."""
        return {"loss": 0.0} | combine(self.statistics) | self._counts


class Learner:
    """Trains a causal language model, given as a hub name, a folder or an object.

    Every option left at `None` chooses itself. `layout`, `micro_batch_tokens`, checkpointing, offloading and `compile`
    change speed and memory only, and a `workload` tells what to plan for. `dropout=False` turns all dropout off. With
    `scalar_head`, the model is a classifier with one label, such as a reward model or a critic, and gives `values`.
    `stop_tokens` are those that it will be taught to end on: it is made able to learn them, and saved with them.

    With `parallel`, the processes of the run act as one learner: all make the same calls, and get the same results.
    """

    def __init__(
        self,
        model: ModelSource,
        *,
        peft_config: Any = None,
        model_init_kwargs: Mapping[str, Any] | None = None,
        trust_remote_code: bool = False,
        device: str | torch.device | None = None,
        bf16: bool | None = None,
        fp16: bool | None = None,
        dropout: bool = True,
        layout: Layout | None = None,
        micro_batch_tokens: int | None = None,
        activation_checkpointing: bool | None = None,
        activation_offloading: bool | None = None,
        optimizer_offloading: bool | None = None,
        router_aux_loss_coef: float | None = None,
        compile: bool | None = None,
        scalar_head: bool = False,
        parallel: Parallel | None = None,
        stop_tokens: Collection[int] = (),
        workload: Workload | None = None,
    ) -> None:
        options = MemoryOptions(
            micro_batch_tokens, activation_checkpointing, activation_offloading, optimizer_offloading, compile
        )
        placement = Placement.choose(device, bf16, parallel, fp16)
        workload = with_other_models(workload or Workload(), placement.device, placement.dtype)
        policy = placement.policy(
            model,
            layout=layout,
            trained=True,
            workload=workload,
            memory_options=options,
            peft_config=peft_config,
            init_kwargs=model_init_kwargs,
            trust_remote_code=trust_remote_code,
            scalar_head=scalar_head,
            stops=stop_tokens,
            lora_only=placement.mesh.parallel.engine == "megatron",
        )
        placement = placement.sharding(True) if policy.sharded else placement  # and so are the models beside it
        self._set_up(placement, policy, workload, options, dropout=dropout, router_aux_loss_coef=router_aux_loss_coef)
        if not dropout and any(isinstance(m, nn.Dropout) and m.p for m in self.model.modules()):
            log.info("Dropout is off, so that the same weights always give the same logprobs.")

    def _set_up(
        self,
        placement: Placement,
        policy: Policy,
        workload: Workload,
        options: MemoryOptions,
        *,
        dropout: bool,
        router_aux_loss_coef: float | None,
    ) -> None:
        self._placement, self.mesh, self.policy, self.model = placement, placement.mesh, policy, policy.model
        if not policy.weights.masters:
            raise InputError("No parameter of the model is trainable. Load an adapter with is_trainable=True.")
        self.optimizer: torch.optim.Optimizer = torch.optim.AdamW(policy.weights.masters, weight_decay=0, fused=True)
        self.is_offloaded, learner = False, weakref.proxy(self)  # so that deleting a learner frees its memory at once
        self.memory = MemoryBudget(
            policy, workload, options, placement.machine(), self.mesh, offload=lambda: learner.offload_optimizer()
        )
        self._router_weight, self._dropout = _router_weight(policy, router_aux_loss_coef), dropout
        self.attached: dict[str, Policy] = {}
        if options.compiles(self.memory.planner.size.parameters, policy.device.type):
            savings = self.memory.savings(TRIAL_TOKENS)
            compile_if_correct(policy, self.mesh, savings, dropout=dropout, router_loss=bool(self._router_weight))
        self.memory.measure_activations(dropout=dropout, router_loss=bool(self._router_weight))

    def plan_memory(self, workload: Workload) -> None:
        """Plan again for this work, with the memory that is free now that the other models are loaded."""
        reclaim_memory()
        self.zero_grad()
        stepped = sum(local(parameter).numel() for parameter in optimizer_step.parameters_of(self.optimizer))
        workload = replace(workload, stepped=max(self.mesh.world.gather(stepped)))
        self.memory.plan_for(workload, self._placement.machine(), self._state_on_device())

    def unallocated_bytes(self) -> float:
        """Return what the optimizer's state has yet to take on the device. All ranks call this together."""
        return max(0, self.memory.state_bytes - self._state_on_device())

    def _state_on_device(self) -> int:
        tensors = (local(each) for each in tree_leaves(list(self.optimizer.state.values())) if torch.is_tensor(each))
        here = sum(tensor.nbytes for tensor in tensors if tensor.device == self.policy.device)
        return max(self.mesh.world.gather(0 if self.is_offloaded else here))

    def offload_optimizer(self) -> None:
        """Keep the masters and the state of any optimizer in the host's memory from now on. No update changes."""
        offloading.offload(self.policy, self.optimizer)
        self.is_offloaded = True

    @torch.no_grad()
    def forward(
        self, sequences: Iterable[Sequence], head: Head | None = None, *, weights: str = "policy"
    ) -> list[Scores]:
        """Score each sequence without gradients, under the live weights or a snapshot. Results are on the CPU."""
        wanted = head or Head()
        units = self._checked(((sequence,) for sequence in sequences), wanted, weights)
        return self._runner().scores(units, wanted, weights)

    def forward_backward(self, units: Iterable[Unit | Sequence], loss: Loss | BatchLoss) -> Result:
        """Add the gradient of `loss`, summed over `units`, to what has accumulated since the last `optim_step`.

        A unit whose sequences all have the column `idle` set is known to have no gradient: it is only measured.
        """
        return self._run_loss(units, loss, learn=True)

    def measure(self, units: Iterable[Unit | Sequence], loss: Loss | BatchLoss) -> Result:
        """Report what `forward_backward` would, without dropout and without a gradient."""
        return self._run_loss(units, loss, learn=False)

    def _run_loss(self, units: Iterable[Unit | Sequence], loss: Loss | BatchLoss, *, learn: bool) -> Result:
        checked = self._checked(((unit,) if isinstance(unit, Sequence) else tuple(unit) for unit in units), loss.head)
        if not isinstance(loss, BatchLoss):
            return Result(*self._runner().losses(checked, loss, learn=learn))
        if self.mesh.parallel.engine == "megatron":
            raise InputError(
                "Megatron runs no padded batch, which your own loss, NEFTune and this collator's inputs all need. "
                'Use learner_backend="torch".'
            )
        runner = BatchRunner(**vars(self._runner()), loss=loss)
        runner.in_step |= self.mesh.world.size > 1
        return Result(*runner.batch_losses(checked, learn=learn))

    def _runner(self) -> MicroBatchRunner:
        reclaim_memory()
        self.policy.weights.follow_optimizer(optimizer_step.parameters_of(self.optimizer))
        if self.is_offloaded:  # the optimizer may be a new one, and parameters may have been unfrozen
            self.offload_optimizer()
        in_step = any(policy.sharded for policy in (self.policy, *self.attached.values()))
        return self._placement.runner_class(
            self.policy, self.policy_of, self.mesh, self.memory, self._router_weight, self._dropout, in_step
        )

    def optim_step(self, *, learning_rate: float | None = None, max_grad_norm: float | None = None) -> dict[str, float]:
        """Clip, step and zero. Returns "grad_norm", taken before clipping. A non-finite gradient is not applied."""
        if learning_rate is not None:
            for group in self.optimizer.param_groups:
                group["lr"] = learning_rate
        self.apply_gradient(norm := self.clip_gradient(max_grad_norm))
        self.zero_grad()
        return {"grad_norm": norm}

    def clip_gradient(self, max_grad_norm: float | None) -> float:
        """Scale the gradient down to at most this norm, and return the norm that it had."""
        reclaim_memory()
        norm = gradients.total_norm(self.policy, self.mesh)
        if math.isfinite(size := float(norm)) and max_grad_norm and size > max_grad_norm:
            gradients.clip(self.policy.weights.masters, max_grad_norm, norm)
        return size

    def apply_gradient(self, norm: float) -> None:
        """Step the optimizer, unless the gradient's `norm` is not finite. The gradient stays until `zero_grad`."""
        if not math.isfinite(norm):
            log.warning(f"The gradient norm is {norm}, so this step is skipped. If it recurs, lower the learning rate.")
            return
        if self.is_offloaded:
            offloading.step(self.optimizer, self.policy.device)
        else:
            optimizer_step.step(self.optimizer)
        self.policy.weights.refresh()
        self.policy.version += 1

    def zero_grad(self) -> None:
        """Forget the accumulated gradient, such as what an interrupted step left behind."""
        self.policy.weights.clear_gradients()

    def snapshot(self, name: str, *, mix: float = 1.0) -> None:
        """Keep the present weights under `name`, or move the weights of that name a share `mix` of the way to them."""
        if not 0 <= mix <= 1:
            raise InputError(f"mix={mix} is out of range: make it from 0 to 1.")
        if mix == 1:
            self.forget(name)
            self.policy.weights.snapshot(name)
        elif other := self.attached.get(name):
            other.weights.mix_from(self.model, mix)
        else:
            self.policy.weights.mix_into(_unreserved(name), mix)

    def forget(self, name: str) -> None:
        """Free a snapshot or an attached model."""
        self.attached.pop(_unreserved(name), None)
        self.policy.weights.forget(name)

    def policy_of(self, weights: str) -> Policy:
        """Return a snapshot or an attached model, in the form that a `Sampler` takes."""
        return self.policy if weights == "policy" else self.attached.get(weights) or self.policy.under(weights)

    def attach(
        self,
        name: str,
        model: ModelSource,
        *,
        trust_remote_code: bool = False,
        model_init_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        """Keep another model, frozen, under `name`. It must have the same vocabulary."""
        if isinstance(model, nn.Module) and not set(model.parameters()).isdisjoint(self.policy.weights.masters):
            raise InputError(f"The {name} model is the one being trained. Leave it out to use a frozen copy.")
        other = self._placement.policy(
            model,
            trained=False,
            workload=Workload(trains=False, other_bytes=self.unallocated_bytes()),
            init_kwargs=model_init_kwargs,
            trust_remote_code=trust_remote_code,
        )
        if other.vocab_size != self.policy.vocab_size:
            raise InputError(
                f"The {name} model has {other.vocab_size} tokens and the trained one {self.policy.vocab_size}. "
                "Use two models with the same tokenizer."
            )
        self.attached[_unreserved(name)] = other

    def refresh(self) -> None:
        """Pick up changes that were made to `model` from outside: edited weights, and parameters that were unfrozen."""
        self.policy.weights.follow_model()

    def save(self, folder: str | os.PathLike[str], *, optimizer: bool | None = None) -> None:
        """Write the fp32 masters, or the adapter, as `save_pretrained` does.

        Give `optimizer` to make the folder one that `load` reads. True adds the optimizer's state and the snapshots.
        All ranks must see the folder. Any mesh and number of them can load it.
        """
        self.storage.save(Path(folder), self.mesh.world, optimizer=optimizer)

    def load(self, folder: str | os.PathLike[str], *, optimizer: bool = True) -> None:
        """Take the trained weights from a folder that `save` wrote, and with `optimizer` all the rest too."""
        with together(self.mesh.world):
            self.storage.load(Path(folder), optimizer=optimizer)
        self.policy.weights.refresh()
        self.zero_grad()

    @property
    def storage(self) -> LearnerStorage:
        return LearnerStorage(self.policy, self.attached, self.optimizer, self.memory, self.is_offloaded)

    def _checked(self, units: Iterable[Unit], head: Head, weights: str = "policy") -> list[Unit]:
        checked, policy = list(units), self.policy_of(weights)
        for index, unit in enumerate(checked):
            for sequence in unit:
                policy.check(sequence, f"Sequence {index}")
                if head.reference and (reference := self.attached.get("reference")):
                    reference.check(sequence, f"The reference's sequence {index}")
                if head.divergence is not None:
                    teacher = sequence.teacher
                    if teacher.weights != unit[0].teacher.weights:
                        raise InputError(f"The sequences of unit {index} have different teachers. Split the unit.")
                    self.policy_of(teacher.weights).check(teacher.view or sequence, f"The teacher's sequence {index}")
        return checked


def _unreserved(name: str) -> str:
    if name == "policy":
        raise InputError("'policy' names the live weights: choose another name.")
    return name


def _router_weight(policy: Policy, asked: float | None) -> float:
    """Return the coefficient of a mixture of experts' load-balancing loss, and 0 for any other model."""
    config = policy.model.config.get_text_config()
    if not policy.backbone.has_router_loss:
        if asked:
            log.warning("router_aux_loss_coef has no effect: this model has no router loss.")
        return 0.0
    return (getattr(config, "router_aux_loss_coef", None) or 0.0) if asked is None else asked
