"""Exports a trainer's model for others to load."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from burnish.errors import InputError
from burnish.training.checkpoints import require_writable

if TYPE_CHECKING:
    from burnish.trainers.base import BaseTrainer


def save_model(trainer: "BaseTrainer[Any]", folder: Path) -> None:
    require_writable(folder)
    trainer._write(folder)


def push_to_hub(trainer: "BaseTrainer[Any]", **options: Any) -> Any:
    raise InputError("push_to_hub() is not supported. Upload the saved folder with `hf upload`.")
