"""What a checkpoint holds of a run beside its learners, and how a trainer takes that up again.

The keys of this state are a stored format: add to them, and rename none.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from transformers import TrainingArguments

from burnish.algorithms.base import Algorithm
from burnish.chat import Chat
from burnish.distributed.collectives import together
from burnish.distributed.world import world
from burnish.errors import InputError
from burnish.runtime.logs import log
from burnish.runtime.serialization import State, load_state
from burnish.trainers.changes import Changes, compare, optimizer_changes
from burnish.training.checkpoint.checkpoints import Checkpoint, find_checkpoint
from burnish.training.checkpoint.trainer_state import read_trainer_state, restore_callbacks
from burnish.training.loop import Loop
from burnish.training.randomness import random_state, set_random_state
from burnish.training.schedule import Schedule

if TYPE_CHECKING:
    from burnish.trainers.base import BaseTrainer

RUN_FILE = "run.safetensors"
_AS_MODEL = "To train on from its weights with a new optimizer, give its folder as the model, and do not resume."
_LAYOUT = {"num_processes", "fsdp", "fsdp_config", "tensor_parallel_size", "pipeline_parallel_size", "learner_backend"}
_PLANNING = _LAYOUT | {"micro_batch_tokens", "activation_checkpointing", "gradient_checkpointing", "layout", "bf16"}
_ORDER = {"data", "step size", "seed", "data_seed"}
_STARTING_VALUES = {"kl_coefficient": {"beta", "kl_coef"}, "entropy": {"entropy_coef"}}  # of a method's controllers
_GENERAL = {option.name for option in fields(TrainingArguments)} | _PLANNING | {"model", "critic_learning_rate"}


def find(trainer: "BaseTrainer[Any]", asked: Any) -> Checkpoint | None:
    """`asked` is train()'s argument. Left at None it gives way to the config's option, which may spell a switch."""
    asked = trainer.args.resume_from_checkpoint if asked is None else asked
    if isinstance(asked, str) and asked.lower() in ("true", "false") and not Path(asked).exists():
        asked = asked.lower() == "true"
    if not asked:
        return None
    if not isinstance(asked, bool | str | os.PathLike):
        raise InputError(f"resume_from_checkpoint is a {type(asked).__name__}. Give True, or a checkpoint's folder.")
    where = asked if isinstance(asked, bool) else Path(asked).expanduser()
    found = find_checkpoint(Path(trainer.args.output_dir), where)
    if not found.resumable:
        raise InputError(
            f"{found.folder} holds no optimizer state, as under save_only_model, so it cannot be resumed. {_AS_MODEL}"
        )
    return found


def run_state(trainer: "BaseTrainer[Any]", loop: Loop, schedules: Mapping[str, Schedule], given: State) -> State:
    """All ranks call this. They differ only in the global generators."""
    first, *others = world().gather(random_state(trainer.learner.policy.device))
    return {
        "given": given,
        "dates": {name: chat.template_date.isoformat() for name, chat in _chats(trainer).items() if chat.template_date},
        "loop": loop.state_dict(),
        "algorithm": loop.algorithm.state_dict(),
        "schedules": {name: schedule.state_dict() for name, schedule in schedules.items()},
        "plans": {name: learner.storage.plan() for name, learner in trainer._learners.items()},
        **draws(trainer),
        "random": first,
        "random_of_others": others,
    }


def draws(trainer: "BaseTrainer[Any]") -> State:
    """Where the random numbers of samples and of environments' tasks stand."""
    episodes = getattr(trainer, "_episode_random", None)
    return {
        "samplers": {name: sampler.state_dict() for name, sampler in trainer._samplers.items()},
        "episodes": episodes and episodes.bit_generator.state,
    }


def restore_draws(trainer: "BaseTrainer[Any]", saved: State) -> None:
    for name, sampler in trainer._samplers.items():
        if name in saved["samplers"]:
            sampler.load_state_dict(saved["samplers"][name])
    if saved["episodes"] and (episodes := getattr(trainer, "_episode_random", None)):
        episodes.bit_generator.state = saved["episodes"]


class Resumption:
    """Its methods are called in the order in which they stand."""

    def __init__(self, trainer: "BaseTrainer[Any]", checkpoint: Checkpoint) -> None:
        self._trainer, self.checkpoint = trainer, checkpoint
        with together(world()):
            self._saved: State = load_state(checkpoint.folder / RUN_FILE)
        self.changes = Changes()

    def restore_dates(self) -> None:
        """Have templates print the day on which the run began, and encode the rows again if that changes them."""
        trainer, dates = self._trainer, self._saved["dates"]
        chats = {name: chat for name, chat in _chats(trainer).items() if name in dates}
        moved = [name for name, chat in chats.items() if chat.set_template_date(datetime.fromisoformat(dates[name]))]
        if "policy" in moved:
            log.info("The chat template prints the date, and goes back to this run's: %s.", dates["policy"][:10])
            trainer._prepare_again()

    def restore_length(self) -> None:
        """An unset `max_length` is the checkpoint's, so that the run goes on with the rows that it began with."""
        trainer, saved = self._trainer, self._saved["given"]["options"].get("max_length")
        if isinstance(saved, int) and getattr(trainer.args, "max_length", None) == "auto":
            log.info("max_length is unset, and goes back to this run's: %d.", saved)
            trainer.args.max_length = saved
            trainer._prepare_again()

    def check(self, given: State) -> None:
        """Note what has changed, and split the work as the saved run did, whatever memory is free today."""
        trainer = self._trainer
        with self._refusing():
            self.changes = world().first(lambda: compare(trainer, self._saved["given"], given))
            if self._saved["plans"].keys() != trainer._learners.keys():
                raise InputError("only one of the two runs has a critic.")
        if not self.changes.names & _PLANNING:
            for name, learner in trainer._learners.items():
                learner.storage.follow(self._saved["plans"][name])

    def restore(self, loop: Loop, schedules: Mapping[str, Schedule], *, own_optimizer: bool) -> None:
        trainer, saved, folder = self._trainer, self._saved, self.checkpoint.folder
        with self._refusing():
            for name, learner in trainer._learners.items():
                learner.load(folder / name)
        for name, schedule in schedules.items():
            schedule.resume(saved["schedules"][name], self.checkpoint.step)
        if not own_optimizer:
            self.changes.phrases.extend(optimizer_changes(schedules[""], saved["schedules"][""]))
        loop.load_state_dict(saved["loop"])
        self._restore_method(loop.algorithm)
        read_trainer_state(trainer.state, folder)
        wanted = trainer.args.restore_callback_states_from_checkpoint
        restore_callbacks(trainer.state, loop.callbacks.handler.callbacks, wanted=wanted)
        if "seed" not in self.changes.names:
            self._restore_randomness()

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
        if self._trainer.args.ignore_data_skip:
            log.info("ignore_data_skip has no effect: going to the saved place in the data takes no time.")

    def _restore_method(self, algorithm: Algorithm) -> None:
        """A controller starts again from a new starting value, and samples are not used under other options."""
        state, changed = self._saved["algorithm"], self.changes.names
        state = {key: value for key, value in state.items() if not changed & _STARTING_VALUES.get(key, set())}
        if state.get("batch") and changed - _GENERAL:
            log.info("The partly used generation batch is sampled again, since its options have changed.")
            state["batch"] = []
        algorithm.load_state_dict(state)

    def _restore_randomness(self) -> None:
        trainer, saved = self._trainer, self._saved
        restore_draws(trainer, saved)
        # Under another layout all ranks start alike, as in a new run: those that split a layer must draw the same.
        states = [saved["random"], *saved.get("random_of_others", ())]
        set_random_state(states[0 if self.changes.names & _LAYOUT else world().rank], trainer.learner.policy.device)

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            changed = f" Changed since: {self.changes}." if self.changes.phrases else ""
            raise InputError(f"Cannot resume {self.checkpoint.folder}: {error}{changed} {_AS_MODEL}") from error


def _chats(trainer: "BaseTrainer[Any]") -> dict[str, Chat]:
    judges = enumerate(getattr(trainer, "_reward_models", ()))
    return {"policy": trainer.chat} | {f"reward/{n}": vars(m)["_chat"] for n, m in judges if "_chat" in vars(m)}
