"""What a checkpoint holds of a run beside its learners, and how a later run takes that up again.

The keys of this state are a stored format: add to them, and rename none.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from datetime import datetime
from pathlib import Path
from typing import Any, Self

from transformers import TrainingArguments

from burnish.algorithms.base import Algorithm
from burnish.chat import Chat
from burnish.distributed.collectives import on_first, together
from burnish.distributed.world import world
from burnish.errors import InputError
from burnish.learner import Learner
from burnish.runtime.logs import log
from burnish.runtime.randomness import random_state, set_random_state
from burnish.runtime.serialization import State, load_state
from burnish.training.checkpoint.changes import Changes, compare, optimizer_changes
from burnish.training.checkpoint.checkpoints import find_checkpoint
from burnish.training.checkpoint.marker import Checkpoint
from burnish.training.checkpoint.trainer_state import read_trainer_state, restore_callbacks
from burnish.training.loop import Loop
from burnish.training.split import Split

RUN_FILE = "run.safetensors"
_AS_MODEL = "To train on from its weights with a new optimizer, give its folder as the model, and do not resume."
_MESH = {
    "num_processes",
    "deepspeed",
    "fsdp",
    "fsdp_config",
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "learner_backend",
}
_PRECISION = {"bf16", "precision"}
_PLANNING = _MESH | _PRECISION | {"micro_batch_tokens", "layout"}
_ORDER = {"data", "step size", "seed", "data_seed"}
_STARTING_VALUES = {"kl_coefficient": {"beta", "kl_coef"}, "entropy": {"entropy_coef"}}  # of a method's controllers
_GENERAL = {option.name for option in fields(TrainingArguments)} | _PLANNING | {"model", "critic_learning_rate"}


def run_state(loop: Loop) -> State:
    """All that changes as a run goes, but for what the learners store. Every rank calls this, with its generators."""
    first, *others = world().gather(random_state(loop.learner.policy.device))
    return {
        "loop": loop.state_dict(),
        "algorithm": loop.algorithm.state_dict(),
        "schedules": {name: schedule.state_dict() for name, schedule in loop.schedules.items()},
        "plans": {name: learner.storage.plan() for name, learner in loop.learners.items()},
        **loop.rollouts.state_dict(),
        "random": first,
        "random_of_others": others,
    }


class Resumption:
    """A checkpoint that a run goes on from. Its methods are called in the order in which they stand."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.changes = checkpoint, Changes()
        with together(world()):
            self._saved: State = load_state(checkpoint.folder / RUN_FILE)

    @classmethod
    def find(cls, asked: Any, output_dir: Path) -> Self | None:
        """Open the checkpoint that this value of `resume_from_checkpoint` asks for, if it asks for one."""
        found = on_first(world(), lambda: _find(asked, output_dir))
        return cls(found) if found else None

    @property
    def max_length(self) -> Any:
        return self._saved["given"]["options"].get("max_length")

    def restore_dates(self, chats: Mapping[str, Chat]) -> bool:
        """Have templates print the day on which the run began. Returns whether that changes the model's rows."""
        dates = {name: datetime.fromisoformat(date) for name, date in self._saved["dates"].items()}
        moved = [name for name, chat in chats.items() if name in dates and chat.set_template_date(dates[name])]
        if "policy" in moved:
            log.info("The chat template prints the date, and goes back to this run's: %s.", dates["policy"].date())
        return "policy" in moved

    def check(self, description: State, split: Split, learners: Mapping[str, Learner]) -> None:
        """Note what has changed, and plan micro-batches as the saved run did, whatever memory is free today."""
        with self._refusing():
            self.changes = on_first(world(), lambda: compare(self._saved["given"], description["given"], split))
            if self._saved["plans"].keys() != learners.keys():
                raise InputError("only one of the two runs has a critic.")
        if not self.changes.names & _PLANNING:
            for name, learner in learners.items():
                learner.storage.follow(self._saved["plans"][name])

    def restore(self, loop: Loop, *, callback_states: bool) -> None:
        saved, folder, callbacks = self._saved, self.checkpoint.folder, loop.callbacks
        with self._refusing():
            for name, learner in loop.learners.items():
                learner.load(folder / name)
        for name, schedule in loop.schedules.items():
            schedule.resume(saved["schedules"][name], self.checkpoint.step)
            if schedule.is_users_optimizer:
                self.changes.phrases.extend(optimizer_changes(schedule, saved["schedules"][name]))
        loop.load_state_dict(saved["loop"])
        self._restore_algorithm(loop.algorithm)
        read_trainer_state(callbacks.state, folder)
        restore_callbacks(callbacks.state, callbacks.handler.callbacks, wanted=callback_states)
        if "seed" not in self.changes.names:
            self._restore_randomness(loop)

    def announce(self, max_steps: int) -> None:
        folder, step = self.checkpoint.folder, self.checkpoint.step
        if step >= max_steps:
            log.warning("%s has reached the run's end, step %d. Raise max_steps to train further.", folder, max_steps)
        else:
            log.info("Resuming from %s, after step %d of %d.", folder, step, max_steps)
        if self.changes.phrases:
            moved = " Rows follow from the step's number, so some may be repeated or skipped."
            moved *= bool(self.changes.names & _ORDER)
            log.warning("Changed since the checkpoint: %s. The run goes on with these.%s", self.changes, moved)

    def _restore_algorithm(self, algorithm: Algorithm) -> None:
        """Load the algorithm's state, except for the controllers and samples whose options have changed."""
        state, changed = self._saved["algorithm"], self.changes.names
        state = {key: value for key, value in state.items() if not changed & _STARTING_VALUES.get(key, set())}
        if state.get("batch") and changed - _GENERAL:
            log.info("The partly used generation batch is sampled again, since its options have changed.")
            state["batch"] = []
        algorithm.load_state_dict(state)

    def _restore_randomness(self, loop: Loop) -> None:
        loop.rollouts.load_state_dict(self._saved)
        # On another mesh all ranks start alike, as in a new run: those that split a layer must draw the same.
        states = [self._saved["random"], *self._saved.get("random_of_others", ())]
        set_random_state(states[0 if self.changes.names & _MESH else world().rank], loop.learner.policy.device)

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            changed = f" Changed since: {self.changes}." if self.changes.phrases else ""
            raise InputError(f"Cannot resume {self.checkpoint.folder}: {error}{changed} {_AS_MODEL}") from error


def _find(asked: Any, output_dir: Path) -> Checkpoint | None:
    if isinstance(asked, str) and asked.lower() in ("true", "false") and not Path(asked).exists():
        asked = asked.lower() == "true"
    if not asked:
        return None
    if not isinstance(asked, bool | str | os.PathLike):
        raise InputError(f"resume_from_checkpoint is a {type(asked).__name__}. Give True, or a checkpoint's folder.")
    where = asked if isinstance(asked, bool) else Path(asked).expanduser()
    found = find_checkpoint(output_dir, where)
    if not found.resumable:
        raise InputError(
            f"{found.folder} holds no optimizer state, as under save_only_model, so it cannot be resumed. {_AS_MODEL}"
        )
    return found
