"""Runs this rank's share of a step through the model, in micro-batches, and gathers what all ranks found."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import accumulate
from operator import itemgetter

import torch

from burnish.distributed.collectives import together
from burnish.distributed.mesh import Mesh
from burnish.errors import InputError
from burnish.kernels.head import TeacherStates
from burnish.learner import gradients
from burnish.learner.memory import MicroBatchBudget
from burnish.learner.plan import UnitTokens, partition, plan
from burnish.model.policy import Policy, context
from burnish.objectives.loss import Batch, Head, Loss, Scores
from burnish.objectives.metrics import Metrics, Sum, detach, on_cpu
from burnish.runtime.logs import warn_once
from burnish.sequence import Sequence, Unit

_Share = dict[int, UnitTokens]  # by the index of each unit
_SMALLER = "Lower the maximum length, leave activation checkpointing unset, or train an adapter with peft_config."


@dataclass(frozen=True)
class MicroBatch:
    indices: list[int]  # of units
    size: int  # tokens, at most
    filler: bool = False  # run only to keep in step with ranks that have more work
    last: bool = False


@contextmanager
def without_retry(tokens: int) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise InputError(
            f"Out of memory on {tokens} tokens, and ranks that share weights cannot try again. "
            "Lower micro_batch_tokens, turn activation checkpointing on, or use more ranks."
        ) from error


@dataclass
class MicroBatchRunner:
    policy: Policy
    policy_of: Callable[[str], Policy]
    mesh: Mesh
    memory: MicroBatchBudget
    router_weight: float
    dropout: bool
    in_step: bool  # whether some model is sharded, so that all ranks must make the same passes

    def scores(self, units: list[Unit], head: Head, weights: str) -> list[Scores]:
        """For units of one sequence each."""
        batches: list[tuple[list[int], Scores]] = []

        def run(micro: MicroBatch) -> None:
            batch = [units[index][0] for index in micro.indices]
            reference = self._reference_logprobs(batch, head)
            scores = replace(self._score(batch, head, weights), reference=reference)
            batches.extend([] if micro.filler else [(micro.indices, scores)])

        self._in_micro_batches(units, list(range(len(units))), run)
        return self._by_unit(units, batches)

    def losses(self, units: list[Unit], loss: Loss, *, learn: bool) -> tuple[list[Metrics], dict[str, float]]:
        """The metrics of every rank's micro-batches, and counts of tokens."""
        head, routes = loss.head, bool(self.router_weight)
        total = sum(len(context(sequence, whole=routes).tokens) for unit in units for sequence in unit)
        media = any(sequence.media for unit in units for sequence in unit)
        found: list[tuple[Metrics, int]] = []

        def run(micro: MicroBatch) -> None:
            sequences = [sequence for index in micro.indices for sequence in units[index]]
            batch = Batch(sequences, self.policy.device, [len(units[index]) for index in micro.indices])
            reference, teacher = self._reference_logprobs(sequences, head), self._teaching(sequences, head)
            recompute = self.memory.layers_to_recompute(micro.size) * torch.is_grad_enabled()
            with self.policy.running(dropout=self.dropout and learn):
                scored = self.policy.score(sequences, head, recompute=recompute, router_loss=routes, teacher=teacher)
                value, metrics = loss(replace(scored.scores, reference=reference), batch)
                if scored.router_loss is not None:
                    # Not a sum over tokens, so the one term that depends on how the step is split.
                    share = scored.router_loss * sum(len(sequence.tokens) for sequence in sequences) / total
                    value, metrics = value + self.router_weight * share, {**metrics, "aux_loss": Sum(share)}
                measured = detach({**metrics, "loss": Sum(value)})
                if torch.is_grad_enabled():
                    self.policy.backward(0 * value if micro.filler else value, last=micro.last, media=media)
            found.extend([] if micro.filler else [(measured, scored.num_computed)])

        active, idle = self._split_idle(units) if learn else ([], list(range(len(units))))
        with self._own_dropout(learn):
            if active:
                with torch.enable_grad(), gradients.summed(self.policy, self.mesh):
                    self._in_micro_batches(units, active, run)
            with torch.no_grad():
                self._in_micro_batches(units, idle, run)
        return self._gathered(found, total)

    def _by_unit(self, units: list[Unit], batches: list[tuple[list[int], Scores]]) -> list[Scores]:
        found: dict[int, Scores] = {}
        for share in self.mesh.gather([(indices, scores.map(torch.Tensor.cpu)) for indices, scores in batches]):
            for indices, scores in share:
                for index, stop in zip(indices, accumulate(len(units[i][0].at) for i in indices), strict=True):
                    found[index] = scores.map(itemgetter(slice(stop - len(units[index][0].at), stop)))
        return [found[index] for index in range(len(units))]

    def _gathered(self, found: list[tuple[Metrics, int]], total: int) -> tuple[list[Metrics], dict[str, float]]:
        if self.mesh.world.size > 1:
            found = [each for share in self.mesh.gather([(on_cpu(m), n) for m, n in found]) for each in share]
        counts = {"tokens/total": float(total), "tokens/computed": float(sum(computed for _, computed in found))}
        return [metrics for metrics, _ in found], counts

    @contextmanager
    def _own_dropout(self, learn: bool) -> Iterator[None]:
        """Ranks with different data or layers need different masks, and those that split one layer need the same."""
        if not (learn and self.dropout and self.mesh.world.size > 1):
            yield
            return
        seed, device = self.mesh.world.broadcast(int(torch.randint(2**62, ()))), self.policy.device
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.manual_seed(seed + self.mesh.world.rank // self.mesh.parallel.tensor)
            yield

    @torch.no_grad()
    def _reference_logprobs(self, sequences: list[Sequence], head: Head) -> torch.Tensor | None:
        """Taken on the policy's own micro-batch, so that equal weights give equal logprobs even in bf16."""
        if not head.reference:
            return None
        if "reference_logprobs" in (batch := Batch(sequences, self.policy.device)):
            return batch["reference_logprobs"]
        return self._score(sequences, head.logprobs_only, "reference").logprobs

    def _score(self, sequences: list[Sequence], head: Head, weights: str) -> Scores:
        policy, teacher = self.policy_of(weights), self._teaching(sequences, head)
        routes = bool(self.router_weight) and policy.model is self.policy.model
        with policy.running():
            return policy.score(sequences, head, router_loss=routes, teacher=teacher).scores

    def _teaching(self, sequences: list[Sequence], head: Head) -> TeacherStates | None:
        if head.divergence is None:
            return None
        return self.policy_of(sequences[0].teacher.weights).teacher_states([s.teacher.view or s for s in sequences])

    def _split_idle(self, units: list[Unit]) -> tuple[list[int], list[int]]:
        active, idle = list[int](), list[int]()
        for index, unit in enumerate(units):
            skip = not self.router_weight and all(s.columns.get("idle", 0) for s in unit)
            (idle if skip else active).append(index)
        # A zero gradient is still a gradient: momentum and weight decay must take their step.
        return (active, idle) if active else (idle[:1], idle[1:])

    def _in_micro_batches(self, units: list[Unit], indices: list[int], run: Callable[[MicroBatch], None]) -> None:
        """Call `run` over this rank's share of `indices`."""
        dealt = self._dealt(units, indices)
        for number, (share, every) in enumerate(dealt, 1):
            if self.in_step:
                self._keeping_step(self._padded(share, every), run, final=number == len(dealt))
            else:
                with together(self.mesh.world):  # or a rank that gives up would leave the others at the next sum
                    self._retrying(share, run)

    def _dealt(self, units: list[Unit], indices: list[int]) -> list[tuple[_Share, _Share]]:
        """For each kind of unit, this rank's share and all of them."""
        # A micro-batch has one teacher, whose head is applied beside the model's own, and runs the reference or not.
        kinds = defaultdict[tuple[str, bool], list[int]](list)
        for index in indices:
            scored = all("reference_logprobs" in sequence.columns for sequence in units[index])
            kinds[units[index][0].teacher.weights, scored].append(index)
        # Each rank has tried the media by itself, and ranks with different layouts would deal differently.
        has_media = any(sequence.media for index in indices for sequence in units[index])
        if has_media and any(self.mesh.world.gather(self.policy.vision.needs_rows)):
            self.policy.vision.needs_rows = True
        dealt = []
        for alike in kinds.values():
            tokens = {i: [self.policy.footprint(s, whole=bool(self.router_weight)) for s in units[i]] for i in alike}
            places = partition(list(tokens.values()), self.policy.layout, self.mesh.data_size)[self.mesh.data_rank]
            dealt.append(({alike[place]: tokens[alike[place]] for place in places}, tokens))
        return dealt

    def _planned(self, share: _Share) -> list[MicroBatch]:
        indices, memory = list(share), self.memory
        batches = plan(list(share.values()), self.policy.layout, memory.budget, memory.most) if share else []
        return [MicroBatch([indices[place] for place in places], size) for places, size in batches]

    def _padded(self, share: _Share, every: _Share) -> list[MicroBatch]:
        """As many micro-batches as any rank has."""
        planned, sizes = self._planned(share), {index: sum(map(len, unit)) for index, unit in every.items()}
        smallest = min(sizes, key=sizes.__getitem__)
        missing = max(self.mesh.world.gather(len(planned))) - len(planned)
        return planned + [MicroBatch([smallest], sizes[smallest], filler=True)] * missing

    def _keeping_step(self, batches: list[MicroBatch], run: Callable[[MicroBatch], None], *, final: bool) -> None:
        for number, micro in enumerate(batches, 1):
            with without_retry(micro.size):
                run(replace(micro, last=final and number == len(batches)))

    def _retrying(self, share: _Share, run: Callable[[MicroBatch], None]) -> None:
        """Plan afresh when memory runs out."""
        while share:
            for micro in self._planned(share):
                try:
                    run(micro)
                except torch.OutOfMemoryError as error:
                    self.policy.weights.discard_gradients()
                    if not self.memory.shrink(micro.size, divisible=len(micro.indices) > 1):
                        raise InputError(
                            f"Out of memory on a single example of {micro.size} tokens. {_SMALLER}"
                        ) from error
                    warn_once("Memory ran out, so micro-batches are smaller from here on. Results do not change.")
                    break
                for index in micro.indices:
                    del share[index]
