"""Runs this rank's share of a step through the model in micro-batches that fit, and gathers what all ranks found."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from operator import itemgetter
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from burnish.distributed.collectives import together
from burnish.distributed.mesh import Mesh
from burnish.errors import InputError
from burnish.kernels.head import TeacherStates
from burnish.learner import gradients
from burnish.learner.memory import MemoryBudget
from burnish.learner.plan import UnitTokens, partition, plan
from burnish.model.layers import attached
from burnish.model.memory.embedding_gradient import row_wise_forwards
from burnish.model.overflow import OverflowWatch
from burnish.model.policy import Policy, Scored, context
from burnish.objectives.loss import Batch, Head, Loss, Scores
from burnish.objectives.metrics import Metrics, Sum, detach, on_cpu
from burnish.runtime.logs import warn_once
from burnish.runtime.progress import counted
from burnish.runtime.randomness import random_state, set_random_state
from burnish.sequence import Sequence, Unit

T = TypeVar("T")
Share = dict[int, UnitTokens]  # by the index of each unit


@dataclass(frozen=True)
class MicroBatch:
    indices: list[int]  # of units
    sequences: list[Sequence]
    size: int  # tokens, at most
    filler: bool = False  # run only to keep in step with ranks that have more work
    last: bool = False
    reference: Tensor | None = None  # logprobs
    teacher: TeacherStates | None = None


@dataclass(frozen=True)
class Computation(Generic[T]):
    """What to compute for each micro-batch.

    `finish` is given what the runner's `_forward` returns. It returns the value to differentiate, and a result to keep.
    """

    units: list[Unit]
    head: Head
    weights: str
    finish: Callable[[MicroBatch, Any], tuple[Tensor, T]]
    dropout: bool = False
    has_media: bool = False  # on any rank
    loss_scale: float | None = None


@dataclass
class MicroBatchRunner:
    """Scores units and applies losses to them. Another backend overrides `_schedule` and `_summing_gradients`."""

    policy: Policy
    policy_of: Callable[[str], Policy]
    mesh: Mesh
    memory: MemoryBudget
    router_weight: float
    dropout: bool
    in_step: bool  # whether some model is sharded, so that all ranks must make the same passes

    _too_large = (
        "Out of memory on a single example of {} tokens. "
        "Lower the maximum length, leave activation checkpointing unset, or train an adapter with peft_config."
    )

    def scores(self, units: list[Unit], head: Head, weights: str) -> list[Scores]:
        """Score units of one sequence each, and return all ranks' scores in the order of the units."""

        def keep(micro: MicroBatch, scored: Scored) -> tuple[Tensor, tuple[list[int], Scores]]:
            return scored.scores.logprobs, (micro.indices, scored.scores)

        batches = self._schedule(Computation(units, head, weights, keep), list(range(len(units))))
        found: dict[int, Scores] = {}
        for share in self.mesh.gather([(indices, scores.map(Tensor.cpu)) for indices, scores in batches]):
            for indices, scores in share:
                for index, stop in zip(indices, accumulate(len(units[i][0].at) for i in indices), strict=True):
                    found[index] = scores.map(itemgetter(slice(stop - len(units[index][0].at), stop)))
        return [found[index] for index in range(len(units))]

    def losses(self, units: list[Unit], loss: Loss, *, learn: bool) -> tuple[list[Metrics], dict[str, float]]:
        """Apply the loss, and with `learn` add its gradient. Returns all ranks' metrics, and counts of tokens."""
        sequences = [sequence for unit in units for sequence in unit]
        total = sum(len(context(sequence, whole=bool(self.router_weight)).tokens) for sequence in sequences)

        def apply_loss(micro: MicroBatch, scored: Scored) -> tuple[Tensor, tuple[Metrics, int]]:
            batch = Batch(micro.sequences, self.policy.device, [len(units[index]) for index in micro.indices])
            value, metrics = loss(scored.scores, batch)
            if scored.router_loss is not None:
                # Not a sum over tokens, so the one term that depends on how the step is split.
                share = scored.router_loss * sum(len(sequence.tokens) for sequence in micro.sequences) / total
                value, metrics = value + self.router_weight * share, {**metrics, "aux_loss": Sum(share)}
            return value, (detach({**metrics, "loss": Sum(value)}), scored.num_computed)

        has_media = any(sequence.media for sequence in sequences)
        computation = Computation(units, loss.head, "policy", apply_loss, self.dropout and learn, has_media)
        return self._apply(computation, total, learn=learn)

    def _apply(
        self, computation: Computation[tuple[Metrics, int]], total: int, *, learn: bool
    ) -> tuple[list[Metrics], dict[str, float]]:
        units = computation.units
        active, idle = self._split_idle(units) if learn else ([], list(range(len(units))))
        found: list[tuple[Metrics, int]] = []
        with self._own_dropout(learn):
            if active:
                with torch.enable_grad(), self._summing_gradients():
                    is_scaled = self.policy.dtype == torch.float16
                    found += (self._schedule_scaled if is_scaled else self._schedule)(computation, active)
            with torch.no_grad():
                found += self._schedule(computation, idle)
        if self.mesh.world.size > 1:
            found = [each for share in self.mesh.gather([(on_cpu(m), n) for m, n in found]) for each in share]
        counts = {"tokens/total": float(total), "tokens/computed": float(sum(computed for _, computed in found))}
        return [metrics for metrics, _ in found], counts

    def _schedule_scaled(
        self, computation: Computation[tuple[Metrics, int]], indices: list[int]
    ) -> list[tuple[Metrics, int]]:
        """Run with the loss scaled, and on all ranks again with a lower scale for as long as any gradient overflows.

        Where no scale helps, the gradient is left as it is, for the step to be skipped as in any precision.
        """
        weights, step, start_again = self.policy.weights, self.policy.version, self._mark_start()
        for attempt, scale in enumerate(weights.loss_scale.candidates(step)):
            if attempt:
                start_again()
            found = self._schedule(replace(computation, loss_scale=scale), indices)
            if all(self.mesh.world.gather(gradients.unscale(weights.learned, scale))):
                weights.loss_scale.keep(scale, step)
                break
            own_loss = sum(float(metrics["loss"].values.sum()) for metrics, _ in found)
            if not math.isfinite(sum(self.mesh.world.gather(own_loss))):
                break
        return found

    def _schedule(self, computation: Computation[T], indices: list[int]) -> list[T]:
        """Run this rank's share of these units, with a backward pass if gradients are enabled."""
        shares = self._partition(computation.units, indices)
        if not shares:
            return []
        results: list[T] = []
        for number, (share, every) in enumerate(shares if self.in_step else [], 1):
            results += self._run_in_step(computation, share, every, final=number == len(shares))
        with together(self.mesh.world):  # or a rank that gives up would leave the others at the next sum
            if not self.in_step:
                results = self._run_with_retries(computation, [share for share, _ in shares])
            self._overflows.require_none()
        return results

    @cached_property
    def _overflows(self) -> OverflowWatch:
        return OverflowWatch()

    def _watching(self, policy: Policy) -> AbstractContextManager[None]:
        return self._overflows.on_final_states(policy.model, policy.dtype)

    def _summing_gradients(self) -> AbstractContextManager[None]:
        return gradients.summed(self.policy, self.mesh)

    def _run_in_step(self, computation: Computation[T], share: Share, every: Share, *, final: bool) -> Iterator[T]:
        """Run as many micro-batches as any rank has, since each pass of a sharded model is a collective."""
        batches = self._plan(computation.units, share)
        sizes = {index: sum(map(len, unit)) for index, unit in every.items()}
        smallest = min(sizes, key=sizes.__getitem__)
        filler = MicroBatch([smallest], list(computation.units[smallest]), sizes[smallest], filler=True)
        batches += [filler] * (max(self.mesh.world.gather(len(batches))) - len(batches))
        for number, micro in enumerate(_shown(batches), 1):
            with without_retry(micro.size):
                result = self._run(computation, replace(micro, last=final and number == len(batches)))
            if not micro.filler:
                yield result

    def _run_with_retries(self, computation: Computation[T], shares: list[Share]) -> list[T]:
        """Run the micro-batches. One that fails has left part of its gradient in the sum, so all are run again."""
        start_again = self._mark_start()
        while True:
            results: list[T] = []
            for micro in _shown([micro for share in shares for micro in self._plan(computation.units, share)]):
                try:
                    results.append(self._run(computation, micro))
                except Exception as error:
                    if not self._recover(error, micro):
                        raise
                    break
            else:
                return results
            start_again()

    def _recover(self, error: Exception, micro: MicroBatch) -> bool:
        """Change what made this micro-batch fail, and tell whether the error is one that another try can avoid."""
        if not isinstance(error, torch.OutOfMemoryError):
            return False
        if not self.memory.shrink(micro.size, divisible=len(micro.indices) > 1):
            raise InputError(self._too_large.format(micro.size)) from error
        warn_once("Memory ran out, so micro-batches are smaller from here on. Results do not change.")
        return True

    def _mark_start(self) -> Callable[[], None]:
        """Return a function that takes back the gradient of this call, and the random numbers drawn from here on."""
        randomness = random_state(self.policy.device)

        def start_again() -> None:
            set_random_state(randomness, self.policy.device)
            if torch.is_grad_enabled():  # only then is the gradient of earlier calls set aside
                self.policy.weights.clear_gradients()

        return start_again

    def _run(self, computation: Computation[T], micro: MicroBatch) -> T:
        head, policy = computation.head, self.policy_of(computation.weights)
        if head.reference:
            micro = replace(micro, reference=self._reference_logprobs(micro, head))
        if head.divergence is not None:
            teacher = self.policy_of(micro.sequences[0].teacher.weights)
            with self._watching(teacher), torch.no_grad():
                states = teacher.teacher_states(teacher_views(micro), self.memory.savings(micro.size))
            micro = replace(micro, teacher=states)
        with self._running(policy, computation.dropout), self._watching(policy):
            value, result = computation.finish(micro, self._forward(policy, micro, head))
            if torch.is_grad_enabled():
                factor = 0.0 if micro.filler else computation.loss_scale
                value = value if factor is None else factor * value.float()
                policy.backward(value, last=micro.last, media=computation.has_media)
        return result

    @contextmanager
    def _running(self, policy: Policy, dropout: bool) -> Iterator[None]:
        learns = torch.is_grad_enabled() and policy.device.type == "cpu"  # a GPU would add rows in no fixed order
        forwards = row_wise_forwards(policy.model, policy.weights.with_working_copies) if learns else {}
        with policy.running(dropout=dropout), attached("forward", forwards):
            yield

    def _forward(self, policy: Policy, micro: MicroBatch, head: Head) -> Scored:
        routes, savings = (
            bool(self.router_weight) and policy.model is self.policy.model,
            self.memory.savings(micro.size),
        )
        scored = policy.score(micro.sequences, head, savings=savings, router_loss=routes, teacher=micro.teacher)
        return replace(scored, scores=replace(scored.scores, reference=micro.reference))

    @torch.no_grad()
    def _reference_logprobs(self, micro: MicroBatch, head: Head) -> Tensor:
        """Score the policy's own micro-batch, so that equal weights give equal logprobs even in bf16."""
        if "reference_logprobs" in (batch := Batch(micro.sequences, self.policy.device)):
            return batch["reference_logprobs"]
        with (reference := self.policy_of("reference")).running(), self._watching(reference):
            return self._forward(reference, micro, head.logprobs_only).scores.logprobs

    @contextmanager
    def _own_dropout(self, learn: bool) -> Iterator[None]:
        """Seed dropout by rank: other data or layers need other masks, and ranks that split a layer need the same."""
        if not (learn and self.dropout and self.mesh.world.size > 1):
            yield
            return
        seed, device = self.mesh.world.broadcast(int(torch.randint(2**62, ()))), self.policy.device
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.manual_seed(seed + self.mesh.world.rank // self.mesh.parallel.tensor)
            yield

    def _split_idle(self, units: list[Unit]) -> tuple[list[int], list[int]]:
        active, idle = list[int](), list[int]()
        for index, unit in enumerate(units):
            skip = not self.router_weight and all(s.columns.get("idle", 0) for s in unit)
            (idle if skip else active).append(index)
        # A zero gradient is still a gradient: momentum and weight decay must take their step.
        return (active, idle) if active else (idle[:1], idle[1:])

    def _partition(self, units: list[Unit], indices: list[int]) -> list[tuple[Share, Share]]:
        """Return this rank's share, and all ranks' shares together, for each kind of unit."""
        # A micro-batch has one teacher, whose head is applied beside the model's own, and runs the reference or not.
        kinds = defaultdict[tuple[str, bool], list[int]](list)
        for index in indices:
            scored = all("reference_logprobs" in sequence.columns for sequence in units[index])
            kinds[units[index][0].teacher.weights, scored].append(index)
        # Each rank has tried the media by itself, and ranks with different layouts would partition differently.
        has_media = any(sequence.media for index in indices for sequence in units[index])
        if has_media and any(self.mesh.world.gather(self.policy.vision.needs_rows)):
            self.policy.vision.needs_rows = True
        shares = []
        for alike in kinds.values():
            tokens = {i: [self.policy.footprint(s, whole=bool(self.router_weight)) for s in units[i]] for i in alike}
            places = partition(list(tokens.values()), self.policy.layout, self.mesh.data_size)[self.mesh.data_rank]
            shares.append(({alike[place]: tokens[alike[place]] for place in places}, tokens))
        return shares

    def _plan(self, units: list[Unit], share: Share) -> list[MicroBatch]:
        indices, memory = list(share), self.memory
        batches = plan(list(share.values()), self.policy.layout, memory.budget, memory.most) if share else []
        chosen = [([indices[place] for place in places], size) for places, size in batches]
        return [MicroBatch(own, [sequence for index in own for sequence in units[index]], size) for own, size in chosen]


def _shown(batches: list[MicroBatch]) -> Iterator[MicroBatch]:
    return counted("training" if torch.is_grad_enabled() else "forward pass", batches)


def teacher_views(micro: MicroBatch) -> list[Sequence]:
    """Return each sequence as its teacher reads it, which may be after another prompt."""
    return [sequence.teacher.view or sequence for sequence in micro.sequences]


@contextmanager
def without_retry(tokens: int) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise InputError(
            f"Out of memory on {tokens} tokens, and ranks that share weights cannot try again. "
            "Lower micro_batch_tokens, turn activation checkpointing on, or use more ranks."
        ) from error
