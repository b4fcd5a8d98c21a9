"""`metric_for_best_model`: what an evaluation scores, and which checkpoint scored best."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import TrainerState

from burnish.configs.base import BaseConfig
from burnish.distributed.collectives import on_first
from burnish.distributed.world import world
from burnish.errors import InputError
from burnish.learner import Learner
from burnish.runtime.logs import log
from burnish.training.checkpoint.checkpoints import verify
from burnish.training.checkpoint.disk import changing


@dataclass(frozen=True)
class BestCheckpoint:
    args: BaseConfig
    state: TrainerState

    @property
    def folder(self) -> Path | None:
        return Path(self.state.best_model_checkpoint) if self.state.best_model_checkpoint else None

    @property
    def _metric(self) -> str:
        return "eval_" + self.args.metric_for_best_model.removeprefix("eval_")

    @property
    def _greater_is_better(self) -> bool:
        asked = self.args.greater_is_better
        return not self._metric.endswith("loss") if asked is None else bool(asked)

    def check(self, metric_schedulers: Iterable[Any]) -> None:
        """Refuse what waits for a score that would never come."""
        args, schedulers = self.args, list(metric_schedulers)
        readers = {"load_best_model_at_end": args.load_best_model_at_end}
        readers['save_strategy="best"'] = args.save_strategy == "best"
        readers |= {type(scheduler).__name__: True for scheduler in schedulers}
        for name in filter(readers.get, readers):
            if args.eval_strategy == "no":
                raise InputError(f"{name} follows an evaluation metric. Set eval_strategy, and give eval_dataset.")
            if args.metric_for_best_model is None:
                raise InputError(f'{name} needs metric_for_best_model. Set it, for example to "loss" or "reward".')
        wanted = "max" if schedulers and self._greater_is_better else "min"
        if any(scheduler.mode != wanted for scheduler in schedulers):
            raise InputError(f'The schedule takes {self._metric} the wrong way round. Give it mode="{wanted}".')

    def score(self, entry: Mapping[str, float]) -> float | None:
        if self.args.metric_for_best_model is None:
            return None
        if self._metric not in entry:
            raise InputError(
                f"metric_for_best_model asks for {self._metric}, which the evaluation did not give. "
                f"Choose one of: {', '.join(name for name in entry if name.startswith('eval_'))}."
            )
        return float(entry[self._metric])

    def offer(self, score: float) -> bool:
        """Whether the present step is now the best."""
        state, sign = self.state, 1 if self._greater_is_better else -1
        if math.isnan(score) or (state.best_metric is not None and sign * score <= sign * state.best_metric):
            return False
        state.best_metric, state.best_global_step = score, state.global_step
        return True

    def note_save(self) -> None:
        """Call this just before a save, which has to record whether it is the best."""
        if self.state.best_global_step == (step := self.state.global_step):
            self.state.best_model_checkpoint = str(Path(self.args.output_dir, f"checkpoint-{step}"))

    def find_beside(self, checkpoint: Path) -> None:
        """The run's folder may have moved, and a later best may have pushed this one out."""
        if self.folder is None:
            return
        folder = checkpoint.parent / self.folder.name
        self.state.best_model_checkpoint = str(folder) if folder.is_dir() else None
        if self.folder is None and self.args.load_best_model_at_end:
            log.warning("The best checkpoint so far, %s, is gone. Only a better one can be loaded at the end.", folder)

    def forget(self) -> None:
        self.state.best_metric = self.state.best_global_step = self.state.best_model_checkpoint = None

    def finish(self, learners: Mapping[str, Learner]) -> None:
        """Load the best weights if asked to. As in transformers, a limit of 1 then leaves their checkpoint alone."""
        args, folder = self.args, self.folder
        if folder is None:
            if args.load_best_model_at_end:
                log.warning("No checkpoint was found to be the best, so the model keeps its last weights.")
            return
        if args.load_best_model_at_end:
            try:
                on_first(world(), lambda: verify(folder))
            except InputError as error:  # raising would cost the script its last weights too
                log.warning("%s The model keeps its last weights.", error)
                return
            for name, learner in learners.items():
                learner.load(folder / name, optimizer=False)
            log.info("Loaded the best model, with %s %.4g, from %s.", self._metric, self.state.best_metric, folder)
        on_first(world(), lambda: self._drop_last(folder))

    def _drop_last(self, folder: Path) -> None:
        args, output_dir = self.args, Path(self.args.output_dir)
        last = output_dir / f"checkpoint-{self.state.global_step}"
        is_here = folder.is_dir() and folder.parent.samefile(output_dir)  # a resumed run's best can be another run's
        if args.save_total_limit == 1 and is_here and last.is_dir() and not last.samefile(folder):
            with changing(output_dir) as change:
                change.remove(last.name)
