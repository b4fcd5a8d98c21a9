"""One call of `train()`: the loop, with its checkpoints, evaluations and record around it."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from burnish.distributed.collectives import on_first
from burnish.distributed.watchdog import if_another_rank_fails
from burnish.distributed.world import world
from burnish.errors import InputError
from burnish.runtime.logs import log, warn_once
from burnish.runtime.serialization import State, UnstorableError, save_state
from burnish.training.checkpoint.best import BestCheckpoint, BestSettings
from burnish.training.checkpoint.checkpoints import Checkpoints
from burnish.training.checkpoint.marker import Checkpoint
from burnish.training.checkpoint.resuming import RUN_FILE, Resumption, run_state
from burnish.training.checkpoint.trainer_state import has_stopped_early, write_trainer_state
from burnish.training.export.publisher import OwnSave, Publisher
from burnish.training.loop import Loop
from burnish.training.schedule import follows_metric


@dataclass(kw_only=True)
class Run:
    """One training run. Building it makes every check and loads any checkpoint, but changes nothing on disk."""

    loop: Loop
    output_dir: Path
    best: BestSettings
    save_total_limit: int | None
    save_only_model: bool
    restore_callback_states: bool
    publisher: Publisher
    own_save: OwnSave | None
    evaluate: Callable[[], dict[str, float]]
    description: State  # what the run was given, in plain values, so that a resumed run can tell what has changed
    resumption: Resumption | None

    def __post_init__(self) -> None:
        schedulers = [schedule.scheduler for schedule in self.loop.schedules.values()]
        self._metric_schedulers = list(filter(follows_metric, schedulers))
        self._best = BestCheckpoint(self.best, self.loop.callbacks.state, self.output_dir)
        self._best.check(self._metric_schedulers)
        self._checkpoints = Checkpoints(self.output_dir, limit=self.save_total_limit, world=world())
        if resumption := self.resumption:
            resumption.restore(self.loop, callback_states=self.restore_callback_states)
            if resumption.changes.names & {"metric_for_best_model", "greater_is_better"}:
                self._best.forget()
            self._best.find_beside(resumption.checkpoint.folder)

    def train(self) -> dict[str, float]:
        """Train to the end, and return the closing log entry."""
        loop, resumption, publisher = self.loop, self.resumption, self.publisher
        resumed = resumption.checkpoint if resumption else None
        for learner in loop.learners.values():
            learner.refresh()
            learner.zero_grad()
        if loop.rollouts.servers:  # so that they are checked before anything in output_dir is moved aside
            loop.rollouts.servers.update()
        with ExitStack() as stack:
            needed = _local_base(loop.learner.model)
            stack.enter_context(self._checkpoints.claimed(resumed, needed=needed, run=publisher.run))
            stack.enter_context(publisher.pushing())
            if resumption:
                resumption.announce(loop.settings.max_steps)
            loop.begin()
            if resumption:
                self._stay_stopped()
            same_run = resumed is not None and resumed.folder.absolute().parent.samefile(self.output_dir)
            loop.recorder.begin(loop.num_steps, same_run=same_run)
            stack.enter_context(self._recording_errors())
            loop.callbacks.recorder = loop.recorder
            loop.start(self._evaluate_and_rank, self._save)
            with loop.saving_if_stopped() as rescue:
                summary = loop.run()
                if self._best.folder is not None:
                    rescue.forget()
                self._best.finish(loop.learners, prune=self.save_total_limit == 1)
                loop.recorder.end("finished")
                loop.callbacks.end(publisher.export)
        return summary

    def _evaluate_and_rank(self) -> dict[str, float]:
        """Evaluate, and tell the score to the schedulers that follow it and to the choice of the best checkpoint."""
        entry, best = self.evaluate(), self.best
        if not entry or (score := self._best.score(entry)) is None or not self.loop.callbacks.state.global_step:
            return entry
        for scheduler in self._metric_schedulers:
            scheduler.step(score)
        # Also between two scheduled saves, or the weights loaded at the end would not be the best.
        if self._best.update(score) and (best.save_on_best or best.load_at_end):
            self.loop.callbacks.control.should_save = True
        return entry

    def _save(self, interrupted: bool, prune: bool) -> Checkpoint:
        step, callbacks = self.loop.num_steps, self.loop.callbacks
        resumable = (interrupted or not self.save_only_model) and self._optimizers_can_be_stored()

        def write(folder: Path) -> None:
            self.publisher.write_checkpoint(folder, self.own_save, optimizer=resumable)
            on_first(world(), lambda: write_trainer_state(callbacks.state, callbacks.handler.callbacks, folder))
            if resumable:
                state = self.description | run_state(self.loop)
                on_first(world(), lambda: save_state(state, folder / RUN_FILE))

        self._best.note_save()
        folder = self._checkpoints.save(step, write, resumable=resumable, best=self._best.folder, prune=prune)
        return Checkpoint(folder, step, resumable)

    def _optimizers_can_be_stored(self) -> bool:
        try:
            for learner in self.loop.learners.values():
                learner.storage.require_storable()
        except UnstorableError as error:
            warn_once(f"Checkpoints hold the weights alone and cannot be resumed: the optimizer's {error}")
            return False
        return True

    def _stay_stopped(self) -> None:
        """Keep a run that had stopped early from going on. on_train_begin has cleared its request to stop."""
        if self.restore_callback_states and has_stopped_early(self.loop.callbacks.handler.callbacks):
            self.loop.callbacks.control.should_training_stop = True
            log.warning("This run had stopped early. Unset restore_callback_states_from_checkpoint to train further.")

    @contextmanager
    def _recording_errors(self) -> Iterator[None]:
        recorder = self.loop.recorder
        try:
            with if_another_rank_fails(partial(recorder.end, "failed", "Another rank failed.")):
                yield
        except (KeyboardInterrupt, SystemExit):
            recorder.end("stopped")
            raise
        except BaseException as error:
            recorder.end("failed", str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}")
            raise


def _local_base(model: Any) -> Path | None:
    """The folder that an adapter's checkpoints cannot be loaded without."""
    name = getattr(getattr(model, "active_peft_config", None), "base_model_name_or_path", None)
    return Path(name) if name and os.path.isdir(name) else None  # noqa: PTH112, as Path's raises on a long name
