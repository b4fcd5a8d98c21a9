"""The one training loop: it asks an `Algorithm` for each step, and has a `Learner` apply it."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import copy
from dataclasses import asdict, dataclass, field, replace
from functools import partial

from burnish.algorithms.base import Algorithm, Step, WeightSync
from burnish.distributed.world import world
from burnish.learner.gradients import total_norm
from burnish.learner.learner import Learner, Result
from burnish.rollouts.rollouts import Rollouts
from burnish.runtime.logs import log
from burnish.runtime.progress import moving_weights
from burnish.runtime.randomness import preserve_rng, random_state, set_random_state
from burnish.runtime.serialization import State
from burnish.training.callbacks import Callbacks
from burnish.training.checkpoint.marker import Checkpoint
from burnish.training.interruptions import Rescue, Signals, stop_message
from burnish.training.model_edits import checksums, take_up_edits, warn_of_edits
from burnish.training.monitoring.health import Failures
from burnish.training.monitoring.metrics import Meter, Outcome
from burnish.training.monitoring.progress import TrainingProgress
from burnish.training.monitoring.record import Recorder
from burnish.training.schedule import Schedule, follows_metric


@dataclass(frozen=True)
class LoopSettings:
    max_steps: int
    num_rows: int  # in one epoch
    show_bar: bool
    eval_on_start: bool


@dataclass(kw_only=True)
class Loop:
    algorithm: Algorithm
    learners: Mapping[str, Learner]  # by the subfolder that each model is saved in: "" and perhaps "critic"
    schedules: Mapping[str, Schedule]  # of the learners
    syncs: tuple[WeightSync, ...]
    rollouts: Rollouts
    callbacks: Callbacks
    recorder: Recorder
    settings: LoopSettings
    _meter: Meter = field(default_factory=Meter, init=False)
    _failures: Failures = field(default_factory=Failures, init=False)
    _in_epoch: bool = field(default=False, init=False)  # until on_epoch_end, which comes after the last step's save
    _checksums: list[float] | None = field(default=None, init=False)  # of the weights as the optimizer left them
    _signals: Signals = field(init=False)
    _rescue: Rescue = field(init=False)
    _progress: TrainingProgress = field(init=False)

    @property
    def learner(self) -> Learner:
        return self.learners[""]

    @property
    def num_steps(self) -> int:
        return self._meter.num_steps

    def state_dict(self) -> State:
        control = self.callbacks.control
        put_off = {"log": control.should_log, "evaluation": control.should_evaluate}
        put_off["save"] = control.should_evaluate and control.should_save
        counts = {"meter": self._meter.state_dict(), "failures": asdict(self._failures)}
        return {"in_epoch": self._in_epoch, "put_off": put_off} | counts

    def load_state_dict(self, state: State) -> None:
        control, put_off, self._in_epoch = self.callbacks.control, state["put_off"], state["in_epoch"]
        control.should_log = put_off.get("log", False)
        control.should_evaluate, control.should_save = put_off["evaluation"], put_off["save"]
        self._meter.load_state_dict(state["meter"])
        self._failures = Failures(**state.get("failures", {"has_scored": True, "has_learned": True}))

    def begin(self) -> None:
        """Tell the callbacks that training begins."""
        num_epochs = math.ceil(self.settings.max_steps / self.algorithm.steps_per_epoch)
        self._checksums = checksums(self.learner) if self.algorithm.prefetcher else None
        with self._preserve_rng(self.num_steps > 0):
            self.callbacks.begin(self.settings.max_steps, num_epochs)
        warn_of_edits(self.learner)

    def start(self, evaluate: Callable[[], dict[str, float]], save: Callable[[bool, bool], Checkpoint]) -> None:
        """Show the bar and run any first evaluation. There is nothing to lose yet, so a signal acts at once.

        `evaluate` returns the entry that it logged, which may be empty. `save` is told whether the run is interrupted,
        and whether it may delete old checkpoints.
        """
        settings, self._evaluate, self._write_checkpoint = self.settings, evaluate, save
        self._progress = TrainingProgress(
            settings.max_steps, self.algorithm.headline, show_bar=settings.show_bar, done=self.num_steps
        )
        if settings.eval_on_start and not self.num_steps:
            self._show(self._evaluate())

    @contextmanager
    def saving_if_stopped(self) -> Iterator[Rescue]:
        """Save the finished steps before an error or a signal leaves this block."""
        save, self._signals = partial(self._save, interrupted=True), Signals(world())
        self._rescue = Rescue(save, self._signals, bool(self.learner.policy.sharded), self.num_steps)
        with self._signals, self._rescue.watching():
            yield self._rescue
            if self._rescue.has_unsaved_steps():
                self._stop_if_signalled()

    def run(self) -> dict[str, float]:
        """Train until the last step or a callback's request, and return the closing log entry."""
        callbacks, settings, resumed = self.callbacks, self.settings, self.num_steps > 0
        prefetcher = self.algorithm.prefetcher
        with self._progress, prefetcher.running(settings.max_steps) if prefetcher else nullcontext():
            if resumed:
                callbacks.agree()
                self._log_evaluate_save()
            is_over = resumed and self._is_over
            while self._in_epoch or not is_over:
                self._epoch(is_over)
                is_over = self._is_over
        self.algorithm.finish()
        self._failures.check_end(self.num_steps, self.learner)
        summary = self._meter.summary(num_samples=callbacks.state.epoch * settings.num_rows)
        with self._logging_all_or_nothing():
            summary = callbacks.log(summary | {"total_flos": callbacks.state.total_flos})
        self._show(summary)
        return summary

    @property
    def _is_over(self) -> bool:
        return self.callbacks.control.should_training_stop or self.num_steps >= self.settings.max_steps

    def _epoch(self, is_over: bool) -> None:
        """A whole epoch, or what a checkpoint left of one, which may be only its end."""
        num_left = -self.num_steps % self.algorithm.steps_per_epoch
        has_begun = self._in_epoch or num_left > 0
        with self._preserve_rng(has_begun):
            self.callbacks.fire("on_epoch_begin")
        self._in_epoch = True
        for steps_left in reversed(range(0 if is_over else num_left if has_begun else self.algorithm.steps_per_epoch)):
            self._step(ends_epoch=not steps_left)
            self._log_evaluate_save()
            if self.callbacks.control.should_training_stop:
                break
        self._in_epoch = False
        self.callbacks.fire("on_epoch_end")
        self.callbacks.agree()
        self._log_evaluate_save()

    def _step(self, *, ends_epoch: bool) -> None:
        """One optimizer step. An error before the update undoes it, and a callback's error after that lets it end."""
        with self._undone_on_error():
            self.callbacks.fire("on_step_begin")
            start = time.perf_counter()
            if self.callbacks.may_edit:
                take_up_edits(self.learner, self._checksums)
            step = self._next_step(self.num_steps)
            result = self.learner.forward_backward(step.units, step.loss)
            self.callbacks.end_backward()
            grad_norm = self._finish_gradient()
        self._rescue.obstacle = "the error came in the middle of the next update"
        update = {"learning_rate": float(self.learner.optimizer.param_groups[0]["lr"]), "grad_norm": grad_norm}
        self.learner.apply_gradient(grad_norm)
        if self.callbacks.may_edit and self.algorithm.prefetcher:
            self._checksums = checksums(self.learner)
        try:
            self.callbacks.fire("on_optimizer_step")
        finally:
            self.learner.zero_grad()
            outcome = self._after_update(step, result, update, start)
            self._meter.add(outcome)
            self._failures.add(outcome, step.groups)
            self._progress.advance(outcome)
            self.recorder.step(self.num_steps, step, outcome)
            self._rescue.num_steps, self._rescue.obstacle = self.num_steps, None
            self.callbacks.end_step(outcome, ends_epoch=ends_epoch)
        self._failures.check(self.num_steps, has_sampled=bool(step.groups))

    def _finish_gradient(self) -> float:
        """Clip the gradient, and then let callbacks edit it, as transformers does. Returns its norm before either."""
        norm = self.learner.clip_gradient(self.callbacks.args.max_grad_norm)  # which a callback may change
        self.callbacks.fire("on_pre_optimizer_step")
        if not self.callbacks.may_edit:
            return norm
        # Whether the step is skipped depends on the gradient as they have left it.
        edited = float(total_norm(self.learner.policy, self.learner.mesh))
        return norm if math.isfinite(norm + edited) else edited

    def _next_step(self, number: int) -> Step:
        if (prefetcher := self.algorithm.prefetcher) is None:
            return self.algorithm.step(number)
        prefetcher.advance(number)
        step = self.algorithm.step(number)
        return replace(step, metrics={**step.metrics, **prefetcher.staleness()})

    def _after_update(self, step: Step, result: Result, update: dict[str, float], start: float) -> Outcome:
        for sync in self.syncs:
            sync.apply(self.learner, self.num_steps + 1)
        # Reading the metrics waits for the device, so it comes after all of the step's work has been queued.
        metrics = {**result.metrics, **step.metrics}
        metrics |= self.algorithm.after_step(metrics)  # where a critic takes its own step
        for schedule in self.schedules.values():
            if not follows_metric(schedule.scheduler):
                schedule.scheduler.step()
        return Outcome(
            loss=metrics.pop("loss"),
            grad_norm=update["grad_norm"],
            learning_rate=update["learning_rate"],
            epoch=step.epoch,
            num_tokens=step.num_tokens,
            tokens_unshared=metrics.pop("tokens/total", 0.0),
            tokens_computed=metrics.pop("tokens/computed", 0.0),
            seconds=time.perf_counter() - start,
            seconds_sampling=step.seconds.get("sampling", 0.0),
            seconds_rewards=step.seconds.get("rewards", 0.0),
            metrics=metrics,
        )

    @contextmanager
    def _undone_on_error(self) -> Iterator[None]:
        """Put all state back if this block fails, since a checkpoint must hold nothing of half a step."""
        device = self.learner.policy.device
        algorithm, rollouts, randomness = self.algorithm.state_dict(), self.rollouts.state_dict(), random_state(device)
        try:
            yield
        except BaseException:
            self.algorithm.load_state_dict(algorithm)
            self.rollouts.load_state_dict(rollouts)
            set_random_state(randomness, device)
            self.learner.zero_grad()
            raise

    @contextmanager
    def _logging_all_or_nothing(self) -> Iterator[None]:
        """Take back this block's log entries if it fails, since a resumed run does all of it again."""
        history, control = self.callbacks.state.log_history, copy(self.callbacks.control)
        num_entries = len(history)
        try:
            yield
        except BaseException:
            del history[num_entries:]
            self.callbacks.control = control
            raise

    def _log_evaluate_save(self) -> None:
        """Log, evaluate and save, as the callbacks have agreed. A signal does not wait for an evaluation to begin."""
        callbacks = self.callbacks
        if callbacks.control.should_log and self._meter.has_news:
            self._show(callbacks.log(self._meter.flush()))
            callbacks.agree()
        if callbacks.control.should_evaluate:
            should_save = callbacks.control.should_save
            self._stop_if_signalled()
            callbacks.control.should_save = should_save
            with self._logging_all_or_nothing():
                entry = self._evaluate()
            callbacks.control.should_evaluate = False
            self._show(entry)
            callbacks.agree()
        self._stop_if_signalled(self._save() if callbacks.control.should_save else None)

    def _show(self, entry: dict[str, float]) -> None:
        if entry and world().is_first:
            self._progress.show_log(self.num_steps, entry)

    def _save(self, *, interrupted: bool = False) -> Checkpoint:
        with self._preserve_rng(True), moving_weights("saving", show_bar=self.settings.show_bar):
            self._rescue.obstacle = "saving it failed"
            # Weights that may be ruined do not push sound ones out.
            prune = not self._failures.is_diverging
            checkpoint = self._write_checkpoint(interrupted or self._signals.has_come(), prune)
            self._rescue.obstacle = None
            if checkpoint.resumable:
                self._rescue.latest = checkpoint
            self.callbacks.fire("on_save")
        self.callbacks.agree()
        return checkpoint

    def _stop_if_signalled(self, saved: Checkpoint | None = None) -> None:
        if not self._signals.has_come():
            return
        if saved is None or not saved.resumable:
            saved = self._save()
        log.warning(stop_message("Interrupted", saved))
        self._rescue.latest = saved
        self._signals.release()

    def _preserve_rng(self, wanted: bool) -> AbstractContextManager[None]:
        """Keep what a run does only because it is saved or resumed from changing its random numbers."""
        return preserve_rng(self.learner.policy.device) if wanted else nullcontext()
