"""Training a reward model on pairs. The two sides share their prompt, which is computed once."""

import numpy as np

from burnish.algorithms.step import Algorithm, Step
from burnish.data import Examples, Order
from burnish.objectives.ranking import RankingLoss
from burnish.sequence import Sequence


class RewardModelling(Algorithm):
    """The learner must have a scalar head."""

    headline = "accuracy"

    def __init__(self, pairs: Examples, order: Order, loss: RankingLoss, pad_token_id: int) -> None:
        self._pairs, self._order, self._loss, self._pad = pairs, order, loss, pad_token_id
        self.steps_per_epoch = order.batches_per_epoch

    def step(self, number: int) -> Step:
        pairs = [self._pairs[row] for row in self._order.batch(number)]
        return Step(
            units=[tuple(self._pooled(side).with_columns(weights=1 / len(pairs)) for side in pair) for pair in pairs],
            loss=self._loss,
            epoch=self._order.epoch(number),
            num_tokens=sum(len(side.tokens) for pair in pairs for side in pair),
            num_rows=len(pairs),
        )

    def _pooled(self, side: Sequence) -> Sequence:
        """Scored where transformers will read the saved model: at the last token that is not the pad id."""
        at = np.flatnonzero(side.tokens != self._pad).max(initial=0, keepdims=True)
        return Sequence(side.tokens, at, side.tokens[at], side.columns)
