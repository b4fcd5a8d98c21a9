"""Runs transformers' callbacks and `report_to` integrations without its Trainer."""

import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from transformers import DefaultFlowCallback, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.integrations import get_reporting_integration_callbacks
from transformers.trainer_callback import CallbackHandler

from burnish.distributed.collectives import on_first, user_code
from burnish.distributed.world import world
from burnish.errors import InputError
from burnish.runtime.redaction import HIDDEN, is_secret, redacted, without_secrets
from burnish.runtime.terminal import own_streams
from burnish.training.monitoring.metrics import Outcome
from burnish.training.monitoring.record import Recorder

_REQUESTS = ("should_training_stop", "should_epoch_stop", "should_save", "should_evaluate", "should_log")
_LIBRARIES = ("transformers.", "burnish.")  # whose callbacks change neither the weights nor the gradient


class Callbacks:
    """The callbacks of one trainer, and the `state` and `control` that they share.

    `log` is the trainer's method, which a program may have overridden. It hands an entry on to `report`.
    """

    def __init__(self, args: TrainingArguments, callbacks: Iterable[Any], log: Callable[[Any], object]) -> None:
        try:
            with own_streams():
                named = get_reporting_integration_callbacks(args.report_to)
                reporters = [reporter() for reporter in named if world().is_first]
        except (ImportError, RuntimeError, ValueError) as error:
            raise InputError(f"Cannot use report_to: {error}") from error
        self.args = args
        self.handler = CallbackHandler([DefaultFlowCallback, *reporters, *callbacks], None, None, None, None)
        self.state, self.control = _with_rank(TrainerState()), TrainerControl()
        self.recorder: Recorder | None = None  # of the latest run, which later evaluations belong to as well
        self.may_edit = False  # whether any rank has had a callback of the program's own in this run
        self._log, self._flops_per_token = log, 0

    def fire(self, event: str, *arguments: Any) -> None:
        with user_code(world()):
            self._fire_here(event, *arguments)

    def _fire_here(self, event: str, *arguments: Any) -> None:
        # W&B records the command line of the process that starts a run, so its secrets are hidden.
        with _replaced(sys, "argv", sys.argv[:1] + _redacted_flags(tuple(sys.argv[1:]))):
            self.control = getattr(self.handler, event)(self.args, self.state, self.control, *arguments)

    def agree(self) -> None:
        """Make what a callback has asked for on any rank the request of all."""
        for asked, has_own in world().gather(([n for n in _REQUESTS if getattr(self.control, n)], self._has_own())):
            self.may_edit |= has_own
            for name in asked:
                setattr(self.control, name, True)

    def _has_own(self) -> bool:
        kinds = map(type, self.handler.callbacks)
        return any(kind is TrainerCallback or not kind.__module__.startswith(_LIBRARIES) for kind in kinds)

    def initialize(self, model: Any, processing_class: Any, optimizer: Any, lr_scheduler: Any) -> None:
        """Give the callbacks what they receive with every event, once the model is loaded."""
        handler = self.handler
        handler.model, handler.processing_class = model, processing_class
        handler.optimizer, handler.lr_scheduler = optimizer, lr_scheduler
        self.fire("on_init_end")

    def reset(self) -> None:
        """Start a new state for a new run."""
        self.state = _with_rank(TrainerState(train_batch_size=self.args.per_device_train_batch_size))
        self.control, self.recorder = TrainerControl(), None

    def begin(self, max_steps: int, num_epochs: int) -> None:
        _with_rank(self.state)  # a checkpoint holds the first rank's
        self.state.max_steps, self.state.num_train_epochs = max_steps, num_epochs
        self.state.compute_steps(self.args, max_steps)
        self._flops_per_token = 6 * self.handler.model.num_parameters(exclude_embeddings=True)
        self.may_edit = any(world().gather(self._has_own()))
        self.fire("on_train_begin")

    def end(self, export: Callable[[Path], object]) -> None:
        """Fire on_train_end. If a tracker uploads the model then, all ranks first call `export` to save it.

        W&B does so under WANDB_LOG_MODEL, and builds transformers' `Trainer` to save the model. That would read our
        options as its own, know nothing of sharded weights or a changed template, and wait for the other ranks.
        """
        output_dir = Path(self.args.output_dir)
        with ExitStack() as stack:
            if any(world().gather(any(map(_uploads_model, self.handler.callbacks)))):
                scratch = partial(tempfile.TemporaryDirectory, prefix=".uploading-", dir=output_dir)
                folder = Path(on_first(world(), lambda: stack.enter_context(scratch()))) / output_dir.resolve().name
                export(folder)
                saver = SimpleNamespace(save_model=partial(shutil.copytree, folder, dirs_exist_ok=True))
                stack.enter_context(_replaced(import_module("transformers.trainer"), "Trainer", lambda **_: saver))
            self.fire("on_train_end")

    def end_backward(self) -> None:
        # The learner takes a step whole, so the events between its accumulation steps all come at the end.
        for _ in range(self.args.gradient_accumulation_steps - 1):
            self.fire("on_substep_end")

    def end_step(self, outcome: Outcome, *, ends_epoch: bool) -> None:
        self.state.global_step += 1
        self.state.epoch = outcome.epoch
        self.state.num_input_tokens_seen += outcome.num_tokens
        self.state.total_flos += float(self._flops_per_token * outcome.tokens_computed)
        self.fire("on_step_end")
        self.agree()
        if self.control.should_epoch_stop and not (ends_epoch or self.control.should_training_stop):
            raise InputError(
                "A callback set should_epoch_stop, but burnish cannot skip the rest of an epoch. "
                "Set should_training_stop, or train on fewer rows."
            )

    def log(self, metrics: dict[str, float]) -> dict[str, float]:
        """Log one of the run's own entries, on all ranks. Returns it as the trainer and the callbacks left it."""
        entry: dict[str, float] = without_secrets(metrics) | {"epoch": self.state.epoch}
        with user_code(world()):
            self._log(entry)
        self.control.should_log = False  # also if an override has kept the entry from the callbacks
        if self.recorder:
            self.recorder.log(self.state.global_step, entry)
        return entry

    def report(self, entry: dict[str, float]) -> None:
        """Add an entry to the history, and give it to the callbacks. A program may do this on one rank alone."""
        entry["epoch"] = self.state.epoch
        if self.args.include_num_input_tokens_seen != "no":
            entry["num_input_tokens_seen"] = self.state.num_input_tokens_seen
        self.state.log_history.append(entry | {"step": self.state.global_step})
        self._fire_here("on_log", entry)


def _with_rank(state: TrainerState) -> TrainerState:
    state.is_world_process_zero, state.is_local_process_zero = world().is_first, world().local_rank == 0
    return state


def _uploads_model(callback: Any) -> bool:
    """Whether a tracker is set to upload the model. W&B's callback keeps that in an enum, and DVCLive's in a bool."""
    setting = getattr(callback, "_log_model", None)
    return getattr(setting, "is_enabled", setting) is True


@lru_cache(maxsize=1)
def _redacted_flags(words: tuple[str, ...]) -> list[str]:
    def is_value(before: str, word: str) -> bool:
        return before.startswith("--") and not word.startswith("--") and is_secret(before[2:], word)

    return [HIDDEN if is_value(before, word) else redacted(word) for before, word in pairwise(("", *words))]


@contextmanager
def _replaced(module: Any, name: str, value: Any) -> Iterator[None]:
    usual = getattr(module, name)
    setattr(module, name, value)
    try:
        yield
    finally:
        setattr(module, name, usual)
