"""Adds up what a run holds on its device at each moment. Sizes are in bytes, and lengths in tokens."""

import math
from dataclasses import dataclass, field
from functools import cached_property

from burnish.distributed.mesh import Parallel
from burnish.model.layers import ActivationSavings
from burnish.model.memory.activations import Activations
from burnish.model.memory.limits import DEVICES, DeviceLimits, can_merge_adapters, largest_cache, usual_cache
from burnish.model.memory.machine import Machine
from burnish.model.memory.sizes import ModelSize
from burnish.model.memory.workload import Workload

_DEFERRED_SHARE = 0.25  # of the spare memory that a sharded model's whole gradients may take


@dataclass(frozen=True)
class Pass:
    """One micro-batch, forward and backward."""

    tokens: int
    is_first: bool  # of a step, and so gains its gradients only as it frees its activations


@dataclass(frozen=True, kw_only=True)
class Footprint:
    size: ModelSize
    activations: Activations
    workload: Workload
    machine: Machine
    held: float  # on the device throughout: all weights, with the masters counted there, and what others have taken
    parallel: Parallel = field(default_factory=Parallel)
    offloaded: bool = False  # whether the masters and the optimizer's state are on the host

    @property
    def device(self) -> DeviceLimits:
        return DEVICES[self.machine.device_type]

    @property
    def gradients(self) -> int:
        return 4 * self.size.trained * self.workload.trains

    @cached_property
    def optimizer_state(self) -> float:
        stepped = min(self.size.trained, self.workload.stepped)
        embedded = min(self.size.table * self.size.trains_embeddings, stepped)
        return self.workload.state_bytes(stepped, embedded) * self.workload.trains

    @property
    def offloadable(self) -> float:
        return self.size.master_bytes + self.optimizer_state

    @cached_property
    def essential(self) -> float:
        """What must be on the device from step to step."""
        others = self.workload.other_bytes + sum(other.copy_of(self.size) for other in self.workload.others)
        saved = self.offloadable if self.offloaded and self.machine.device_type != "cpu" else 0
        return self.held + others + self._gathered + self.optimizer_state - saved

    @cached_property
    def spare(self) -> float:
        """What the weights, the gradients and the optimizer leave, for activations or for a sampler."""
        return self.machine.capacity - self.essential - self.gradients - self.deferred

    @cached_property
    def resident(self) -> float:
        """What is on the device from step to step, with the copies that are kept for speed where there is room."""
        return self.essential + self.deferred + self._merged

    @cached_property
    def deferred(self) -> float:
        """A sharded model's whole gradients, if it has room to reduce them only once in a step."""
        if not self.size.is_sharded or self.parallel.engine == "megatron":
            return 0
        whole = 4 * self.size.all_trained / self.parallel.tensor
        return whole if whole < _DEFERRED_SHARE * (self.machine.capacity - self.essential - self.gradients) else 0

    def layer_inputs(self, tokens: int) -> float:
        return tokens * self.size.num_layers * self.activations.inputs

    def pass_peak(self, work: Pass, head_rows: int, savings: ActivationSavings) -> float:
        """Return the most that gradients and activations take at any moment of a micro-batch, or of its update."""
        size, each, tokens, tiled = self.size, self.activations, work.tokens, savings.mlp_tile > 0
        logits = min(head_rows, math.ceil(tokens * self.workload.target_share)) * size.vocab_size
        head = logits * each.logit[self.workload.compares_distributions]
        if not self.workload.trains:
            return max(tokens * each.forward[tiled], head)
        inputs = 0 if savings.offloaded else tokens * savings.recomputed * each.inputs
        layers = (max(size.num_layers, 1) - savings.recomputed) * (tokens * each.kept + each.fixed)
        # A weight's gradient exists in the dtype of computing before it is added, as does a 4-bit weight in use.
        table = size.itemsize * size.table * size.trains_embeddings
        matrix = size.itemsize * size.largest_linear * bool(size.bits or size.trains_layers)
        matrix += 12 * size.largest_linear * (tiled and size.trains_layers)  # the sums over an MLP's tiles
        tied = table * size.is_tied  # the head's part waits for the embeddings'
        earlier = 0 if work.is_first else self.gradients
        top = tokens * max(each.final_norm[tiled], each.backward * bool(layers)) + matrix
        moments = {
            "head": earlier + inputs + layers + tokens * each.beside_head[tiled] + table + max(head, 2 * table),
            "top layer": earlier + inputs + layers + tied + top,
            "embeddings": self.gradients + tied + table + tokens * each.inputs,
            "update": self.gradients + self._update,
        }
        if savings.recomputed:
            layer = max(tokens * each.recomputed[tiled], min(tokens, savings.mlp_tile) * each.tile) + each.fixed
            above = self.gradients * (1 - savings.recomputed / size.num_layers)
            moments["top recomputed layer"] = max(earlier, above) + inputs + tied + layer + matrix
            moments["bottom layer"] = self.gradients + tied + layer + matrix
        return max(moments.values())

    @cached_property
    def cache(self) -> float:
        """The sampler's keys and values, if every completion reaches its limit and there is room for them."""
        limit = usual_cache(largest_cache(self.machine.capacity - self.resident), self.spare, self.machine.device_type)
        return max(0.0, min(self._sampled_rows * self.workload.cached_tokens * self.size.cache_bytes_per_token, limit))

    @property
    def sampling_peak(self) -> float:
        logits = self._sampled_rows * self.size.vocab_size * (4 + self.size.itemsize)
        prefill = min(self._sampled_rows * self.workload.longest, self.device.engine.prefill_tokens)
        return self.cache + max(logits, prefill * self.activations.forward[0])

    @property
    def _sampled_rows(self) -> int:
        return min(self.workload.sampled_rows, self.device.engine.max_rows)

    @property
    def _update(self) -> float:
        """What an optimizer's step adds: a moment on its way to the host, or the temporaries of foreach kernels."""
        if self.machine.device_type == "cpu":
            return 0
        if self.offloaded:
            return 4 * max(self.size.table * self.size.trains_embeddings, self.size.largest_linear)
        return 4 * self.size.trained * self.workload.steps_by_foreach

    @property
    def _gathered(self) -> float:
        """What a sharded model holds whole: a copy to sample from, and in a pass two layers and all outside them."""
        size, parallel = self.size, self.parallel
        if not size.is_sharded:
            return 0
        replica = size.itemsize * size.parameters * bool(self.workload.sampled_rows)
        if parallel.engine == "megatron":  # which gathers nothing, and has gradients of its own
            return replica + self.gradients
        outside, layers = size.parameters - size.in_layers, size.in_layers / parallel.tensor
        active = 2 * layers / max(size.num_layers, 2)
        weights = outside + (active if parallel.reshard_after_forward else layers)
        return replica + size.itemsize * weights + 4 * (outside * size.trains_embeddings + active * size.trains_layers)

    @property
    def _merged(self) -> float:
        """The copy that the sampler merges an adapter into, if it has room for one."""
        size, merged = self.size, self.size.itemsize * self.size.linear
        merges = self.workload.sampled_rows and not (size.trains_layers or size.bits)
        return merged if merges and can_merge_adapters(merged, self.spare) else 0
