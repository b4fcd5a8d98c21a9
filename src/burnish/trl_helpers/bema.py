"""A bias-corrected exponential moving average of the weights (BEMA, arXiv:2508.00180), kept beside a run."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from burnish.errors import InputError
from burnish.model.parallel.shards import local
from burnish.runtime.logs import log
from burnish.training.run_callback import RunCallback


@dataclass(eq=False)
class BEMACallback(RunCallback):
    """Saves `average + alpha * (weights - start)` to output_dir/bema as a run ends, as of the last update.

    `start` is the weights after `update_after` steps. Every `update_freq` steps from then, the average moves by
    `beta` towards the weights. At step t, `beta` is `(lag + multiplier * t) ** -ema_power` but at least
    `min_ema_multiplier`, and `alpha` has `bias_power` instead. `device` holds three copies of what is trained.
    """

    update_freq: int = 400
    ema_power: float = 0.5
    bias_power: float = 0.2
    lag: int = 10
    update_after: int = 0
    multiplier: float = 1.0
    min_ema_multiplier: float = 0.0
    device: str = "cpu"

    def __post_init__(self) -> None:
        if self.update_freq < 1 or self.update_after < 0:
            raise InputError("BEMACallback needs an update_freq of 1 or more, and an update_after of 0 or more.")
        if min(self.lag, self.multiplier) < 0 or self.lag + self.multiplier == 0:
            raise InputError("BEMACallback needs a lag and a multiplier of 0 or more, and one of them above 0.")
        self._start = self._average = self._corrected = list[Tensor]()

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        super().on_train_begin(args, state, control)
        if state.global_step > self.update_after:
            log.warning("Checkpoints do not hold BEMACallback's average, so it starts again from the resumed weights.")
        self._restart()

    @torch.no_grad()
    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        num_steps = state.global_step - self.update_after
        if num_steps == 0:
            self._restart()
        elif num_steps > 0 and num_steps % self.update_freq == 0:
            age = self.lag + self.multiplier * state.global_step
            alpha, beta = age**-self.bias_power, max(age**-self.ema_power, self.min_ema_multiplier)
            self._corrected = []
            for master, start, average in zip(self._masters(), self._start, self._average, strict=True):
                weights = master.to(self.device)
                self._corrected.append(average.lerp_(weights, beta) + alpha * (weights - start))

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        folder = Path(args.output_dir) / "bema"
        if not self._corrected:
            log.warning(f"BEMACallback made no update, so {folder} holds the final weights. Lower its update_freq.")
        self._swap_with_masters()
        try:
            self._export(folder)
        finally:
            self._swap_with_masters()
        self._start = self._average = self._corrected = []

    def _masters(self) -> list[Tensor]:
        """Return this rank's part of each trained tensor."""
        return [local(master.data) for master in self._learner.policy.weights.masters]

    def _restart(self) -> None:
        self._start = [master.to(self.device, copy=True) for master in self._masters()]
        self._average = [start.clone() for start in self._start]
        self._corrected = []

    def _swap_with_masters(self) -> None:
        for master, corrected in zip(self._masters(), self._corrected, strict=False):
            kept = master.to(self.device, copy=True)
            master.copy_(corrected)
            corrected.copy_(kept)
