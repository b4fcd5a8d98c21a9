"""Continuous batching on the learner's own weights, for models that pass the tree checks. It knows only token ids."""

import numpy as np
import torch

from burnish.model.layers import attached
from burnish.model.layouts import tree_inputs
from burnish.model.policy import Policy
from burnish.model.tree import build_tree
from burnish.objectives.loss import upload
from burnish.sampling.cache import ATTRIBUTE, Cache, Prefill
from burnish.sampling.draft import Group
from burnish.sampling.graphs import CudaRecorder, Graphs
from burnish.sampling.scheduler import PACES, Pace, Scheduler, Seat
from burnish.sampling.skinny import skinny_linears
from burnish.sampling.step import Burst

_STEPS_PER_ADVANCE = 16
_PREFILL_TOKENS = 8192
_MEMORY_SHARE = 0.3  # of the spare memory, at most
_KEPT_SHARE = 0.1  # a cache up to this size stays between steps, so that its graphs do too


class Engine:
    def __init__(self, policy: Policy, pace: Pace | None = None) -> None:
        self._policy = policy
        self._pace = pace or PACES[policy.device.type]
        self.max_rows = self._pace.max_rows
        self._cache = Cache(policy.sites, policy.device)
        self._graphs = Graphs(policy, self._cache, CudaRecorder if policy.device.type == "cuda" else None)
        room = _MEMORY_SHARE * policy.spare_memory / self._cache.bytes_per_token
        self._scheduler = Scheduler(self._pace, max_tokens=2 ** int(np.log2(max(room, 1))))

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
                if self._cache.reserve(self._scheduler.capacity()):
                    self._graphs.forget()
                with attached(ATTRIBUTE, self._cache.layers):
                    self._prefill(admitted)
                    with attached("forward", skinny):
                        self._decode()

    def release(self) -> None:
        self._scheduler.rows.clear()
        size = self._cache.extent.num_tokens * self._cache.bytes_per_token
        if not self._graphs.active or size > _KEPT_SHARE * self._policy.spare_memory:
            self._cache.clear()
            self._graphs.forget()

    def _retire(self) -> None:
        if moves := self._scheduler.retire():
            length = max(len(self._scheduler.rows[target].draft.tokens) for _, target in moves)
            sources, targets = upload(np.array(moves).T, self._policy.device)
            self._cache.move_rows(sources, targets, length)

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

    def _decode(self) -> None:
        policy, seats = self._policy, self._scheduler.rows
        # No row may run past its limit: it could leave the model's table of positions.
        steps = min(self._pace.burst, *(seat.draft.limit - len(seat.draft.tokens) for seat in seats))
        burst = Burst.of(seats, self._scheduler.extent(), steps, self._pace.burst, policy.vocab_size, policy.device)
        burst = self._graphs.run(burst, steps)
        for seat, tokens, logprobs in zip(seats, burst.tokens.tolist(), burst.logprobs.tolist(), strict=False):
            for token, logprob in zip(tokens[:steps], logprobs, strict=False):
                seat.draft.add(token, logprob, policy.version)
