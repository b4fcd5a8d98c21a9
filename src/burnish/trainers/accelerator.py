"""What scripts ask of `trainer.accelerator`, answered for the processes of this run."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from accelerate.utils import recursively_apply

from burnish.distributed.world import world

T = TypeVar("T")


@dataclass(frozen=True)
class Accelerator:
    """Not accelerate's class: its `prepare` and `backward` would seem to steer a loop that they cannot reach."""

    device: torch.device

    @property
    def num_processes(self) -> int:
        return world().size

    @property
    def process_index(self) -> int:
        return world().rank

    @property
    def local_process_index(self) -> int:
        return world().local_rank

    @property
    def is_main_process(self) -> bool:
        return world().is_first

    @property
    def is_local_main_process(self) -> bool:
        return world().local_rank == 0

    def print(self, *values: Any, **options: Any) -> None:
        if self.is_local_main_process:
            print(*values, **options)

    def wait_for_everyone(self) -> None:
        world().barrier()

    @contextmanager
    def main_process_first(self) -> Iterator[None]:
        if not self.is_main_process:
            self.wait_for_everyone()
        yield
        if self.is_main_process:
            self.wait_for_everyone()

    def gather(self, tensor: T) -> T:
        """Every rank's tensor, joined along the first dimension. It may be in lists, tuples and dicts."""

        def joined(own: torch.Tensor) -> torch.Tensor:
            return torch.cat(world().gather(torch.atleast_1d(own.detach()).cpu())).to(own.device)

        return tensor if world().size == 1 else recursively_apply(joined, tensor, error_on_other_type=True)

    def unwrap_model(self, model: T) -> T:
        return model
