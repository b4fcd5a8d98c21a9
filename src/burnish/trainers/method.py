"""What differs from one training method to another. A `Trainer` does all the rest."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from burnish.algorithms.base import Algorithm, WeightSync
from burnish.chat import Chat
from burnish.configs.base import BaseConfig, ReferenceOptions
from burnish.data import EncodeSettings, Order, Rows, encode_rows
from burnish.errors import InputError
from burnish.learner import Learner
from burnish.rollouts.rollouts import Rollouts
from burnish.training.predictions import PredictionSpec
from burnish.training.split import EvaluationSets, Split

Config = TypeVar("Config", bound=BaseConfig)

_EVALUATED_AT_ONCE = 256  # rows or completions: enough to keep a device busy, however small the training batch is


@dataclass(frozen=True)
class Models:
    """All that is trained. A reference or a teacher is a named set of weights within `learner`."""

    learner: Learner
    critic: Learner | None = None

    @property
    def trained(self) -> dict[str, Learner]:
        """Each learner, by the subfolder that it is saved in."""
        return {"": self.learner} | ({"critic": self.critic} if self.critic else {})


class Method(ABC, Generic[Config]):
    """A way to train: `prepare` encodes rows, `load` adds any other models, and `algorithm` makes the steps.

    Only `algorithm` has no default. The options in `args` are read when they are needed, since they can be assigned.
    """

    dropout = False  # whether the model trains with its dropout on
    scalar_head = False  # whether it gives one score in place of logits
    predictions: PredictionSpec | None = None  # what compute_metrics is given, if the method takes one

    def __init__(self, args: Config, rollouts: Rollouts | None = None) -> None:
        self.args, self.rollouts = args, rollouts or Rollouts()
        self.name = type(self).__name__.removesuffix("Method")  # in checkpoints and on the model card
        self.context_length: int | None = None  # the model's. The trainer sets it before it prepares any rows

    def prepare(self, rows: Rows, chat: Chat, settings: EncodeSettings) -> Split:
        """Turn rows into sequences. This is called before the weights load, and again for each held-out set."""
        format = self.args.make_format(self.context_length)
        return Split(rows, chat, format, settings, encode_rows(rows, chat, format, settings))

    def shows_tokens(self, rows: Rows) -> bool:
        """Whether a trainer's dataset of these rows shows their `input_ids` and `labels`, as TRL's SFTTrainer does.

        If so, `prepare` must take rows that are marked `is_prepared` as they are.
        """
        return False

    @property
    def given_models(self) -> dict[str, Any]:
        """What `load` will add that the config does not name: a "reference", a "critic", or each "teacher"."""
        return {}

    def load(self, learner: Learner, split: Split) -> Models:
        """Add what the method needs beside the model: a reference, a teacher or a critic."""
        return Models(learner)

    @abstractmethod
    def algorithm(self, split: Split, models: Models) -> Algorithm:
        """The steps of a new run over these rows. If they are held out, the steps are only measured."""

    def default_rows(self) -> Any:
        """The training rows, where the user gives none."""
        raise InputError("train_dataset is missing. Give a datasets.Dataset or a list of dicts.")

    def syncs(self) -> tuple[WeightSync, ...]:
        """The sets of weights that are moved towards the trained ones as a run goes."""
        args = self.args
        if isinstance(args, ReferenceOptions) and args.sync_ref_model:
            return (WeightSync("reference", args.ref_model_sync_steps, args.ref_model_mixup_alpha),)
        return ()

    def connected(self, models: Models) -> AbstractContextManager[None]:
        """Hold any connections for the length of a run or an evaluation."""
        return nullcontext()

    def before_run(self, split: Split, held_out: EvaluationSets, models: Models) -> None:
        """Do what needs the training rows and the held-out sets together. The run's algorithm exists by now."""

    def amend_tokenizer(self, chat: Chat, folder: Path) -> None:
        """Change the tokenizer that has just been saved to `folder`."""

    def order(self, split: Split, num_rows: int | None = None, *, dataset_seed: int | None = None) -> Order:
        """Which examples make up each step. A stream and a held-out set keep their own order."""
        args, num_rows = self.args, num_rows or len(split.examples)
        batch_size = args.batch_size_over_ranks
        step_size = batch_size * args.gradient_accumulation_steps
        if split.held_out:
            step_size = self._held_out_step_size(split, step_size)
            return Order(num_rows, step_size, seed=0, shuffle=False, micro_batch_size=batch_size)
        return Order(
            num_rows,
            step_size,
            seed=args.order_seed,
            shuffle=args.shuffles_epochs and not split.rows.is_stream,
            drop_last=args.dataloader_drop_last,
            micro_batch_size=batch_size,
            dataset_seed=dataset_seed,
        )

    def _held_out_step_size(self, split: Split, size: int) -> int:
        """How much to evaluate at a time, if training takes `size`. Images and environments allow no more."""
        has_room = split.examples.media_rows is None and not self.rollouts.has_episodes
        return split.step_rows or size * (max(_EVALUATED_AT_ONCE // size, 1) if has_room else 1)
