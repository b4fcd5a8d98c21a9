"""The one training loop. It knows an `Algorithm`, a `Learner` and a few numbers, and no method in particular."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from torch.optim.lr_scheduler import LRScheduler

from burnish.algorithms.follower import Follower
from burnish.algorithms.step import Algorithm
from burnish.learner import Learner
from burnish.training.callbacks import Callbacks
from burnish.training.metrics import Meter, Outcome
from burnish.training.progress import Progress


@dataclass(frozen=True)
class LoopSettings:
    max_steps: int
    max_grad_norm: float | None  # None: no clipping
    num_rows: int  # in one epoch
    show_bar: bool


@dataclass(frozen=True)
class Loop:
    algorithm: Algorithm
    learner: Learner
    scheduler: LRScheduler
    callbacks: Callbacks
    save: Callable[[int], None]  # writes the checkpoint of a step
    settings: LoopSettings
    followers: tuple[Follower, ...] = ()

    def run(self) -> dict[str, float]:
        """Train until the last step or a callback's request, and return the closing log entry."""
        callbacks, settings = self.callbacks, self.settings
        num_epochs = math.ceil(settings.max_steps / self.algorithm.steps_per_epoch)
        self.learner.refresh()
        self.learner.zero_grad()
        meter = Meter()
        callbacks.begin(settings.max_steps, num_epochs)
        with Progress(settings.max_steps, self.algorithm.headline, show_bar=settings.show_bar) as progress:
            for _ in range(num_epochs):
                self._epoch(meter, progress)
                if callbacks.should_stop:
                    break
        self.algorithm.finish()
        summary = meter.summary(num_samples=callbacks.state.epoch * settings.num_rows)
        summary = callbacks.log(summary | {"total_flos": callbacks.state.total_flos})
        progress.show_log(meter.num_steps, summary)
        callbacks.fire("on_train_end")
        return summary

    def _epoch(self, meter: Meter, progress: Progress) -> None:
        self.callbacks.fire("on_epoch_begin")
        for steps_left in reversed(range(self.algorithm.steps_per_epoch)):
            outcome = self._step(meter.num_steps)
            meter.add(outcome)
            progress.advance(outcome)
            self.callbacks.end_step(outcome, ends_epoch=not steps_left)
            self._log_and_save(meter, progress)
            if self.callbacks.should_stop:
                break
        self.callbacks.fire("on_epoch_end")
        self._log_and_save(meter, progress)

    def _step(self, number: int) -> Outcome:
        self.callbacks.fire("on_step_begin")
        start = time.perf_counter()
        step = self.algorithm.step(number)
        result = self.learner.forward_backward(step.units, step.loss)
        self.callbacks.end_backward()
        learning_rate = float(self.learner.optimizer.param_groups[0]["lr"])
        update = self.learner.optim_step(max_grad_norm=self.settings.max_grad_norm)
        self.callbacks.fire("on_optimizer_step")
        self.scheduler.step()
        for follower in self.followers:
            follower.follow(self.learner, number + 1)
        # Reading the metrics waits for the device, so it comes after all of the step's work has been queued.
        metrics = {**result.metrics, **step.metrics}
        metrics |= self.algorithm.after_step(metrics)
        return Outcome(
            loss=metrics.pop("loss"),
            grad_norm=update["grad_norm"],
            learning_rate=learning_rate,
            epoch=step.epoch,
            num_tokens=step.num_tokens,
            tokens_unshared=metrics.pop("tokens/total", 0.0),
            tokens_computed=metrics.pop("tokens/computed", 0.0),
            seconds=time.perf_counter() - start,
            seconds_sampling=step.seconds.get("sampling", 0.0),
            seconds_rewards=step.seconds.get("rewards", 0.0),
            metrics=metrics,
        )

    def _log_and_save(self, meter: Meter, progress: Progress) -> None:
        if self.callbacks.control.should_log and meter.has_news:
            progress.show_log(meter.num_steps, self.callbacks.log(meter.flush()))
        if self.callbacks.control.should_save:
            self.save(meter.num_steps)
            self.callbacks.fire("on_save")
