"""Direct preference optimization (arXiv:2305.18290). A pair shares its prompt, which is computed once."""

from statistics import fmean

from burnish.algorithms.precomputed import Units
from burnish.algorithms.step import Algorithm, Step
from burnish.data import Order
from burnish.objectives import PreferenceLoss


class DPO(Algorithm):
    """The learner must hold weights named "reference", unless the pairs carry their `reference_logprobs`.

    The "sft" loss divides by `chosen_length`, or else by the mean length of each step's chosen sides.
    """

    def __init__(self, pairs: Units, order: Order, loss: PreferenceLoss, chosen_length: float | None = None) -> None:
        self._pairs, self._order, self._loss, self._chosen_length = pairs, order, loss, chosen_length
        self.steps_per_epoch = order.batches_per_epoch

    def step(self, number: int) -> Step:
        pairs = [self._pairs[row] for row in self._order.batch(number)]
        chosen_length = self._chosen_length or fmean(len(chosen.at) for chosen, _ in pairs)
        columns = {"weights": 1 / len(pairs), "mean_chosen_length": chosen_length}
        sides = [side.with_columns(**columns) for pair in pairs for side in pair]
        size = 2 * (self._order.micro_batch_size if self._loss.compares_pairs else 1)
        return Step(
            units=[tuple(sides[start : start + size]) for start in range(0, len(sides), size)],
            loss=self._loss,
            epoch=self._order.epoch(number),
            num_tokens=sum(len(side.tokens) for side in sides),
            num_rows=len(pairs),
        )
