"""Keeps a learner's memory plan: makes it from what the loaded model takes, applies it, and tightens it if it fails."""

from collections.abc import Callable
from dataclasses import asdict, replace

import numpy as np
import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from burnish.distributed.mesh import Mesh
from burnish.model.layers import ActivationSavings
from burnish.model.memory.activations import Activations
from burnish.model.memory.footprint import Pass
from burnish.model.memory.machine import Machine
from burnish.model.memory.planner import Plan, Planner, Splitting
from burnish.model.memory.sizes import ModelSize
from burnish.model.memory.workload import MemoryOptions, Workload
from burnish.model.parallel.shards import local
from burnish.model.policy import Policy
from burnish.objectives.loss import Head
from burnish.runtime.logs import warn_once
from burnish.runtime.randomness import preserve_rng
from burnish.runtime.serialization import State
from burnish.sequence import Sequence

_PROBE_TOKENS = 32


class MemoryBudget:
    """Says how many tokens go into a micro-batch, and how each pass saves memory. All ranks build it together.

    `offload` moves the optimizer to the host. It is called once a plan needs that, and is never undone.
    """

    def __init__(
        self,
        policy: Policy,
        workload: Workload,
        options: MemoryOptions,
        machine: Machine,
        mesh: Mesh,
        *,
        offload: Callable[[], None] | None = None,
    ) -> None:
        self._policy, self._mesh, self._offload = policy, mesh, offload
        self._followed: State | None = None
        workload = replace(workload, other_bytes=max(mesh.world.gather(workload.other_bytes)))
        self._replan(Planner.estimating(self._size(), workload, options, machine, mesh.parallel))

    @property
    def planner(self) -> Planner:
        return self.plan.planner

    @property
    def budget(self) -> int:
        return self.plan.splitting.tokens

    @property
    def most(self) -> int:
        """The budget for sequences that share a long prefix."""
        return self.plan.splitting.tokens_with_prefix

    @property
    def state_bytes(self) -> float:
        """What the optimizer's state takes on the device, once it has any."""
        return 0 if self.planner.offloaded else self.planner.optimizer_state

    def savings(self, tokens: int) -> ActivationSavings:
        """Return how a pass over this many tokens is to save memory. Without gradients it has nothing to recompute."""
        # A sharded model keeps its gradients elsewhere until the end of a step.
        is_first = not self._policy.sharded and all(master.grad is None for master in self._policy.weights.masters)
        savings = self.planner.savings(Pass(tokens, is_first), self.plan.splitting)
        return savings if torch.is_grad_enabled() else ActivationSavings(mlp_tile=savings.mlp_tile)

    def measure_activations(self, *, dropout: bool, router_loss: bool) -> None:
        """Plan again, with what the model's layers keep in a trial pass in place of the estimate."""
        policy, size = self._policy, self.planner.size
        sizes = (policy.bytes_per_token, 0) if policy.bytes_per_token else _kept_bytes(policy, dropout, router_loss)
        per_token, fixed = map(max, zip(*self._mesh.world.gather(sizes), strict=True))
        estimate = Activations.estimate(size, policy.device.type, compiled=bool(policy.kernels.forwards))
        self._replan(replace(self.planner, activations=estimate.measured(per_token, fixed, size.num_layers)))

    def plan_for(self, workload: Workload, machine: Machine, state: int) -> None:
        """Plan again, for memory as it is now. `state` is what the optimizer has on the device already."""
        offloaded = self.planner.offloaded and machine.device_type != "cpu"
        size, replica = self._size(), self._policy.replica_bytes * bool(workload.sampled_rows)  # counted by the planner
        held = machine.used - state - replica + size.master_bytes * offloaded
        machine = replace(machine, host=machine.host + self.planner.offloadable * offloaded)
        self._replan(replace(self.planner, size=size, workload=workload, machine=machine, held=held))

    def state_dict(self) -> State:
        """Return the choices that decide the order of summation. No other saving changes a bit."""
        return asdict(self.plan.splitting) | {"idle_memory": self._policy.idle_memory}

    def load_state_dict(self, state: State) -> None:
        self._followed = state
        self._replan(self.planner)

    def shrink(self, tokens: int, *, divisible: bool) -> bool:
        """Plan for less after `tokens` did not fit. False when there is nothing left to give up."""
        self._followed, failed = None, Pass(tokens, is_first=self.planner.workload.step_tokens <= tokens)
        before = self._choices(failed)
        self._adopt(self.planner.after_failure(self.plan.splitting, failed, divisible=divisible))
        return divisible or self._choices(failed) != before

    def _size(self) -> ModelSize:
        """Count only the trained numbers that are on the device, and on every rank the most that any has."""
        policy = self._policy
        here = (p for p in policy.model.parameters() if p.requires_grad and p.device.type == policy.device.type)
        trained = max(self._mesh.world.gather(sum(local(parameter).numel() for parameter in here)))
        return replace(ModelSize.of(policy.model, policy.dtype), trained=trained, is_sharded=policy.sharded)

    def _choices(self, work: Pass) -> object:
        return self.planner.savings(work, self.plan.splitting), self.planner.offloaded, self.plan.splitting.head_rows

    def _replan(self, planner: Planner) -> None:
        if (plan := planner.plan()).savings.mlp_tile and not self._policy.mlps:  # which takes a trial to know
            plan = (planner := replace(planner, can_tile=False)).plan()
        self._adopt(self._following(planner, plan))

    def _adopt(self, plan: Plan) -> None:
        if plan.planner.offloaded and self._offload:
            self._offload()
        policy, self.plan = self._policy, plan
        policy.chunk_rows, policy.defers_reduction = plan.splitting.head_rows, plan.splitting.defers_reduction
        policy.spare_memory, policy.idle_memory = int(plan.spare), int(plan.idle)

    def _following(self, planner: Planner, own: Plan) -> Plan:
        """Return the plan that sums as a saved run did, unless only `own` fits."""
        if (saved := self._followed) is None:
            return own
        same = planner.plan(Splitting(**{name: saved[name] for name in asdict(own.splitting).keys() & saved.keys()}))
        if own.fits and not same.fits:
            warn_once(
                "The saved run's micro-batches do not fit in the memory that is free now, so they are split otherwise. "
                "The run goes on with the same mathematics, but cannot repeat the last bits of an unbroken one."
            )
            return own
        if self._policy.device.type == "cuda":  # where a sampler must not count on memory that is gone
            return same
        return replace(same, spare=saved["spare_memory"]["policy"], idle=saved.get("idle_memory", same.idle))


def _kept_bytes(policy: Policy, dropout: bool, router_loss: bool) -> tuple[float, float]:
    """Measure what a forward pass keeps for each token, and what it keeps at any length, such as converted weights."""
    short = min(policy.kernels.length(_PROBE_TOKENS), (policy.max_positions or 2**16) // 2)
    once, twice = (_kept_by_pass(policy, length, dropout, router_loss) for length in (short, 2 * short))
    return (twice - once) / short, max(0, 2 * once - twice)


def _kept_by_pass(policy: Policy, length: int, dropout: bool, router_loss: bool) -> int:
    """Count the bytes that are saved for the backward pass, leaving out the weights. None of them is really kept."""
    kept: dict[StorageWeakRef, int] = {}

    def keep(tensor: Tensor) -> Tensor | None:
        if not tensor.dim():  # FlexAttention differentiates its soft cap on scalars, within the forward pass
            return tensor.detach()
        part = getattr(local(tensor), "elem", local(tensor))  # the result of a collective comes wrapped
        if not part.is_sparse:  # as the update of some adapters is, which does not grow with the tokens
            kept[StorageWeakRef(part.untyped_storage())] = part.untyped_storage().nbytes()
        return None

    probe = Sequence(np.ones(length, dtype=np.int64), np.array([length - 1]), np.array([0]))
    hooks = torch.autograd.graph.saved_tensors_hooks(keep, lambda _: _)
    with preserve_rng(policy.device), policy.running(dropout=dropout), torch.enable_grad(), hooks:
        policy.score([probe], Head(entropy=True), router_loss=router_loss)
        for parameter in policy.model.parameters():
            kept.pop(StorageWeakRef(local(parameter).untyped_storage()), None)
    return sum(kept.values())
