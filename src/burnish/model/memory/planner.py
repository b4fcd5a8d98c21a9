"""Chooses how a run fits in memory. No choice changes the mathematics.

The savings are taken in the order of what they cost: smaller chunks of the head, recomputing layers, the optimizer on
the host, the layers' inputs on the host, and MLPs in tiles. Sizes are in bytes, and lengths in tokens.
"""

import math
from bisect import bisect_left
from dataclasses import dataclass, replace
from typing import Self

from burnish.distributed.mesh import Parallel
from burnish.model.layers import ActivationSavings
from burnish.model.memory.activations import Activations
from burnish.model.memory.footprint import Footprint, Pass
from burnish.model.memory.limits import FEWEST_TOKENS, PREFIXES
from burnish.model.memory.machine import Machine
from burnish.model.memory.sizes import ModelSize
from burnish.model.memory.workload import MemoryOptions, Workload

HOST_SHARE = 0.9  # of the host's free memory that may be pinned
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
    planner: "Planner"  # with the optimizer's place settled
    splitting: Splitting
    largest: int  # the tokens in the largest micro-batch that is expected
    savings: ActivationSavings  # the most that an expected micro-batch needs
    fits: bool  # with a margin for fragmentation
    peak: float  # on the device
    host: float  # that is offloaded
    spare: float  # for a sampler
    idle: float  # that a sampler may keep, since even the peak of training leaves it


@dataclass(frozen=True, kw_only=True)
class Planner(Footprint):
    options: MemoryOptions
    can_tile: bool
    ceiling: float = math.inf  # on the activations of a pass, after memory has run out

    @classmethod
    def estimating(
        cls, size: ModelSize, workload: Workload, options: MemoryOptions, machine: Machine, parallel: Parallel
    ) -> Self:
        """Return a planner whose activations follow from the model's widths. `machine` has its weights in use."""
        compiled = options.compiles(size.parameters, machine.device_type)
        return cls(
            size=size,
            activations=Activations.estimate(size, machine.device_type, compiled=compiled),
            workload=workload,
            machine=machine,
            held=machine.used,
            parallel=parallel,
            options=options,
            can_tile=not size.widths.experts and parallel.engine != "megatron",
        )

    def plan(self, splitting: Splitting | None = None) -> Plan:
        """Return the cheapest plan that fits, or else the smallest. A `splitting` that is given is kept."""
        placed = min(self._placements(), key=lambda planner: planner._cost(splitting))
        return placed._outcome(splitting or placed._splitting())

    def savings(self, work: Pass, splitting: Splitting) -> ActivationSavings:
        """Return the cheapest way to run this micro-batch, or else the smallest."""
        ways = self._ways(work.tokens, tiled=work.tokens > splitting.untiled_tokens)
        return next((way for way in ways if self._fits(work, splitting.head_rows, way)), ways[-1])

    def after_failure(self, splitting: Splitting, work: Pass, *, divisible: bool) -> Plan:
        """Plan for less, after this micro-batch ran out of memory. It is halved if it is `divisible`."""
        failed = self.pass_peak(work, splitting.head_rows, self.savings(work, splitting)) - self.gradients
        workload = self.workload if divisible else replace(self.workload, longest=work.tokens, completion=0)
        planner = replace(self, workload=workload, ceiling=min(self.ceiling, _RETRY_SHARE * failed))
        tokens = max(1, min(splitting.tokens, work.tokens) // 2) if divisible else splitting.tokens
        rows = max(splitting.head_rows // 2, min(splitting.head_rows, FEWEST_TOKENS))
        untiled = min(splitting.untiled_tokens, planner._least_splitting().untiled_tokens)
        return planner.plan(Splitting(tokens, tokens, rows, untiled, splitting.defers_reduction))

    def least_peak(self) -> float:
        """Return the peak under every saving, on the longest example that is certain to come."""
        placed, work = self._placements()[-1], Pass(self.workload.longest, is_first=True)
        ways = placed._ways(work.tokens, tiled=False) + placed._ways(work.tokens, tiled=True)
        return placed.essential + min(placed.pass_peak(work, self._head_rows()[-1], way) for way in ways)

    # What there is to choose from, each with the cheapest first.

    def _placements(self) -> list["Planner"]:
        """Return a planner for each place that the optimizer may have. It never comes back from the host."""
        if self.offloaded or self.options.optimizer_offloading:
            return [replace(self, offloaded=True)]
        is_open = self.options.optimizer_offloading is None and self.workload.trains and not self.size.is_sharded
        has_room = 0 < self.offloadable <= HOST_SHARE * self.machine.host
        return [self, replace(self, offloaded=True)] if is_open and has_room else [self]

    def _head_rows(self) -> list[int]:
        return self.device.head_rows(self.size.vocab_size)

    def _ways(self, tokens: int, *, tiled: bool) -> list[ActivationSavings]:
        options, layers = self.options, self.size.num_layers
        tile = self.device.mlp_tile * (tiled and self.can_tile)
        if options.activation_offloading:
            return [ActivationSavings(layers, True, tile)]
        if options.activation_checkpointing is False or not self.workload.trains:
            return [ActivationSavings(0, False, tile)]
        fewest = layers if options.activation_checkpointing or tile else 0
        ways = [ActivationSavings(count, False, tile) for count in range(fewest, layers + 1)]
        host = HOST_SHARE * self.machine.host - self.offloadable * self.offloaded
        if options.activation_offloading is None and self.layer_inputs(tokens) <= host:
            ways.append(ActivationSavings(layers, True, tile))
        return ways

    # The choosing.

    def _cost(self, splitting: Splitting | None) -> tuple[bool, ...]:
        """Rank this place for the optimizer by the costliest saving that it leaves unavoidable."""
        plan = self._outcome(splitting or self._least_splitting())
        if not plan.fits:
            return True, not self.offloaded
        return False, plan.savings.mlp_tile > 0, plan.savings.offloaded, self.offloaded

    def _least_splitting(self) -> Splitting:
        tokens, rows = self.options.micro_batch_tokens or FEWEST_TOKENS, self._head_rows()[-1]

        def needs_tiles(length: int) -> bool:
            way = self._ways(length, tiled=False)[-1]
            return not all(self._fits(work, rows, way) for work in self._passes(length))

        untiled = bisect_left(range(1, _MOST_TOKENS), True, key=needs_tiles)
        return Splitting(tokens, tokens, rows, max(untiled, self.device.mlp_tile), self.deferred > 0)

    def _splitting(self) -> Splitting:
        least, device = self._least_splitting(), self.device

        def fits(budget: int, *, recomputing: bool) -> bool:
            tokens = min(budget, self._largest(budget))
            ways = self._ways(tokens, tiled=False)
            way = [way for way in ways if way.offloaded == ways[0].offloaded][-1 if recomputing else 0]
            return all(self._fits(work, least.head_rows, way) for work in self._passes(tokens))

        splitting = least
        if not self.options.micro_batch_tokens:
            # Powers of two, so that a little less free memory seldom reorders a sum.
            sizes = [device.enough_tokens >> n for n in range((device.enough_tokens // FEWEST_TOKENS).bit_length())]
            tokens = next((n for n in sizes if fits(n, recomputing=n <= device.efficient_tokens)), FEWEST_TOKENS)
            most = next((n for n in (4 * tokens, 2 * tokens) if fits(n, recomputing=False)), tokens)
            splitting = replace(least, tokens=tokens, tokens_with_prefix=most)
        # The head gets the largest chunks that call for no further saving.
        plans = [self._outcome(replace(splitting, head_rows=rows)) for rows in self._head_rows()]
        return next((plan.splitting for plan in plans if plan.fits and plan.savings == plans[-1].savings), splitting)

    def _outcome(self, splitting: Splitting) -> Plan:
        has_long_prefix = PREFIXES * self.workload.prefix > splitting.tokens
        largest = self._largest(splitting.tokens_with_prefix if has_long_prefix else splitting.tokens)
        ways = {work: self.savings(work, splitting) for work in self._passes(largest)}
        training = max(self.pass_peak(work, splitting.head_rows, way) for work, way in ways.items())
        savings = max(ways.values(), key=lambda way: (way.mlp_tile, way.offloaded, way.recomputed))
        idle = min(max(0.0, self._room - training), self.device.idle_cache)
        return Plan(
            planner=self,
            splitting=splitting,
            largest=largest,
            savings=savings,
            fits=training <= self._room,
            peak=self.resident + max(training + self.cache * (self.cache <= idle), self.sampling_peak),
            host=self.offloadable * self.offloaded + self.layer_inputs(largest) * savings.offloaded,
            spare=self.spare,
            idle=idle,
        )

    def _largest(self, budget: int) -> int:
        """Return the most tokens in a micro-batch of this budget. A longer example is a micro-batch by itself."""
        work = self.workload
        longest = work.longest + work.completion
        whole_examples = budget if work.longest <= 1 else budget // work.shortest * longest
        return int(max(longest, min(budget, whole_examples, work.step_tokens)))

    def _passes(self, largest: int) -> list[Pass]:
        """Return a step's largest micro-batch, which runs first, and the largest that can follow it."""
        step = self.workload.step_tokens
        return [Pass(largest, True)] + [Pass(int(min(largest, step / 2)), False)] * (step > largest)

    def _fits(self, work: Pass, head_rows: int, savings: ActivationSavings) -> bool:
        return self.pass_peak(work, head_rows, savings) <= self._room

    @property
    def _room(self) -> float:
        """What gradients and activations may take. Activations come and go, so the allocator loses some room."""
        free = self.machine.capacity - self.resident - self.gradients
        return self.gradients + min(self.device.usable_share * free, self.ceiling)
