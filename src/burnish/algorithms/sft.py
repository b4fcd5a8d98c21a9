"""Supervised fine-tuning: the mean cross-entropy over all of a step's targets."""

from burnish.algorithms.step import Algorithm, Step
from burnish.data import Examples, Order
from burnish.objectives import CrossEntropy


class SFT(Algorithm):
    def __init__(self, examples: Examples, order: Order) -> None:
        self._examples, self._order = examples, order
        self.steps_per_epoch = order.batches_per_epoch

    def step(self, number: int) -> Step:
        sequences = [sequence for row in self._order.batch(number) for sequence in self._examples[row]]
        weight = 1 / sum(len(sequence.at) for sequence in sequences)
        return Step(
            units=[(sequence.with_columns(weights=weight),) for sequence in sequences],
            loss=CrossEntropy(),
            epoch=self._order.epoch(number),
            num_tokens=sum(len(sequence.tokens) for sequence in sequences),
        )
