"""The base of callbacks that need more of a run than transformers' events carry."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from burnish.errors import InputError
from burnish.learner import Learner

Export = Callable[[Path], object]  # saves the model to a folder, as `save_model` does. All ranks call it together


class RunCallback(TrainerCallback):
    """A callback that is prepared before each run reads its options, so that an error of its own comes first."""

    _is_prepared = False

    def prepare(self, args: Any, learner: Learner, export: Export) -> None:
        self._learner, self._export, self._is_prepared = learner, export, True

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not self._is_prepared:
            raise InputError(f"{type(self).__name__} works only with burnish's trainers. Give it to one of those.")


def prepare_callbacks(callbacks: Iterable[Any], args: Any, learner: Learner, export: Export) -> None:
    for callback in callbacks:
        if isinstance(callback, RunCallback):
            callback.prepare(args, learner, export)
