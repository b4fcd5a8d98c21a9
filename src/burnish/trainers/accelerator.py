"""What scripts ask of `trainer.accelerator`, answered for a trainer that is one process on one device."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

T = TypeVar("T")


@dataclass(frozen=True)
class Accelerator:
    """Not accelerate's class: its `prepare` and `backward` would seem to steer a loop that they cannot reach."""

    device: torch.device
    num_processes = 1
    process_index = local_process_index = 0
    is_main_process = is_local_main_process = True

    def print(self, *values: Any, **options: Any) -> None:
        print(*values, **options)

    def wait_for_everyone(self) -> None:
        """Returns at once, since there is no other process."""

    def main_process_first(self) -> AbstractContextManager[None]:
        return nullcontext()

    def gather(self, tensor: T) -> T:
        return tensor

    def unwrap_model(self, model: T) -> T:
        return model
