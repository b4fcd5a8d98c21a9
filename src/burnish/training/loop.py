"""The one training loop. It knows an `Algorithm`, a `Learner` and a few numbers, and no method in particular."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Protocol

from torch.optim.lr_scheduler import LRScheduler

from burnish.algorithms.follower import Follower
from burnish.algorithms.step import Algorithm, Step
from burnish.errors import SamplerLostError
from burnish.learner import Learner
from burnish.notices import log
from burnish.state import State
from burnish.training.callbacks import Callbacks
from burnish.training.checkpoints import Checkpoint
from burnish.training.metrics import Meter, Outcome
from burnish.training.progress import Progress
from burnish.training.randomness import undrawn
from burnish.training.record import Recorder
from burnish.training.schedule import follows_metric
from burnish.training.signals import Signals
from burnish.world import world


@dataclass(frozen=True)
class LoopSettings:
    max_steps: int
    max_grad_norm: float | None  # None: no clipping
    num_rows: int  # in one epoch
    show_bar: bool
    eval_on_start: bool


class Owner(Protocol):
    """What the loop asks for between two steps."""

    def evaluate(self) -> dict[str, float]:
        """The entry that was logged, or an empty one if there is nothing to evaluate on."""

    def save(self, *, interrupted: bool) -> Checkpoint: ...

    def mark(self) -> Callable[[], None]:
        """A call that takes the samplers' random numbers back to where they are now."""


@dataclass
class Loop:
    algorithm: Algorithm
    learner: Learner
    scheduler: LRScheduler
    callbacks: Callbacks
    recorder: Recorder
    owner: Owner
    settings: LoopSettings
    followers: tuple[Follower, ...] = ()
    _meter: Meter = field(default_factory=Meter, init=False)
    _signals: Signals = field(default_factory=Signals, init=False)
    _in_epoch: bool = field(default=False, init=False)  # until on_epoch_end, which comes after the last step's save
    _progress: Progress = field(init=False)

    @property
    def num_steps(self) -> int:
        return self._meter.num_steps

    def state_dict(self) -> State:
        control = self.callbacks.control
        put_off = {"evaluation": control.should_evaluate, "save": control.should_evaluate and control.should_save}
        return {"in_epoch": self._in_epoch, "put_off": put_off, "meter": self._meter.state_dict()}

    def load_state_dict(self, state: State) -> None:
        control, self._in_epoch = self.callbacks.control, state["in_epoch"]
        control.should_evaluate, control.should_save = state["put_off"]["evaluation"], state["put_off"]["save"]
        self._meter.load_state_dict(state["meter"])

    def begin(self) -> None:
        self.learner.zero_grad()
        num_epochs = math.ceil(self.settings.max_steps / self.algorithm.steps_per_epoch)
        with self._undrawn(self.num_steps > 0):
            self.callbacks.begin(self.settings.max_steps, num_epochs)

    def run(self) -> dict[str, float]:
        """Train until the last step or a callback's request, and return the closing log entry."""
        callbacks, settings, resumed = self.callbacks, self.settings, self.num_steps > 0
        self._progress = Progress(
            settings.max_steps, self.algorithm.headline, show_bar=settings.show_bar, done=self.num_steps
        )
        if settings.eval_on_start and not resumed:
            self._show(self.owner.evaluate())
        ahead = self.algorithm.ahead.running(settings.max_steps) if self.algorithm.ahead else nullcontext()
        with self._signals, self._progress, self._saving_if_lost(), ahead:
            if resumed:
                callbacks.agree()
                self._attend()
            is_over = resumed and self._is_over
            while self._in_epoch or not is_over:
                self._epoch(is_over)
                is_over = self._is_over
        self.algorithm.finish()
        summary = self._meter.summary(num_samples=callbacks.state.epoch * settings.num_rows)
        summary = callbacks.log(summary | {"total_flos": callbacks.state.total_flos})
        self._show(summary)
        return summary

    @property
    def _is_over(self) -> bool:
        return self.callbacks.should_stop or self.num_steps >= self.settings.max_steps

    def _epoch(self, is_over: bool) -> None:
        """A whole epoch, or what a checkpoint left of one, which may be only its end."""
        num_left = -self.num_steps % self.algorithm.steps_per_epoch
        has_begun = self._in_epoch or num_left > 0
        with self._undrawn(has_begun):
            self.callbacks.fire("on_epoch_begin")
        self._in_epoch = True
        for steps_left in reversed(range(0 if is_over else num_left if has_begun else self.algorithm.steps_per_epoch)):
            step, outcome = self._step(self.num_steps)
            self._meter.add(outcome)
            self._progress.advance(outcome)
            self.recorder.step(self.num_steps, step, outcome)
            del step  # its images must not outlast the next step's
            self.callbacks.end_step(outcome, ends_epoch=not steps_left)
            self._attend()
            if self.callbacks.should_stop:
                break
        self._in_epoch = False
        self.callbacks.fire("on_epoch_end")
        self.callbacks.agree()
        self._attend()

    def _step(self, number: int) -> tuple[Step, Outcome]:
        self.callbacks.fire("on_step_begin")
        start = time.perf_counter()
        step = self._prepare(number)
        result = self.learner.forward_backward(step.units, step.loss)
        self.callbacks.end_backward()
        learning_rate = float(self.learner.optimizer.param_groups[0]["lr"])
        update = self.learner.optim_step(max_grad_norm=self.settings.max_grad_norm)
        self.callbacks.fire("on_optimizer_step")
        if not follows_metric(self.scheduler):
            self.scheduler.step()
        for follower in self.followers:
            follower.follow(self.learner, number + 1)
        # Reading the metrics waits for the device, so it comes after all of the step's work has been queued.
        metrics = {**result.metrics, **step.metrics}
        metrics |= self.algorithm.after_step(metrics)
        return step, Outcome(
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

    def _prepare(self, number: int) -> Step:
        algorithm = self.algorithm
        if algorithm.ahead is None:
            return algorithm.step(number)
        before, rewind = algorithm.state_dict(), self.owner.mark()
        try:
            algorithm.ahead.advance(number)
            step = algorithm.step(number)
        except SamplerLostError:
            algorithm.load_state_dict(before)  # for the checkpoint, which must hold nothing of half a step
            rewind()
            raise
        return replace(step, metrics={**step.metrics, **algorithm.ahead.staleness()})

    @contextmanager
    def _saving_if_lost(self) -> Iterator[None]:
        try:
            yield
        except SamplerLostError as error:
            if not self.num_steps:
                raise
            saved = self._save(interrupted=True)
            raise SamplerLostError(f"{error} {_account('Stopped', saved)}") from error

    def _attend(self) -> None:
        """Log, evaluate and save, as the callbacks have agreed. A signal does not wait for an evaluation to begin."""
        callbacks = self.callbacks
        if callbacks.control.should_log and self._meter.has_news:
            self._show(callbacks.log(self._meter.flush()))
            callbacks.agree()
        if callbacks.control.should_evaluate:
            should_save = callbacks.control.should_save
            self._heed_signal()
            callbacks.control.should_save = should_save
            self._show(self.owner.evaluate())
            callbacks.control.should_evaluate = False
            callbacks.agree()
        self._heed_signal(self._save() if callbacks.control.should_save else None)

    def _show(self, entry: dict[str, float]) -> None:
        if entry and world().is_first:
            self._progress.show_log(self.num_steps, entry)

    def _save(self, *, interrupted: bool = False) -> Checkpoint:
        with self._undrawn(True):
            checkpoint = self.owner.save(interrupted=interrupted or self._signals.has_come())
            self.callbacks.fire("on_save")
        self.callbacks.agree()
        return checkpoint

    def _heed_signal(self, saved: Checkpoint | None = None) -> None:
        if not self._signals.has_come():
            return
        if saved is None or not saved.resumable:
            saved = self._save()
        log.warning(_account("Interrupted", saved))
        self._signals.release()

    def _undrawn(self, wanted: bool) -> AbstractContextManager[None]:
        """For what a run does only because it is saved or resumed."""
        return undrawn(self.learner.policy.device) if wanted else nullcontext()


def _account(what: str, saved: Checkpoint) -> str:
    how = " To go on, run this again with resume_from_checkpoint=True (--resume_from_checkpoint)."
    return f"{what} after step {saved.step}, and saved {saved.folder}.{how * saved.resumable}"
