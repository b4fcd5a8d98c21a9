"""One call of `train()`: from a trainer's options to a loop with its schedules, evaluations and checkpoints."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from transformers.trainer_utils import TrainOutput

from burnish.distributed.collectives import on_first, together
from burnish.distributed.watchdog import if_another_rank_fails
from burnish.distributed.world import world
from burnish.errors import InputError
from burnish.runtime.logs import log, warn_once
from burnish.runtime.serialization import UnstorableError, save_state
from burnish.trainers import publishing, resuming
from burnish.trainers.best import BestCheckpoint
from burnish.trainers.changes import describe
from burnish.trainers.recording import recorder_for
from burnish.training.checkpoint.checkpoints import Checkpoint, Checkpoints, require_writable
from burnish.training.checkpoint.trainer_state import has_stopped_early, write_trainer_state
from burnish.training.loop import Loop, LoopSettings
from burnish.training.schedule import Schedule, follows_metric, group_settings, scheduler_state

if TYPE_CHECKING:
    from burnish.trainers.base import BaseTrainer


@dataclass
class Origins:
    """How a trainer's models, optimizers and schedulers stood before it first trained them."""

    _seen: dict[str, tuple[Any, Any]] = field(default_factory=dict)

    def of(self, role: str, thing: Any, look: Callable[[Any], Any]) -> Any:
        if role not in self._seen or self._seen[role][0] is not thing:
            self._seen[role] = thing, look(thing)
        return self._seen[role][1]


def train(trainer: "BaseTrainer[Any]", resume_from_checkpoint: Any) -> TrainOutput:
    with together(world()):
        require_writable(Path(trainer.args.output_dir))
    found = on_first(world(), lambda: resuming.find(trainer, resume_from_checkpoint))
    summary = Run(trainer, resuming.Resumption(trainer, found) if found else None).train()
    return TrainOutput(trainer.state.global_step, summary["train_loss"], summary)


class Run:
    """Building it makes every check, and changes nothing on disk."""

    def __init__(self, trainer: "BaseTrainer[Any]", resumption: resuming.Resumption | None) -> None:
        self._trainer, self._resumption, args = trainer, resumption, trainer.args
        if resumption:
            resumption.restore_dates()
            resumption.restore_length()
        self._given = describe(trainer, self._digests())
        if resumption:
            resumption.check(self._given)
            trainer._forget_optimizers()
        trainer._callbacks.reset()
        self._loop = self._build_loop()
        self._schedules = {name: self._schedule(name) for name in trainer._learners}
        self._metric_schedulers = [s.scheduler for s in self._schedules.values() if follows_metric(s.scheduler)]
        self._best = BestCheckpoint(args, trainer.state)
        self._best.check(self._metric_schedulers)
        self._checkpoints = Checkpoints(Path(args.output_dir), limit=args.save_total_limit, world=world())
        if resumption:
            resumption.restore(self._loop, self._schedules, own_optimizer=trainer.optimizer is trainer._own_optimizer)
            if resumption.changes.names & {"metric_for_best_model", "greater_is_better"}:
                self._best.forget()
            self._best.find_beside(resumption.checkpoint.folder)

    def train(self) -> dict[str, float]:
        trainer, loop, resumption = self._trainer, self._loop, self._resumption
        resumed = resumption.checkpoint if resumption else None
        trainer.learner.refresh()
        if trainer._servers:  # so that they are checked before anything in output_dir is moved aside
            trainer._servers.update()
        with ExitStack() as stack:
            self._checkpoints.begin(resumed, needed=_local_base(trainer.model), run=publishing.publisher(trainer).run)
            stack.callback(self._checkpoints.end)
            stack.enter_context(publishing.publisher(trainer).pushing())
            if resumption:
                resumption.announce(loop.settings.max_steps)
            loop.begin()
            if resumption:
                self._stay_stopped()
            same_run = resumed is not None and resumed.folder.absolute().parent.samefile(trainer.args.output_dir)
            loop.recorder.begin(loop.num_steps, same_run=same_run)
            stack.enter_context(self._recording_errors())
            trainer._callbacks.recorder = loop.recorder
            loop.start()
            with loop.saving_if_stopped() as rescue:
                summary = loop.run()
                if self._best.folder is not None:
                    rescue.forget()
                self._best.finish(trainer._learners)
                loop.recorder.end("finished")
                trainer._callbacks.end(publishing.publisher(trainer)._export)
        return summary

    @contextmanager
    def _recording_errors(self) -> Iterator[None]:
        recorder = self._loop.recorder
        try:
            with if_another_rank_fails(partial(recorder.end, "failed", "Another rank failed.")):
                yield
        except (KeyboardInterrupt, SystemExit):
            recorder.end("stopped")
            raise
        except BaseException as error:
            recorder.end("failed", str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}")
            raise

    def evaluate(self) -> dict[str, float]:
        trainer, args = self._trainer, self._trainer.args
        if trainer.eval_dataset is None:
            warn_once("A callback set should_evaluate, but there is no eval_dataset.")
            return {}
        entry: dict[str, float] = trainer.evaluate()
        if (score := self._best.score(entry)) is None or not trainer.state.global_step:
            return entry
        for scheduler in self._metric_schedulers:
            scheduler.step(score)
        # Also between two scheduled saves, or the weights loaded at the end would not be the best.
        if self._best.offer(score) and (args.save_strategy == "best" or args.load_best_model_at_end):
            trainer.control.should_save = True
        return entry

    def save(self, *, interrupted: bool, prune: bool) -> Checkpoint:
        trainer, step = self._trainer, self._loop.num_steps
        resumable = (interrupted or not trainer.args.save_only_model) and self._optimizers_can_be_stored()

        def write(folder: Path) -> None:
            publishing.write_models(trainer, folder, world(), optimizer=resumable)
            on_first(world(), lambda: write_trainer_state(trainer.state, trainer._callbacks.handler.callbacks, folder))
            if resumable:
                state = resuming.run_state(trainer, self._loop, self._schedules, self._given)
                on_first(world(), lambda: save_state(state, folder / resuming.RUN_FILE))

        self._best.note_save()
        folder = self._checkpoints.save(step, write, resumable=resumable, best=self._best.folder, prune=prune)
        return Checkpoint(folder, step, resumable)

    def mark(self) -> Callable[[], None]:
        return partial(resuming.restore_draws, self._trainer, resuming.draws(self._trainer))

    def _stay_stopped(self) -> None:
        """Call this after on_train_begin, which clears any request to stop."""
        trainer, callbacks = self._trainer, self._loop.callbacks.handler.callbacks
        if trainer.args.restore_callback_states_from_checkpoint and has_stopped_early(callbacks):
            trainer.control.should_training_stop = True
            log.warning("This run had stopped early. Unset restore_callback_states_from_checkpoint to train further.")

    def _build_loop(self) -> Loop:
        trainer, args = self._trainer, self._trainer.args
        algorithm, max_steps = trainer._algorithm(), args.max_steps
        if max_steps < 0:
            max_steps = math.ceil(args.num_train_epochs * algorithm.steps_per_epoch)
        if not max_steps:
            raise InputError(f"num_train_epochs={args.num_train_epochs} makes 0 steps. Raise it, or set max_steps.")
        return Loop(
            algorithm=algorithm,
            learner=trainer.learner,
            scheduler=trainer._prepare_optimizer(max_steps),
            callbacks=trainer._callbacks,
            recorder=recorder_for(trainer, algorithm.headline),
            owner=self,
            settings=LoopSettings(
                max_steps=max_steps,
                max_grad_norm=args.max_grad_norm or None,
                num_rows=trainer._examples.report.num_rows,
                show_bar=args.shows_bars,
                eval_on_start=bool(args.eval_on_start),
            ),
            syncs=trainer._syncs(),
        )

    def _schedule(self, name: str) -> Schedule:
        trainer, args = self._trainer, self._trainer.args
        optimizer, scheduler = trainer._learners[name].optimizer, trainer._schedulers[name]
        shape = {"type": args.lr_scheduler_type, "options": args.lr_scheduler_kwargs}
        if follows_metric(scheduler):
            shape |= {"metric": args.metric_for_best_model}
        else:
            shape |= {"warmup_steps": args.warmup_steps, "max_steps": self._loop.settings.max_steps}
        groups = trainer._origins.of(f"{name}/optimizer", optimizer, group_settings)
        start = trainer._origins.of(f"{name}/scheduler", scheduler, scheduler_state)
        return Schedule(optimizer, scheduler, groups, start, shape)

    def _digests(self) -> dict[str, str]:
        """A reference whose logprobs are precomputed is freed, so it is not in checkpoints either."""
        trainer = self._trainer
        digests: dict[str, str] = dict(trainer._origins.of("weights", trainer.learner, lambda it: it.storage.digests()))
        if "reference" in digests or not getattr(trainer.args, "precompute_ref_log_probs", False):
            del digests["initial"]
        for name, learner in trainer._learners.items():
            if name:
                own = learner.storage.digests()
                digests |= {f"{name}'s {kind}": own[kind] for kind in ("frozen", "replaced") if kind in own}
        return digests

    def _optimizers_can_be_stored(self) -> bool:
        try:
            for learner in self._trainer._learners.values():
                learner.storage.require_storable()
        except UnstorableError as error:
            warn_once(f"Checkpoints hold the weights alone and cannot be resumed: the optimizer's {error}")
            return False
        return True


def _local_base(model: Any) -> Path | None:
    """The folder that an adapter's checkpoints cannot be loaded without."""
    name = getattr(getattr(model, "active_peft_config", None), "base_model_name_or_path", None)
    return Path(name) if name and os.path.isdir(name) else None  # noqa: PTH112, as Path's raises on a long name
