"""Has every rank make the calls that the first makes on its workshops. It does not know what the calls do."""

from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any, cast

import torch.distributed as dist

from burnish.distributed import watchdog
from burnish.distributed.world import world
from burnish.runtime.logs import log
from burnish.server.workshop import Workshop

_COLLECTIVE = ("create", "run", "take_back", "zero_grad", "step", "save", "load", "adapter", "release")
_IDLE = timedelta(days=3650)  # between two requests; a lost rank shows at once
_FAILING = timedelta(seconds=60)  # for all ranks to come to the same error


class Ranks:
    """Built by all ranks. The first then calls `workshops` and at last `stop`, while the others `follow`."""

    def __init__(self, workshops: list[Workshop]) -> None:
        self._own = {workshop.name: workshop for workshop in workshops}
        self.workshops, self._world = self._own, world()
        self._is_in_step = True
        if self._world.size > 1:
            self._world = replace(self._world, group=dist.new_group(backend="gloo", timeout=_IDLE))
            self._failing = dist.new_group(backend="gloo", timeout=_FAILING)
            self.workshops = {name: cast(Workshop, _Leader(self, workshop)) for name, workshop in self._own.items()}

    def follow(self) -> None:
        while call := self._world.broadcast(None):
            with suppress(Exception):  # the first rank has it too, and tells the client
                self._make(*call)

    def stop(self) -> None:
        with suppress(RuntimeError):  # a signal may have ended the others already
            self._world.broadcast(None)

    def lead(self, name: str, method: str, /, *args: Any, **options: Any) -> Any:
        if not self._is_in_step:
            raise RuntimeError("One rank has failed alone, so the ranks can no longer act together.")
        return self._make(*self._world.broadcast((name, method, args, options)))

    def _make(self, name: str, method: str, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """An error that all ranks have is the request's. Any other has left them out of step, and ends them."""
        try:
            return getattr(self._own[name], method)(*args, **options)
        except Exception as error:
            if not self._all_failed():
                self._is_in_step = False
                watchdog.report(error, 1, partial(log.error, "Rank %d failed alone.", self._world.rank, exc_info=error))
                raise SystemExit(1) from error
            raise

    def _all_failed(self) -> bool:
        try:
            dist.barrier(self._failing)
        except RuntimeError:
            return False
        return True


class _Leader:
    """Stands for a workshop on the first rank."""

    def __init__(self, ranks: Ranks, workshop: Workshop) -> None:
        self._ranks, self._workshop = ranks, workshop

    def __getattr__(self, name: str) -> Any:
        if name in _COLLECTIVE:
            return partial(self._ranks.lead, self._workshop.name, name)
        return getattr(self._workshop, name)
