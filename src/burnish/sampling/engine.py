"""Continuous batching on the learner's own weights, for models that pass the tree checks. It knows only token ids."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from burnish.model.layers import attached
from burnish.model.layouts import tree_inputs
from burnish.model.policy import Policy
from burnish.model.tree import build_tree
from burnish.objectives.loss import upload
from burnish.sampling.cache import ATTRIBUTE, Cache, Extent, Prefill
from burnish.sampling.draft import Group
from burnish.sampling.graphs import CudaRecorder, Graphs
from burnish.sampling.scheduler import Scheduler, Seat
from burnish.sampling.skinny import skinny_linears
from burnish.sampling.step import Burst

_STEPS_PER_ADVANCE = 16
_PREFILL_TOKENS = 8192
_MEMORY_SHARE = 0.3  # of the spare memory, at most
_KEPT_SHARE = 0.1  # a cache up to this size stays between steps, so that its graphs do too
_GROWTH = 64  # tokens; the cache's lengths are multiples of this


@dataclass(frozen=True)
class Pace:
    max_rows: int
    burst: int  # steps between two looks at the tokens
    bucket: int  # lengths are rounded up to this, so that few shapes occur

    def count(self, exact: int) -> int:
        """Where lengths are rounded, so are counts: to a power of two, and past 1, which compiles as a special case."""
        return exact if self.bucket == 1 else max(2, _power_of_two(exact))


PACES = {"cpu": Pace(max_rows=128, burst=1, bucket=1), "cuda": Pace(max_rows=256, burst=16, bucket=128)}


class Engine:
    def __init__(self, policy: Policy, pace: Pace | None = None) -> None:
        self._policy = policy
        self._pace = pace or PACES[policy.device.type]
        self.max_rows = self._pace.max_rows
        self._cache = Cache(policy.sites, policy.device)
        self._graphs = Graphs(policy, CudaRecorder if policy.device.type == "cuda" else None)
        room = _MEMORY_SHARE * policy.spare_memory / self._cache.bytes_per_token
        self._scheduler = Scheduler(self.max_rows, max_tokens=2 ** int(np.log2(max(room, 1))))

    @torch.inference_mode()
    def advance(self, waiting: list[Group]) -> None:
        policy = self._policy
        with policy.running():
            skinny = (
                skinny_linears(policy.model) if (policy.device.type, policy.dtype) == ("cpu", torch.float32) else {}
            )
            for _ in range(max(1, _STEPS_PER_ADVANCE // self._pace.burst)):
                self._retire()
                admitted = self._scheduler.admit(waiting, self._cache.extent)
                if not self._scheduler.rows:
                    return
                extent = self._reserve()
                with attached(ATTRIBUTE, self._cache.layers):
                    self._prefill(admitted)
                    with attached("forward", skinny):
                        self._decode(extent)

    def release(self) -> None:
        self._scheduler.rows.clear()
        size = self._cache.extent.num_tokens * self._cache.bytes_per_token
        if not self._graphs.active or size > _KEPT_SHARE * self._policy.spare_memory:
            self._cache = Cache(self._policy.sites, self._policy.device)
            self._graphs.forget()

    def _retire(self) -> None:
        if moves := self._scheduler.retire():
            length = max(len(self._scheduler.rows[target].draft.tokens) for _, target in moves)
            sources, targets = upload(np.array(moves).T, self._policy.device)
            self._cache.move_rows(sources, targets, length)

    def _reserve(self) -> Extent:
        """The part of the cache that the next burst reads, after making sure that it exists."""
        seats, pace = self._scheduler.rows, self._pace
        extent = Extent(
            groups=pace.count(max(seat.slot for seat in seats) + 1),
            prompt_length=_round_up(max(len(seat.draft.prompt) for seat in seats), pace.bucket),
            rows=pace.count(len(seats)),
            own_length=_round_up(max(len(seat.draft.tokens) for seat in seats) + pace.burst, pace.bucket),
            lanes=pace.count(max(seat.lane for seat in seats) + 1),
        )
        # Doubling keeps the copying linear in a completion's length.
        doubled = min(_power_of_two(extent.own_length), max(seat.draft.limit for seat in seats))
        growth = max(_GROWTH, 2 * pace.bucket)
        prompt_length, own_length = (
            _round_up(n, growth) for n in (extent.prompt_length, max(extent.own_length, doubled))
        )
        if self._cache.reserve(replace(extent, prompt_length=prompt_length, own_length=own_length)):
            self._graphs.forget()
        return extent

    def _prefill(self, seats: list[Seat]) -> None:
        seats = [seat for seat in seats if len(seat.draft.prompt) > 1]
        while seats:
            fitting = max(1, int((np.cumsum([len(seat.draft.prompt) for seat in seats]) <= _PREFILL_TOKENS).sum()))
            self._prefill_together(seats[:fitting])
            seats = seats[fitting:]

    def _prefill_together(self, seats: list[Seat]) -> None:
        tree = build_tree([seat.draft.prompt[:-1] for seat in seats])
        nodes = np.concatenate(tree.paths)
        slots = np.repeat([seat.slot for seat in seats], [len(path) for path in tree.paths])
        places = upload(np.stack([nodes, slots, tree.positions[nodes]]), self._policy.device)
        inputs = tree_inputs(tree, self._policy.device)
        self._policy.backbone(inputs.wrapped(lambda attention: Prefill(attention, *places)))

    def _decode(self, extent: Extent) -> None:
        policy, seats = self._policy, self._scheduler.rows
        # No row may run past its limit: it could leave the model's table of positions.
        steps = min(self._pace.burst, *(seat.draft.limit - len(seat.draft.tokens) for seat in seats))
        burst = Burst.of(seats, extent, steps, self._pace.burst, policy.vocab_size, policy.device)
        burst = self._graphs.run(burst, steps)
        for seat, tokens, logprobs in zip(seats, burst.tokens.tolist(), burst.logprobs.tolist(), strict=False):
            for token, logprob in zip(tokens[:steps], logprobs, strict=False):
                seat.draft.add(token, logprob, policy.version)


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
