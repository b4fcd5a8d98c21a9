"""Dynamic sampling (DAPO, arXiv:2503.14476): fill a generation batch with groups whose rewards differ."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from burnish.algorithms.groups import Group
from burnish.notices import warn_once


@dataclass
class DynamicSampling:
    """Samples spare batches of prompts until enough groups vary. Copies of those then fill any places that are left."""

    max_batches: int  # sampled for one generation batch, the planned one included
    copy_above: float | None = None  # the share of varied groups that is enough; None: all of them
    num_spares: int = 0  # batches drawn so far

    def refill(
        self, groups: list[Group], draw_spare: Callable[[int], list[Group]], random: np.random.Generator
    ) -> tuple[list[Group], dict[str, float]]:
        """As many groups as were given, and metrics."""
        size, first = len(groups), self.num_spares
        varied = [group for group in groups if not group.flat]
        while not self._enough(len(varied), size) and self.num_spares - first + 1 < self.max_batches:
            varied += [group for group in draw_spare(self.num_spares) if not group.flat]
            self.num_spares += 1
        missing = max(size - len(varied), 0)
        if self._enough(len(varied), size):
            filling = [varied[index] for index in np.resize(random.permutation(len(varied)), missing)]
        else:
            warn_once(
                f"Dynamic sampling found too few groups whose rewards differ within max_sample_batches="
                f"{self.max_batches}, so flat groups fill the rest. Raise it, or check how hard the task is."
            )
            filling = [group for group in groups if group.flat][:missing]
        metrics = {
            "dynamic_sampling/extra_prompts": (self.num_spares - first) * size,
            "dynamic_sampling/frac_filled": missing / size,
        }
        return varied[:size] + filling, metrics

    def _enough(self, num_varied: int, size: int) -> bool:
        return num_varied >= size or (self.copy_above is not None and num_varied > self.copy_above * size)
