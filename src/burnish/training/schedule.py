"""An optimizer's schedule, and how it goes on from a checkpoint: as it was, but for the settings that have changed."""

import copy
import warnings
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau
from transformers.optimization import GreedyLR

from burnish.rollouts.user_functions import copied
from burnish.runtime.redaction import redacted
from burnish.runtime.serialization import State, UnstorableError, flatten

_RATES = ("lr", "initial_lr")


def follows_metric(scheduler: Any) -> bool:
    """Whether it steps after each evaluation, rather than after each update."""
    return isinstance(scheduler, ReduceLROnPlateau | GreedyLR)


def group_settings(optimizer: Optimizer) -> list[State]:
    return [
        {name: copy.copy(value) for name, value in group.items() if name not in ("params", "param_names")}
        for group in optimizer.param_groups
    ]


def scheduler_state(scheduler: Any) -> State | None:
    """A copy of the scheduler's state, or None if it has nothing but `step`."""
    # Not a deep copy, which could reach the whole optimizer through a scheduler's function.
    return copied(scheduler.state_dict()) if hasattr(scheduler, "state_dict") else None


@dataclass(frozen=True)
class Schedule:
    """An optimizer with its scheduler. `groups` and `start` are their settings and state before the first step.

    Both change as a run goes, so only these copies can tell what the user has changed since a checkpoint.
    """

    optimizer: Optimizer
    scheduler: Any
    groups: list[State]
    start: State | None
    shape: State  # whatever else decides the rate of each step
    is_users_optimizer: bool

    def state_dict(self) -> State:
        state = {"origin": self._origin()}
        if (reached := scheduler_state(self.scheduler)) is not None:
            with suppress(UnstorableError):  # without it, the steps are taken again
                flatten(reached)
                state["scheduler"] = reached
        return state

    def resume(self, saved: State, step: int) -> None:
        """Go on from `step`, with any changed settings. The optimizer must have loaded its saved state by now."""
        then, now = saved["origin"], self._origin()
        changed = [
            [name for name in new if new[name] != old.get(name)]
            for old, new in zip(then["groups"], now["groups"], strict=True)
        ]
        same_rates = not any(name in _RATES for names in changed for name in names)
        goes_on = same_rates and "scheduler" in saved and all(then[key] == now[key] for key in ("scheduler", "shape"))
        for group, settings, names in zip(self.optimizer.param_groups, self.groups, changed, strict=True):
            taken = names if goes_on else [*names, *(name for name in _RATES if name in settings)]
            group.update({name: copy.copy(settings[name]) for name in taken})
        if goes_on:
            self.scheduler.load_state_dict(saved["scheduler"])
        else:
            self._start_again(0 if follows_metric(self.scheduler) else step)

    def _start_again(self, num_steps: int) -> None:
        if self.start is not None:
            self.scheduler.load_state_dict(copied(self.start))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=r".*lr_scheduler\.step\(\)")  # torch misses the optimizer's steps
            for _ in range(num_steps):
                self.scheduler.step()

    def _origin(self) -> State:
        origin: State = redacted({"groups": self.groups, "scheduler": self.start, "shape": self.shape})
        return origin
