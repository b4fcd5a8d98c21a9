"""TRL's batch arithmetic for online methods: when to sample, and which samples each optimizer step trains on."""

import math
from dataclasses import dataclass

from burnish.data import Order
from burnish.runtime.logs import log


@dataclass(frozen=True)
class BatchSlice:
    """One of the equal parts of a generation batch, as used by one step."""

    batch: int
    is_first: bool  # of all the batch's uses
    index: int
    of: int

    def cut(self, size: int) -> slice:
        return slice(size * self.index // self.of, size * (self.index + 1) // self.of)


class GenerationSchedule:
    """A generation batch is cut into `parts`, and passed over `iterations` times. A step takes `accumulation` parts.

    Rows that are too few for an epoch's last batch are left out, unless `every_row` is set.
    """

    def __init__(
        self,
        num_rows: int,
        num_prompts: int,
        *,
        parts: int,
        iterations: int,
        accumulation: int,
        shuffle: bool,
        seed: int,
        every_row: bool = False,
    ) -> None:
        if num_rows < num_prompts and not every_row:
            log.warning(f"A generation batch takes {num_prompts} prompts, but there are {num_rows}: it will use those.")
        elif (left := num_rows % num_prompts) and not every_row:
            log.info(f"Each epoch leaves out {left} of {num_rows} prompts, too few for a batch of {num_prompts}.")
        self._order = Order(
            num_rows, min(num_prompts, num_rows), seed=seed, shuffle=shuffle, drop_last=not every_row, reseed=False
        )
        self._spares = Order(num_rows, self._order.batch_size, seed=seed + 1, drop_last=True, reseed=False)
        self._parts, self._uses, self._accumulation = parts, parts * iterations, accumulation
        self._shares_per_epoch = self._order.batches_per_epoch * self._uses
        self.steps_per_epoch = math.ceil(self._shares_per_epoch / accumulation)
        self.on_policy = accumulation % self._uses == 0  # no sample outlives the weights that wrote it

    def shares(self, step: int) -> list[BatchSlice]:
        return [
            BatchSlice(n // self._uses, n % self._uses == 0, n % self._parts, self._parts) for n in self._span(step)
        ]

    def rows(self, batch: int) -> list[int]:
        return self._order.batch(batch)

    def first_batch(self, step: int) -> int:
        """The first generation batch that no step before this one has used."""
        return -(-self._span(step).start // self._uses)

    def steps_of(self, batch: int) -> range:
        epoch, start = divmod(batch * self._uses, self._shares_per_epoch)
        first, last = (epoch * self.steps_per_epoch + n // self._accumulation for n in (start, start + self._uses - 1))
        return range(first, last + 1)

    def reuses_after(self, step: int) -> bool:
        """Whether the next step starts with a share of this step's generation batch."""
        return self._span(step).stop % self._uses != 0

    def spare(self, number: int) -> list[int]:
        """Rows for a method that needs more than planned. They have a random order of their own, and end no epoch."""
        return self._spares.batch(number)

    def epoch(self, step: int) -> float:
        return self._span(step).stop / self._shares_per_epoch

    def _span(self, step: int) -> range:
        epoch, index = divmod(step, self.steps_per_epoch)
        start = epoch * self._shares_per_epoch + index * self._accumulation
        return range(start, min(start + self._accumulation, (epoch + 1) * self._shares_per_epoch))
