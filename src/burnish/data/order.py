"""Decides which rows make up each batch. It keeps no position, so there is nothing to save or resume."""

import math

import numpy as np
import torch

from burnish.errors import InputError
from burnish.sequence import IntArray


class Order:
    """Batches of row numbers, equal to those of TRL's trainers under the same seed.

    `drop_last` drops each epoch's incomplete last block of `micro_batch_size` rows (by default, of `batch_size`).
    Epoch `e` is shuffled with `seed + e`, as in SFT and DPO; with `reseed=False` one generator runs on through the
    epochs, as in GRPO. `dataset_seed` first permutes the rows once, as `Dataset.shuffle(dataset_seed)` does.
    """

    def __init__(
        self,
        num_rows: int,
        batch_size: int,
        *,
        seed: int,
        shuffle: bool = True,
        drop_last: bool = False,
        micro_batch_size: int | None = None,
        reseed: bool = True,
        dataset_seed: int | None = None,
    ) -> None:
        block = batch_size if micro_batch_size is None else micro_batch_size
        if min(batch_size, block) < 1:
            raise InputError(f"The batch size must be at least 1, not {min(batch_size, block)}.")
        self._num_used = num_rows - num_rows % block if drop_last else num_rows
        if not self._num_used:
            raise InputError(
                f"One batch needs {block} rows and the dataset has {num_rows}, so nothing would be trained. "
                "Lower the batch size or add rows."
            )
        self.num_rows, self.batch_size, self.micro_batch_size = num_rows, batch_size, block
        self.batches_per_epoch = math.ceil(self._num_used / batch_size)
        self._seed, self._shuffle, self._reseed = seed, shuffle, reseed
        self._rows = np.arange(num_rows)
        if dataset_seed is not None:
            self._rows = np.random.default_rng(dataset_seed).permutation(num_rows)
        self._generator = torch.Generator().manual_seed(seed)
        self._drawn_epoch, self._drawn = -1, self._rows

    def batch(self, number: int) -> list[int]:
        """Return the rows of a batch. Numbers count on through the epochs, and may be asked for in any order."""
        epoch, index = divmod(number, self.batches_per_epoch)
        start = index * self.batch_size
        return self._permutation(epoch)[start : min(start + self.batch_size, self._num_used)].tolist()

    def epoch(self, number: int) -> float:
        """Return the passes over the data once this batch is done. Like transformers, it counts micro-batches."""
        epoch, index = divmod(number, self.batches_per_epoch)
        num_done = min((index + 1) * self.batch_size, self._num_used)
        return epoch + math.ceil(num_done / self.micro_batch_size) / math.ceil(self._num_used / self.micro_batch_size)

    def _permutation(self, epoch: int) -> IntArray:
        while self._shuffle and self._drawn_epoch != epoch:
            if self._reseed or epoch < self._drawn_epoch:
                first = epoch if self._reseed else 0
                self._generator.manual_seed(self._seed + first)
                self._drawn_epoch = first - 1
            self._drawn = self._rows[torch.randperm(self.num_rows, generator=self._generator, device="cpu").numpy()]
            self._drawn_epoch += 1
        return self._drawn
