"""Continuous batching on the learner's own weights, for models that pass the tree checks. It knows only token ids."""

from collections.abc import Iterator
from functools import partial
from itertools import chain

import numpy as np
import torch

from burnish.model.layers import Forwards, attached
from burnish.model.layouts import Inputs
from burnish.model.media import footprint, identity
from burnish.model.policy import Policy
from burnish.objectives.loss import upload
from burnish.sampling.cache import ATTRIBUTE, Addition, Cache, Extend, Prefill
from burnish.sampling.draft import Draft, Group
from burnish.sampling.graphs import CudaRecorder, Graphs
from burnish.sampling.scheduler import PACES, Pace, Scheduler, Seat
from burnish.sampling.shelf import Kept, Shelf, Stem
from burnish.sampling.skinny import skinny_linears
from burnish.sampling.step import Burst
from burnish.sequence import IntArray

_STEPS_PER_ADVANCE = 16
_PREFILL_TOKENS = 8192
_MEMORY_SHARE = 0.3  # of the spare memory, at most
_SHELF_SHARE = 0.2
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
        self._shelf = Shelf(int(_SHELF_SHARE * policy.spare_memory / self._cache.bytes_per_token))

    @property
    def fits(self) -> bool:
        return self._policy.layout != "rows"

    def resume(self, draft: Draft) -> None:
        """Let a draft go on from a kept sample, if the rest of its prompt is plain text."""
        kept = self._shelf.take(identity(draft.prompt)[:-1], self._policy.version)
        if kept is not None and all(media.stop <= len(kept.tokens) for media in draft.prompt.media):
            draft.resumed = kept

    @torch.inference_mode()
    def advance(self, waiting: list[Group]) -> None:
        """Decode a few tokens, but no further than the end of a draft that somebody may want to continue."""
        policy = self._policy
        with policy.running():
            skinny = skinny_linears(policy.model) if policy.device.type == "cpu" else {}
            self._retire()
            for draft in chain.from_iterable(waiting):
                if draft.version != policy.version:  # what it meant to share was computed under older weights
                    draft.restart(policy.version)
            for _ in range(max(1, _STEPS_PER_ADVANCE // self._pace.burst)):
                admitted = self._scheduler.admit(waiting, self._cache.extent)
                if not self._scheduler.rows:
                    return
                if self._cache.reserve(self._scheduler.capacity()):
                    self._graphs.forget()
                with attached(ATTRIBUTE, self._cache.layers):
                    self._fill(admitted, skinny)
                    with attached("forward", skinny):
                        self._decode()
                if self._retire():
                    return

    def evict(self) -> list[Draft]:
        drafts = [seat.draft for seat in self._scheduler.rows if not seat.draft.done]
        self.release()
        return drafts

    def release(self) -> None:
        self._scheduler.rows.clear()
        size = self._cache.extent.num_tokens * self._cache.bytes_per_token
        if not self._graphs.active or size > _KEPT_SHARE * self._policy.spare_memory:
            self._cache.clear()
            self._graphs.forget()

    def forget(self) -> None:
        self._shelf.clear()

    def _retire(self) -> bool:
        """True if a draft was kept."""
        kept = [(row, seat) for row, seat in enumerate(self._scheduler.rows) if seat.draft.done and seat.draft.keep]
        for row, seat in kept:
            self._keep(row, seat)
        if moves := self._scheduler.retire():
            moved = [self._scheduler.rows[target].draft for _, target in moves]
            sources, targets = upload(np.array(moves).T, self._policy.device)
            self._cache.move_rows(sources, targets, max(draft.own + len(draft.tokens) for draft in moved))
        return bool(kept)

    def _keep(self, row: int, seat: Seat) -> None:
        draft, stems = seat.draft, self._shelf.stems
        if (stem := stems.get(key := (draft.version, draft.stem))) is None:
            stem = stems[key] = Stem(draft.shared, [x.clone() for x in self._cache.prompt(seat.slot, draft.shared)])
        tokens = identity(draft.prompt.then(draft.tokens))[:-1]  # the last one was never fed
        own = [x.clone() for x in self._cache.row(row, len(tokens) - stem.length)]
        self._shelf.put(Kept(tokens, draft.version, stem, own))

    def _fill(self, seats: list[Seat], skinny: Forwards) -> None:
        """Cache all but the last token of each new prompt."""
        additions, texts = list[Addition](), list[IntArray]()
        for row, seat in enumerate(seats, len(self._scheduler.rows) - len(seats)):
            if (kept := seat.draft.resumed) is None:
                continue
            written = len(kept.tokens) - kept.stem.length
            torch._foreach_copy_(self._cache.row(row, written), kept.own)
            if seat.opens:
                torch._foreach_copy_(self._cache.prompt(seat.slot, kept.stem.length), kept.stem.stored)
            if len(text := seat.draft.prompt.tokens[len(kept.tokens) : -1]):
                additions.append(Addition(row, seat.slot, kept.stem.length, written, len(text)))
                texts.append(text)
        fresh = [seat for seat in seats if seat.opens and seat.draft.resumed is None and seat.draft.shared]
        for part in _parts([len(footprint(seat.draft.prompt)) for seat in fresh]):
            self._prefill(fresh[part])
        for part in _parts([addition.size for addition in additions]):
            with attached("forward", skinny if sum(map(len, texts[part])) <= self.max_rows else {}):
                self._extend(additions[part], texts[part])

    def _prefill(self, seats: list[Seat]) -> None:
        inputs, paths, _ = self._policy.lay_out([seat.draft.prompt.first(seat.draft.shared) for seat in seats])
        slots = np.repeat([seat.slot for seat in seats], list(map(len, paths)))
        indices = np.concatenate([np.arange(len(path)) for path in paths])
        places = upload(np.stack([np.concatenate(paths), slots, indices]), self._policy.device)
        self._policy.backbone(inputs.wrapped(lambda attention: Prefill(attention, *places)))

    def _extend(self, additions: list[Addition], texts: list[IntArray]) -> None:
        device, rows = self._policy.device, self._scheduler.rows
        places = [a.prompt_length + a.written + rows[a.row].draft.offset + np.arange(a.size) for a in additions]
        tokens, positions = upload(np.stack([np.concatenate(texts), np.concatenate(places)]), device)[:, None]
        self._policy.backbone(Inputs(tokens, torch.ones_like(tokens), positions, partial(Extend, additions, device)))

    def _decode(self) -> None:
        policy, seats = self._policy, self._scheduler.rows
        # No row may run past its limit: it could leave the model's table of positions.
        steps = min(self._pace.burst, *(seat.draft.limit - len(seat.draft.tokens) for seat in seats))
        burst = Burst.of(seats, self._scheduler.extent(), steps, self._pace.burst, policy.vocab_size, policy.device)
        burst = self._graphs.run(burst, steps)
        for seat, tokens, logprobs in zip(seats, burst.tokens.tolist(), burst.logprobs.tolist(), strict=False):
            for token, logprob in zip(tokens[:steps], logprobs, strict=False):
                seat.draft.add(token, logprob, policy.version)


def _parts(sizes: list[int]) -> Iterator[slice]:
    """Runs of at most `_PREFILL_TOKENS`, or of one item."""
    start = 0
    while start < len(sizes):
        stop = start + max(1, int((np.cumsum(sizes[start:]) <= _PREFILL_TOKENS).sum()))
        yield slice(start, stop)
        start = stop
