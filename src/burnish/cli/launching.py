"""The flags that run a command as several ranks."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from burnish.configs.options import check_values, option
from burnish.configs.types import NonNegativeInt, PositiveInt
from burnish.distributed import watchdog
from burnish.errors import InputError
from burnish.launch import local, ray_train
from burnish.launch.job import Job, Recovery, is_launched


@dataclass
class LaunchArguments:
    num_processes: PositiveInt | None = option(None, "Ranks to start, one for each GPU.")
    launcher: Literal["local", "ray"] = option("local", "What starts them: local or ray.")
    ray_address: str | None = option(None, "An existing cluster: auto, or its head's host:port.")
    max_restarts: NonNegativeInt | None = option(None, "How often Ray starts again after losing a worker. Unset: 3.")

    def __post_init__(self) -> None:
        check_values(self)
        for name in ("ray_address", "max_restarts"):
            if getattr(self, name) is not None and self.launcher != "ray":
                raise InputError(f"--{name} has no effect without --launcher ray. Add that, or remove it.")

    def launch(
        self,
        words: Sequence[str],
        variables: Mapping[str, str],
        *,
        recovery: Recovery | None,
        use_gpu: bool,
        engine: str = "torch",
        sends_weights: bool = False,
    ) -> int | None:
        """Run `words` on the ranks and return their exit status, or None if this process is itself to run them."""
        if is_launched() or int(os.environ.get("WORLD_SIZE", "1")) > 1:
            self._join(engine)
            return None
        if self.launcher == "local" and self.num_processes in (None, 1):
            return None
        if os.name != "posix":
            raise InputError("--num_processes and --launcher ray need Linux or macOS. Start the ranks with torchrun.")
        job = Job(tuple(words), variables, recovery, sends_weights)
        if self.launcher == "ray":
            restarts = 3 if self.max_restarts is None else self.max_restarts
            return ray_train.run(
                job, self.num_processes, address=self.ray_address, max_restarts=restarts, use_gpu=use_gpu
            )
        return local.run(job, self.num_processes or 1)

    def _join(self, engine: str) -> None:
        """Join the other ranks before anything else can fail, so that they fail together."""
        from burnish.distributed.mesh import prepare_cuda
        from burnish.distributed.world import world

        prepare_cuda(engine)
        size = world().size
        if is_launched():
            watchdog.keep_quiet()
        elif self.launcher == "ray" or self.num_processes not in (None, size):
            asked = "--launcher ray" if self.launcher == "ray" else f"--num_processes {self.num_processes}"
            raise InputError(f"Another launcher has started this as one of {size} ranks. Leave out {asked}.")
