"""Chooses how a run fits in memory, by arithmetic on sizes. No choice changes the mathematics.

The savings are taken in the order of what they cost: smaller chunks of the head, recomputing layers, the optimizer on
the host, the layers' inputs on the host, and an MLP in tiles. Sizes are in bytes, and lengths in tokens.
"""

import math
from bisect import bisect_left
from dataclasses import dataclass, field, replace
from functools import cached_property

from burnish.distributed.mesh import Parallel
from burnish.model.layers import ActivationSavings
from burnish.model.memory.activations import Activations
from burnish.model.memory.limits import DEVICES, FEWEST_TOKENS, PREFIXES, can_merge_adapters, largest_cache, usual_cache
from burnish.model.memory.machine import Machine
from burnish.model.memory.sizes import ModelSize
from burnish.model.memory.workload import MemoryOptions, Workload

HOST_SHARE = 0.9  # of the host's free memory that may be pinned
_DEFERRED_SHARE = 0.25  # of the spare memory that a sharded model's whole gradients may take
_LOGIT_BYTES, _DIVERGENCE_BYTES = 12, 32  # for each logit at the head's peak, and the same beside a teacher's
_RETRY_SHARE = 0.75  # of the activations for which memory ran out
_MOST_TOKENS = 2**24


@dataclass(frozen=True)
class Splitting:
    """The choices that decide the order of summation, and so the last bits of every result."""

    tokens: int  # in a micro-batch
    tokens_with_prefix: int  # in one whose sequences share a long prefix
    head_rows: int
    untiled_tokens: int = _MOST_TOKENS  # a longer pass runs its MLPs in tiles
    defers_reduction: bool = False  # whether a sharded model keeps its gradients whole until the end of a step


@dataclass(frozen=True)
class Plan:
    splitting: Splitting
    offloads_optimizer: bool
    largest: int  # the tokens in the largest micro-batch that is expected
    savings: ActivationSavings  # of that micro-batch
    fits: bool  # with a margin for fragmentation
    peak: float  # on the device
    host: float  # that is offloaded
    spare: float  # what the weights, the gradients and the optimizer leave for activations or for a sampler
    idle: float  # what even the peak of training leaves


@dataclass(frozen=True)
class Planner:
    size: ModelSize
    activations: Activations
    workload: Workload
    options: MemoryOptions
    machine: Machine
    held: float  # on the device throughout: all weights, with the masters counted there, and what others have taken
    parallel: Parallel = field(default_factory=Parallel)
    ceiling: float = math.inf  # on the activations of a pass, after memory has run out

    def plan(self, splitting: Splitting | None = None) -> Plan:
        """Return the cheapest plan that fits, or else the smallest. A `splitting` that is given is kept."""
        offloaded = min(self._optimizer_choices, key=lambda choice: self._cost(choice, splitting))
        splitting = splitting or self._splitting(offloaded)
        largest = self._largest(splitting.tokens_with_prefix if self._has_long_prefix(splitting) else splitting.tokens)
        savings = self.savings(largest, splitting, offloaded)
        resident, training = self._resident(offloaded), self._pass_peak(largest, splitting.head_rows, savings)
        spare = self.machine.capacity - resident - self._gradients
        idle = max(0.0, self._room(offloaded) - training)
        cache, sampling = self._sampling_peak(self.machine.capacity - resident, spare)
        return Plan(
            splitting=splitting,
            offloads_optimizer=offloaded,
            largest=largest,
            savings=savings,
            fits=training <= self._room(offloaded),
            peak=resident + max(training + cache * (cache <= idle), sampling),
            host=self._offloadable * offloaded + self._inputs(largest) * savings.offloaded,
            spare=spare + self._merged(offloaded),
            idle=idle,
        )

    def savings(self, tokens: int, splitting: Splitting, offloaded: bool) -> ActivationSavings:
        """Return the cheapest way to run a micro-batch of this size, or else the smallest."""
        ways = self._ways(tokens, offloaded, tiled=tokens > splitting.untiled_tokens)
        return next((way for way in ways if self._fits(tokens, splitting.head_rows, way, offloaded)), ways[-1])

    def after_failure(self, plan: Plan, tokens: int, *, divisible: bool) -> tuple["Planner", Plan]:
        """Plan for less, after a micro-batch of this size ran out of memory. It is halved if it is `divisible`."""
        splitting, offloaded, rows = plan.splitting, plan.offloads_optimizer, plan.splitting.head_rows
        failed = self._pass_peak(tokens, rows, self.savings(tokens, splitting, offloaded)) - self._gradients
        work = self.workload if divisible else replace(self.workload, longest=tokens, completion=0)
        planner = replace(self, workload=work, ceiling=min(self.ceiling, _RETRY_SHARE * failed))
        budget = max(1, min(splitting.tokens, tokens) // 2) if divisible else splitting.tokens
        untiled = min(splitting.untiled_tokens, planner._least_splitting(offloaded).untiled_tokens)
        rows = max(rows // 2, min(rows, FEWEST_TOKENS))
        return planner, planner.plan(Splitting(budget, budget, rows, untiled, splitting.defers_reduction))

    def least_peak(self) -> float:
        """Return the peak under every saving, on the longest example that is certain to come."""
        offloaded, tokens = self._optimizer_choices[-1], self.workload.longest
        ways = self._ways(tokens, offloaded, tiled=False) + self._ways(tokens, offloaded, tiled=True)
        least = min(self._pass_peak(tokens, self._head_choices[-1], way) for way in ways)
        return self._weights_and_state(offloaded) + least

    # The choices, each with the cheapest first.

    @cached_property
    def _optimizer_choices(self) -> list[bool]:
        if self.options.optimizer_offloading is not None:
            return [self.options.optimizer_offloading]
        if self.size.is_sharded or not self.workload.trains:
            return [False]
        return [False, True] if 0 < self._offloadable <= HOST_SHARE * self.machine.host else [False]

    @cached_property
    def _head_choices(self) -> list[int]:
        return [max(1, logits // max(self.size.vocab_size, 1)) for logits in DEVICES[self.machine.device_type].logits]

    def _ways(self, tokens: int, offloaded: bool, *, tiled: bool) -> list[ActivationSavings]:
        options, layers = self.options, self.size.num_layers
        tile = self._tile * (tiled and not self.size.widths.experts and self.parallel.engine != "megatron")
        if options.activation_offloading:
            return [ActivationSavings(layers, True, tile)]
        if options.activation_checkpointing is False or not self.workload.trains:
            return [ActivationSavings(0, False, tile)]
        fewest = layers if options.activation_checkpointing or tile else 0
        ways = [ActivationSavings(count, False, tile) for count in range(fewest, layers + 1)]
        host = HOST_SHARE * self.machine.host - self._offloadable * offloaded
        if options.activation_offloading is None and self._inputs(tokens) <= host:
            ways.append(ActivationSavings(layers, True, tile))
        return ways

    def _cost(self, offloaded: bool, splitting: Splitting | None) -> tuple[bool, ...]:
        """Rank a place for the optimizer by what the largest micro-batch that cannot be avoided would then need."""
        splitting = splitting or self._least_splitting(offloaded)
        tokens = self._largest(splitting.tokens)
        savings = self.savings(tokens, splitting, offloaded)
        if not self._fits(tokens, splitting.head_rows, savings, offloaded):
            return True, not offloaded
        return False, savings.mlp_tile > 0, savings.offloaded, offloaded

    def _least_splitting(self, offloaded: bool) -> Splitting:
        tokens, rows = self.options.micro_batch_tokens or FEWEST_TOKENS, self._head_choices[-1]

        def needs_tiles(length: int) -> bool:
            return not self._fits(length, rows, self._ways(length, offloaded, tiled=False)[-1], offloaded)

        untiled = max(bisect_left(range(1, _MOST_TOKENS), True, key=needs_tiles), tokens, self._tile)
        return Splitting(tokens, tokens, rows, untiled, self._deferred > 0)

    def _splitting(self, offloaded: bool) -> Splitting:
        least, device = self._least_splitting(offloaded), DEVICES[self.machine.device_type]

        def fits(budget: int, *, recomputing: bool) -> bool:
            tokens = min(budget, self._largest(budget))
            ways = self._ways(tokens, offloaded, tiled=False)
            way = next(way for way in reversed(ways) if way.offloaded == ways[0].offloaded) if recomputing else ways[0]
            return self._fits(tokens, least.head_rows, way, offloaded)

        # Sizes are powers of two, so that a little less free memory seldom reorders a sum.
        tokens = most = self.options.micro_batch_tokens or next(
            (n for n in _halving(device.enough_tokens) if fits(n, recomputing=n <= device.efficient_tokens)),
            FEWEST_TOKENS,
        )
        if not self.options.micro_batch_tokens:
            most = next((n for n in (4 * tokens, 2 * tokens) if fits(n, recomputing=False)), tokens)
        splitting = replace(least, tokens=tokens, tokens_with_prefix=most)

        def needs(choice: Splitting) -> list[tuple[ActivationSavings, bool]]:
            sizes = self._largest(tokens), self._largest(most if self._has_long_prefix(choice) else tokens)
            ways = [self.savings(size, choice, offloaded) for size in sizes]
            return [(way, self._fits(n, choice.head_rows, way, offloaded)) for n, way in zip(sizes, ways, strict=True)]

        choices = [replace(splitting, head_rows=rows) for rows in self._head_choices]
        wanted = needs(splitting)
        return next(choice for choice in choices if needs(choice) == wanted) if wanted[0][1] else splitting

    def _has_long_prefix(self, splitting: Splitting) -> bool:
        return PREFIXES * self.workload.prefix > splitting.tokens

    def _largest(self, budget: int) -> int:
        """Return the most tokens in a micro-batch of this budget. A longer example is a micro-batch by itself."""
        work = self.workload
        longest = work.longest + work.completion
        whole_examples = budget if work.longest <= 1 else budget // work.shortest * longest
        return int(max(longest, min(budget, whole_examples, work.step_tokens)))

    # The sizes.

    def _fits(self, tokens: int, rows: int, savings: ActivationSavings, offloaded: bool) -> bool:
        return self._pass_peak(tokens, rows, savings) <= self._room(offloaded)

    def _room(self, offloaded: bool) -> float:
        """Return what gradients and activations may take. They come and go, so some of it is lost to fragmentation."""
        free = self.machine.capacity - self._resident(offloaded) - self._gradients
        return self._gradients + min(DEVICES[self.machine.device_type].usable_share * free, self.ceiling)

    def _resident(self, offloaded: bool) -> float:
        return self._weights_and_state(offloaded) + self._merged(offloaded) + self._deferred

    def _weights_and_state(self, offloaded: bool) -> float:
        copies = sum(other.copy_of(self.size) for other in self.workload.others)
        saved = self._offloadable if offloaded and self.machine.device_type != "cpu" else 0
        return self.held + copies + self.workload.other_bytes + self._sharding + self.state_bytes - saved

    @cached_property
    def state_bytes(self) -> float:
        """The optimizer's."""
        embedded = min(self.size.table * self.size.trains_embeddings, self.size.trained)
        return self.workload.state_bytes(self.size.trained, embedded) * self.workload.trains

    @property
    def _offloadable(self) -> float:
        return self.size.master_bytes + self.state_bytes

    @property
    def _gradients(self) -> int:
        return 4 * self.size.trained * self.workload.trains

    @property
    def _tile(self) -> int:
        return DEVICES[self.machine.device_type].mlp_tile

    def _inputs(self, tokens: int) -> float:
        return tokens * self.size.num_layers * self.activations.inputs

    @cached_property
    def _sharding(self) -> float:
        """What a sharded model holds whole: a copy to sample from, and in a pass two layers and all outside them."""
        size, parallel = self.size, self.parallel
        if not size.is_sharded:
            return 0
        replica = size.itemsize * size.parameters * bool(self.workload.sampled_rows)
        if parallel.engine == "megatron":  # which gathers nothing, and has gradients of its own
            return replica + self._gradients
        outside, layers = size.parameters - size.linear, size.linear / parallel.tensor
        active = 2 * layers / max(size.num_layers, 2)
        weights = outside + (active if parallel.reshard_after_forward else layers)
        return replica + size.itemsize * weights + 4 * (outside * size.trains_embeddings + active * size.trains_layers)

    @cached_property
    def _deferred(self) -> float:
        """The whole gradients, where there is room to reduce them only once in a step."""
        if not self.size.is_sharded or self.parallel.engine == "megatron":
            return 0
        whole = 4 * self.size.all_trained / self.parallel.tensor
        spare = self.machine.capacity - self._weights_and_state(False) - self._gradients
        return whole if whole < _DEFERRED_SHARE * spare else 0

    def _merged(self, offloaded: bool) -> float:
        """Return the size of the copy that the sampler merges an adapter into, if it has room for one."""
        size = self.size
        if size.trains_layers or size.bits or not self.workload.sampled_rows:
            return 0
        spare = self.machine.capacity - self._weights_and_state(offloaded) - self._deferred - self._gradients
        return size.itemsize * size.linear * can_merge_adapters(size.itemsize * size.linear, spare)

    def _pass_peak(self, tokens: int, rows: int, savings: ActivationSavings) -> float:
        """Return the most that gradients and activations take at any moment of a micro-batch."""
        size, each, work = self.size, self.activations, self.workload
        tiled = savings.mlp_tile > 0
        logit = _DIVERGENCE_BYTES if work.compares_distributions else _LOGIT_BYTES
        head = min(rows, math.ceil(tokens * work.target_share)) * size.vocab_size * logit
        if not work.trains:
            return max(tokens * each.forward[tiled], head)
        inputs = 0 if savings.offloaded else tokens * savings.recomputed * each.inputs
        kept = inputs + (size.num_layers - savings.recomputed) * (tokens * each.kept + each.fixed)
        # A weight's gradient exists in the dtype of computing before it is added, as does a 4-bit weight in use.
        table = size.itemsize * size.table * size.trains_embeddings
        matrix = size.itemsize * size.largest_linear * bool(size.bits or size.trains_layers)
        matrix += 12 * size.largest_linear * (tiled and size.trains_layers)  # the tiles' sums
        tied = table * size.is_tied  # the head's part waits for the embeddings'
        # The first micro-batch of a step gains its gradients only as it frees its activations.
        earlier = self._gradients if work.step_tokens > tokens else 0
        moments = [
            earlier + kept + tokens * each.beside_head[tiled] + table + max(head, 2 * table),
            earlier + kept + tied + tokens * max(each.final_norm[tiled], each.backward * (inputs < kept)) + matrix,
            self._gradients + tied + table + tokens * each.inputs,
        ]
        if savings.recomputed:
            layer = (
                max(tokens * each.recomputed[tiled], min(tokens, savings.mlp_tile) * each.tile) + each.fixed + matrix
            )
            above = 1 - savings.recomputed / size.num_layers
            moments += [max(earlier, above * self._gradients) + tied + inputs + layer, self._gradients + tied + layer]
        return max(moments)

    def _sampling_peak(self, free: float, spare: float) -> tuple[float, float]:
        """Return the size of the sampler's cache, and the peak of sampling with it."""
        work, device = self.workload, DEVICES[self.machine.device_type]
        if not work.sampled_rows:
            return 0, 0
        limit = usual_cache(largest_cache(free), spare, self.machine.device_type)
        rows = min(work.sampled_rows, device.engine.max_rows)
        cache = max(0.0, min(rows * work.cached_tokens * self.size.cache_bytes_per_token, limit))
        logits = rows * self.size.vocab_size * (4 + self.size.itemsize)
        prefill = min(work.longest * rows, device.engine.prefill_tokens) * self.activations.forward[0]
        return cache, cache + max(logits, prefill)


def _halving(tokens: int) -> list[int]:
    return [tokens >> n for n in range((tokens // FEWEST_TOKENS).bit_length())]
