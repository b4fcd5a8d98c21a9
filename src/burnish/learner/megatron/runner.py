"""Runs this rank's share of a step through Megatron's schedules. The last stage applies the head and the loss."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import zip_longest
from typing import Any, TypeVar, cast

import torch
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from burnish.errors import InputError
from burnish.kernels.head import TeacherStates
from burnish.learner.megatron.policy import MegatronPolicy
from burnish.learner.micro_batches import Computation, MicroBatch, MicroBatchRunner, teacher_views, without_retry
from burnish.objectives.loss import Head

T = TypeVar("T")


class MegatronRunner(MicroBatchRunner):
    """Schedules passes by weights: there is one working copy, so the reference and the teacher run first, on all."""

    def _schedule(self, computation: Computation[T], indices: list[int]) -> list[T]:
        units, head, policy = computation.units, computation.head, self._under(computation.weights)
        results, refusals = list[T](), list[str]()

        def finish(micro: MicroBatch) -> Tensor:
            scored = self._forward(policy, micro, head)
            try:
                value, result = computation.finish(micro, scored)
            except InputError as error:  # the other stages are waiting for a gradient
                refusals.append(str(error))
                return scored.scores.logprobs.sum()
            results.append(result)
            return value

        for share, every in self._partition(units, indices):
            batches = self._plan(units, share)
            example = units[next(iter(every))]  # a rank with no share must follow the others from weights to weights
            if head.reference and all("reference_logprobs" in sequence.columns for sequence in example):
                batches = [replace(micro, reference=self._reference_logprobs(micro, head)) for micro in batches]
            elif head.reference:
                batches = self._with_reference(batches, head.logprobs_only)
            if head.divergence is not None:
                batches = self._with_teacher(batches, self._under(example[0].teacher.weights))
            self._pipeline(policy, batches, finish, dropout=computation.dropout)
        if refusal := next((each[0] for each in self.mesh.world.gather(refusals) if each), None):
            raise InputError(refusal)
        return results

    def _summing_gradients(self) -> AbstractContextManager[None]:
        return self._under("policy").working.summing_gradients()

    @torch.no_grad()
    def _with_reference(self, batches: list[MicroBatch], head: Head) -> list[MicroBatch]:
        reference = self._under("reference")
        found = self._pipeline(reference, batches, lambda micro: self._forward(reference, micro, head).scores.logprobs)
        return [replace(micro, reference=logprobs) for micro, logprobs in zip_longest(batches, found)]

    @torch.no_grad()
    def _with_teacher(self, batches: list[MicroBatch], teacher: MegatronPolicy) -> list[MicroBatch]:
        views = [replace(micro, sequences=teacher_views(micro)) for micro in batches]
        found = self._pipeline(teacher, views, lambda micro: teacher.scored_hidden(micro.sequences))
        project = teacher.teacher_head()
        states = [TeacherStates(hidden, project) for hidden in found]
        return [replace(micro, teacher=state) for micro, state in zip_longest(batches, states)]

    def _pipeline(
        self,
        policy: MegatronPolicy,
        batches: list[MicroBatch],
        finish: Callable[[MicroBatch], Tensor],
        dropout: bool = False,
    ) -> list[Tensor]:
        """Only the last stage runs `finish` and gets its results, which are the losses if gradients are enabled."""

        def forward(remaining: Iterator[MicroBatch], gpt: Any) -> tuple[Tensor, Callable[[Tensor], object]]:
            micro = next(remaining)
            output = (
                finish(micro) if gpt.post_process else policy.pass_on(micro.sequences, self.memory.savings(micro.size))
            )
            return output, lambda value: (value, 0, value.detach())

        with policy.running(dropout=dropout), without_retry(max((micro.size for micro in batches), default=0)):
            if not batches:
                return []
            return get_forward_backward_func()(
                forward_step_func=forward,
                data_iterator=iter(batches),
                model=policy.gpt,
                num_microbatches=len(batches),
                seq_length=0,  # the stages tell each other
                micro_batch_size=1,
                forward_only=not torch.is_grad_enabled(),
            )

    def _under(self, weights: str) -> MegatronPolicy:
        return cast(MegatronPolicy, self.policy_of(weights))
