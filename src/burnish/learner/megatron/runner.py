"""Runs this rank's share of a step through Megatron's schedules. The last stage applies the head and the loss."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from burnish.errors import InputError
from burnish.kernels.head import TeacherStates
from burnish.learner.megatron.policy import MegatronPolicy
from burnish.learner.micro_batches import MicroBatchRunner, without_retry
from burnish.model.policy import Scored, context
from burnish.objectives.loss import Batch, Head, Loss, Scores
from burnish.objectives.metrics import Metrics, Sum, detach
from burnish.sequence import Sequence, Unit


@dataclass
class _Work:
    """A micro-batch, and on the last stage what other weights made of it."""

    indices: list[int]
    sequences: list[Sequence]
    size: int
    recompute: int
    reference: Tensor | None = None
    teacher: TeacherStates | None = None


class MegatronRunner(MicroBatchRunner):
    """There is one working copy, so the reference and the teacher see all micro-batches before the policy does."""

    def scores(self, units: list[Unit], head: Head, weights: str) -> list[Scores]:
        batches: list[tuple[list[int], Scores]] = []

        def keep(work: _Work, scored: Scored) -> Tensor:
            batches.append((work.indices, scored.scores))
            return scored.scores.logprobs

        self._score_all(units, list(range(len(units))), head, weights, keep)
        return self._by_unit(units, batches)

    def losses(self, units: list[Unit], loss: Loss, *, learn: bool) -> tuple[list[Metrics], dict[str, float]]:
        found: list[tuple[Metrics, int]] = []
        refusals: list[str] = []

        def apply(work: _Work, scored: Scored) -> Tensor:
            batch = Batch(work.sequences, self.policy.device, [len(units[index]) for index in work.indices])
            try:
                value, metrics = loss(scored.scores, batch)
            except InputError as error:  # the other stages are waiting for a gradient
                refusals.append(str(error))
                return scored.scores.logprobs.sum()
            found.append((detach({**metrics, "loss": Sum(value)}), scored.num_computed))
            return value

        def run(indices: list[int]) -> None:
            self._score_all(units, indices, loss.head, "policy", apply, dropout=self.dropout and learn)
            if refusal := next((each[0] for each in self.mesh.world.gather(refusals) if each), None):
                raise InputError(refusal)

        active, idle = self._split_idle(units) if learn else ([], list(range(len(units))))
        with self._own_dropout(learn):
            if active:
                with torch.enable_grad(), self._under("policy").working.summing_gradients():
                    run(active)
            with torch.no_grad():
                run(idle)
        return self._gathered(found, sum(len(context(sequence).tokens) for unit in units for sequence in unit))

    def _score_all(
        self,
        units: list[Unit],
        indices: list[int],
        head: Head,
        weights: str,
        finish: Callable[[_Work, Scored], Tensor],
        dropout: bool = False,
    ) -> None:
        policy = self._under(weights)

        def score(work: _Work) -> Tensor:
            scored = policy.score(work.sequences, head, recompute=work.recompute, teacher=work.teacher)
            return finish(work, replace(scored, scores=replace(scored.scores, reference=work.reference)))

        for share, every in self._dealt(units, indices):
            works = [
                _Work(
                    micro.indices,
                    [sequence for index in micro.indices for sequence in units[index]],
                    micro.size,
                    self.memory.layers_to_recompute(micro.size) * torch.is_grad_enabled(),
                )
                for micro in self._planned(share)
            ]
            example = units[next(iter(every))]  # a rank with no share must follow the others from weights to weights
            if head.reference:
                self._add_reference(works, example, head.logprobs_only)
            if head.divergence is not None:
                self._add_teaching(works, self._under(example[0].teacher.weights))
            _schedule(policy, works, score, dropout=dropout)

    @torch.no_grad()
    def _add_reference(self, works: list[_Work], example: Unit, head: Head) -> None:
        if all("reference_logprobs" in sequence.columns for sequence in example):
            for work in works:
                work.reference = Batch(work.sequences, self.policy.device)["reference_logprobs"]
            return
        reference = self._under("reference")
        found = _schedule(reference, works, lambda work: reference.score(work.sequences, head).scores.logprobs)
        for work, logprobs in zip(works, found, strict=False):
            work.reference = logprobs

    @torch.no_grad()
    def _add_teaching(self, works: list[_Work], teacher: MegatronPolicy) -> None:
        views = [replace(work, sequences=[s.teacher.view or s for s in work.sequences]) for work in works]
        found = _schedule(teacher, views, lambda work: teacher.scored_hidden(work.sequences))
        project = teacher.kept_head()
        for work, hidden in zip(works, found, strict=False):
            work.teacher = TeacherStates(hidden, project)

    def _under(self, weights: str) -> MegatronPolicy:
        return cast(MegatronPolicy, self.policy_of(weights))


def _schedule(
    policy: MegatronPolicy, works: list[_Work], finish: Callable[[_Work], Tensor], *, dropout: bool = False
) -> list[Tensor]:
    """The last stage runs `finish` and gets its results, which are the losses if gradients are enabled."""
    learn = torch.is_grad_enabled()

    def forward(remaining: Iterator[_Work], gpt: Any) -> tuple[Tensor, Callable[[Tensor], tuple[Tensor, int, Tensor]]]:
        work = next(remaining)
        output = finish(work) if gpt.post_process else policy.pass_on(work.sequences, work.recompute * learn)
        return output, lambda value: (value, 0, value.detach())

    with policy.running(dropout=dropout), without_retry(max((work.size for work in works), default=0)):
        if not works:
            return []
        return get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=iter(works),
            model=policy.gpt,
            num_microbatches=len(works),
            seq_length=0,  # the stages tell each other
            micro_batch_size=1,
            forward_only=not learn,
        )
