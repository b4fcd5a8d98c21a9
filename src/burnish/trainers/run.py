"""One call of `train()`: from a trainer's options to a loop with its schedule and checkpoints."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

from transformers.trainer_utils import TrainOutput

from burnish.errors import InputError
from burnish.trainers.unserved import refuse_arguments
from burnish.training.checkpoints import Checkpoints, require_writable
from burnish.training.loop import Loop, LoopSettings

if TYPE_CHECKING:
    from burnish.trainers.base import BaseTrainer


def train(trainer: "BaseTrainer[Any]", resume_from_checkpoint: str | bool | None) -> TrainOutput:
    refuse_arguments({"resume_from_checkpoint": resume_from_checkpoint})
    args, callbacks = trainer.args, trainer._callbacks
    require_writable(Path(args.output_dir))
    callbacks.reset()
    algorithm = trainer._algorithm()
    max_steps = args.max_steps
    if max_steps < 0:
        max_steps = math.ceil(args.num_train_epochs * algorithm.steps_per_epoch)
    if not max_steps:
        raise InputError(f"num_train_epochs={args.num_train_epochs} makes 0 steps. Raise it, or set max_steps.")
    scheduler = trainer._prepare_optimizer(max_steps)
    checkpoints = Checkpoints(Path(args.output_dir), trainer._write, limit=args.save_total_limit)
    num_rows = trainer._examples.report.num_rows
    settings = LoopSettings(max_steps, args.max_grad_norm or None, num_rows, show_bar=not args.disable_tqdm)
    loop = Loop(algorithm, trainer.learner, scheduler, callbacks, checkpoints.save, settings, trainer._followers())
    summary = loop.run()
    return TrainOutput(trainer.state.global_step, summary["train_loss"], summary)
