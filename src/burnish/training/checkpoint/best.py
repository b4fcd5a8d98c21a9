"""`metric_for_best_model`: what an evaluation scores, and which checkpoint scored best."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import TrainerState

from burnish.distributed.collectives import on_first
from burnish.distributed.world import world
from burnish.errors import InputError
from burnish.learner import Learner
from burnish.runtime.logs import log
from burnish.training.checkpoint.disk import changing
from burnish.training.checkpoint.marker import verify


@dataclass(frozen=True, kw_only=True)
class BestSettings:
    metric: str | None  # as it is logged, with its prefix
    greater_is_better: bool
    load_at_end: bool
    save_on_best: bool
    evaluates: bool  # in the course of the run


@dataclass(frozen=True)
class BestCheckpoint:
    """Keeps the best score and its checkpoint in `state`, where transformers' callbacks look for them."""

    settings: BestSettings
    state: TrainerState
    output_dir: Path

    @property
    def folder(self) -> Path | None:
        return Path(self.state.best_model_checkpoint) if self.state.best_model_checkpoint else None

    def check(self, schedulers: list[Any]) -> None:
        """Refuse an option, or one of these schedulers, that waits for a score that would never come."""
        settings = self.settings
        readers = {"load_best_model_at_end": settings.load_at_end, 'save_strategy="best"': settings.save_on_best}
        readers |= {type(scheduler).__name__: True for scheduler in schedulers}
        for name in filter(readers.get, readers):
            if not settings.evaluates:
                raise InputError(f"{name} follows an evaluation metric. Set eval_strategy, and give eval_dataset.")
            if settings.metric is None:
                raise InputError(f'{name} needs metric_for_best_model. Set it, for example to "loss" or "reward".')
        wanted = "max" if schedulers and settings.greater_is_better else "min"
        if any(scheduler.mode != wanted for scheduler in schedulers):
            raise InputError(f'The schedule takes {settings.metric} the wrong way round. Give it mode="{wanted}".')

    def score(self, entry: Mapping[str, float]) -> float | None:
        if (metric := self.settings.metric) is None:
            return None
        if metric not in entry:
            raise InputError(
                f"metric_for_best_model asks for {metric}, which the evaluation did not give. "
                f"Choose one of: {', '.join(name for name in entry if name.startswith('eval_'))}."
            )
        return float(entry[metric])

    def update(self, score: float) -> bool:
        """Note the present step's score, and return whether it is the best so far."""
        state, sign = self.state, 1 if self.settings.greater_is_better else -1
        if math.isnan(score) or (state.best_metric is not None and sign * score <= sign * state.best_metric):
            return False
        state.best_metric, state.best_global_step = score, state.global_step
        return True

    def note_save(self) -> None:
        """Call this just before a save, which has to record whether it is the best."""
        if self.state.best_global_step == (step := self.state.global_step):
            self.state.best_model_checkpoint = str(self.output_dir / f"checkpoint-{step}")

    def find_beside(self, checkpoint: Path) -> None:
        """Look for the best checkpoint beside a resumed one. The run may have moved, and the best may be gone."""
        if self.folder is None:
            return
        folder = checkpoint.parent / self.folder.name
        self.state.best_model_checkpoint = str(folder) if folder.is_dir() else None
        if self.folder is None and self.settings.load_at_end:
            log.warning("The best checkpoint so far, %s, is gone. Only a better one can be loaded at the end.", folder)

    def forget(self) -> None:
        self.state.best_metric = self.state.best_global_step = self.state.best_model_checkpoint = None

    def finish(self, learners: Mapping[str, Learner], *, prune: bool) -> None:
        """Load the best weights if asked to. With `prune`, delete the last checkpoint unless it is the best."""
        settings, folder = self.settings, self.folder
        if folder is None:
            if settings.load_at_end:
                log.warning("No checkpoint was found to be the best, so the model keeps its last weights.")
            return
        if settings.load_at_end:
            try:
                on_first(world(), lambda: verify(folder))
                for name, learner in learners.items():
                    learner.load(folder / name, optimizer=False)
            except InputError as error:  # raising would cost the script its last weights too
                log.warning("%s The model keeps its last weights.", error)
                return
            log.info("Loaded the best model, with %s %.4g, from %s.", settings.metric, self.state.best_metric, folder)
        if prune:
            on_first(world(), lambda: self._drop_last(folder))

    def _drop_last(self, folder: Path) -> None:
        last = self.output_dir / f"checkpoint-{self.state.global_step}"
        is_here = folder.is_dir() and folder.parent.samefile(self.output_dir)  # after a resume it may be elsewhere
        if is_here and last.is_dir() and not last.samefile(folder):
            with changing(self.output_dir) as change:
                change.remove(last.name)
