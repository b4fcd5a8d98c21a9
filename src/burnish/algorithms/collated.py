"""Supervised fine-tuning on the batches of a data collator, with its usual loss or with one of the user's own."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from burnish.algorithms.base import Algorithm, Step
from burnish.algorithms.collation import Collation
from burnish.algorithms.sft import likelihood_step
from burnish.data import Order
from burnish.errors import InputError
from burnish.learner.batch_losses import BatchLoss
from burnish.learner.model_proxy import ModelProxy, likelihood_loss
from burnish.model.padded import PaddedBatch
from burnish.objectives import CrossEntropy, Mean
from burnish.runtime.logs import warn_once
from burnish.sequence import Sequence


@dataclass(frozen=True)
class OwnLoss:
    """A user's `compute_loss`, and what transformers' `Trainer` would take it to do."""

    compute: Callable[..., Any]
    takes_count: bool  # whether it is given the step's number of labels as `num_items_in_batch`
    is_scaled: bool | None  # whether a step's losses are added, and not averaged. None: if it is given that number
    appended: Mapping[str, dict[str, list[float]]]  # TRL's `_metrics`, by mode and name

    def __call__(self, count: int | None, scale: float, model: ModelProxy, inputs: dict[str, Any]) -> Tensor:
        number = None if count is None else torch.tensor(float(count), device=model.device)
        value = self.compute(model, inputs, num_items_in_batch=number)
        if not isinstance(value, Tensor) or value.numel() != 1:
            found = f"a tensor of the shape {[*value.shape]}" if isinstance(value, Tensor) else type(value).__name__
            raise InputError(f"Your loss must return a tensor with one number, not {found}.")
        if torch.is_grad_enabled() and not value.requires_grad:
            raise InputError("Your loss has no gradient. Compute it from the model's outputs, without detaching them.")
        for figures in self.appended.values():
            means = {name: Mean(torch.tensor(list(map(float, values)))) for name, values in figures.items()}
            model.loss_metrics = {**model.loss_metrics, **means}
            figures.clear()
        return scale * value.reshape(()).float()


@dataclass(kw_only=True)
class CollatedSFT(Algorithm):
    """Collates each of TRL's micro-batches, and trains their sequences as `SFT` does wherever that is exact."""

    collation: Collation
    order: Order
    batch_size: int  # of one process
    loss: CrossEntropy
    stop_tokens: Collection[int]
    own_loss: OwnLoss | None = None
    neftune_alpha: float = 0.0
    placeholders: Collection[int] | None = None  # the model's for images, if rows are to be collated one by one
    held_out: bool = False

    def __post_init__(self) -> None:
        self.steps_per_epoch = self.order.batches_per_epoch
        self._batch_loss = BatchLoss(neftune_alpha=self.neftune_alpha)

    def step(self, number: int) -> Step:
        rows, epoch = self.order.batch(number), self.order.epoch(number)
        groups = [rows[start : start + self.batch_size] for start in range(0, len(rows), self.batch_size)]
        may_unpad = not (self.own_loss or self.neftune_alpha)
        if not (may_unpad and (sequences := self._by_row(rows))):
            batches = self.collation.each(groups)
            if not may_unpad or any(batch.obstacle for batch in batches):
                return self._padded_step(groups, batches, epoch)
            sequences = [sequence for batch in batches for sequence in batch.labelled().sequences()]
        self._check_targets(sequences)
        return likelihood_step(sequences, self.loss, epoch, len(rows))

    def _by_row(self, rows: list[int]) -> list[Sequence] | None:
        """Collate each row alone, so that all further inputs are its images. None if that does not do."""
        if self.placeholders is not None:
            with suppress(InputError):  # if the whole batch fails too, that is reported
                batches = self.collation.each([[row] for row in rows])
                found = [batch.labelled().as_one_sequence(self.placeholders) for batch in batches]
                if None not in found:
                    return list(filter(None, found))
        return None

    def _padded_step(self, groups: list[list[int]], batches: list[PaddedBatch], epoch: float) -> Step:
        units = list(map(self.collation.unit, groups, batches))
        sequences, num_targets = [sequence for unit in units for sequence in unit], None
        if self.own_loss:
            functions = self._own_functions(self.own_loss, groups, batches)
        else:
            self._check_targets(sequences)
            num_targets = sum(len(batch.targets().at) for batch in batches)
            functions = [partial(self._usual_loss, num_targets)] * len(batches)
        self._batch_loss = replace(self._batch_loss, batches=batches, functions=functions)
        num_tokens, num_rows = sum(len(sequence.tokens) for sequence in sequences), sum(map(len, groups))
        return Step(units, self._batch_loss, epoch, num_tokens, num_rows=num_rows, divisor=num_targets)

    def _usual_loss(self, num_targets: int, model: ModelProxy, inputs: dict[str, Any]) -> Tensor:
        return likelihood_loss(model, inputs, self.loss, num_targets)[0]

    def _own_functions(self, loss: OwnLoss, groups: list[list[int]], batches: list[PaddedBatch]) -> list[Any]:
        counts = [batch.num_labels for batch in batches]
        is_counted = loss.takes_count and None not in counts
        if self.held_out:  # each batch's loss stands alone, and they are averaged by their rows
            shares = [len(group) / sum(map(len, groups)) for group in groups]
            return [partial(loss, n if is_counted else None, share) for n, share in zip(counts, shares, strict=True)]
        is_scaled = is_counted if loss.is_scaled is None else loss.is_scaled
        total = sum(filter(None, counts)) if is_counted else None
        return [partial(loss, total, 1 if is_scaled else 1 / len(batches))] * len(batches)

    def _check_targets(self, sequences: list[Sequence]) -> None:
        """Warn of the two ways in which collators most often spoil a run."""
        if not self.collation.is_users:
            return
        stops = list(self.stop_tokens)
        ends_in_stop = any(np.isin(sequence.tokens[-2:], stops).any() for sequence in sequences)
        if not all(len(sequence.at) for sequence in sequences):
            warn_once("data_collator leaves some rows without a token to train. Check how it finds their answers.")
        elif ends_in_stop and not any(np.isin(sequence.targets, stops).any() for sequence in sequences):
            warn_once(
                "data_collator masks every stop token, so the model will not learn to stop. This happens when it "
                "masks padding by its id, and the pad token is the stop. Mask by attention_mask instead."
            )
