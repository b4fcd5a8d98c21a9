"""Supervised fine-tuning: the mean cross-entropy over all of a step's targets."""

from burnish.algorithms.base import Algorithm, Step
from burnish.data import Examples, Order
from burnish.objectives import CrossEntropy
from burnish.sequence import Sequence


class SFT(Algorithm):
    def __init__(self, examples: Examples, order: Order, loss: CrossEntropy) -> None:
        self._examples, self._order, self._loss = examples, order, loss
        self.steps_per_epoch = order.batches_per_epoch

    def step(self, number: int) -> Step:
        rows = self._order.batch(number)
        sequences = [sequence for row in rows for sequence in self._examples[row]]
        return likelihood_step(sequences, self._loss, self._order.epoch(number), len(rows))


def likelihood_step(sequences: list[Sequence], loss: CrossEntropy, epoch: float, num_rows: int) -> Step:
    # A piece of a split row can be all prompt. If a step has no other, the optimizer still takes its step.
    trained = [sequence for sequence in sequences if len(sequence.at)] or sequences[:1]
    num_targets = sum(len(sequence.at) for sequence in trained)
    return Step(
        units=[(sequence.with_columns(weights=1 / max(num_targets, 1)),) for sequence in trained],
        loss=loss,
        epoch=epoch,
        num_tokens=sum(len(sequence.tokens) for sequence in sequences),
        num_rows=num_rows,
        divisor=num_targets,
    )
