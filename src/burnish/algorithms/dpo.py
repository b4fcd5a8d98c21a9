"""Direct preference optimization (arXiv:2305.18290). A pair shares its prompt, which is computed once."""

from burnish.algorithms.step import Algorithm, Step
from burnish.data import Examples, Order
from burnish.objectives import PreferenceLoss


class DPO(Algorithm):
    """The learner must hold weights named "reference"."""

    def __init__(self, pairs: Examples, order: Order, loss: PreferenceLoss) -> None:
        self._pairs, self._order, self._loss = pairs, order, loss
        self.steps_per_epoch = order.batches_per_epoch

    def step(self, number: int) -> Step:
        pairs = [self._pairs[row] for row in self._order.batch(number)]
        return Step(
            units=[tuple(side.with_columns(weights=1 / len(pairs)) for side in pair) for pair in pairs],
            loss=self._loss,
            epoch=self._order.epoch(number),
            num_tokens=sum(len(side.tokens) for pair in pairs for side in pair),
        )
