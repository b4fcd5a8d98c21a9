"""The interface of all ways to send a policy's weights to a server."""

import itertools
import uuid
from abc import ABC, abstractmethod
from dataclasses import dataclass

from burnish.distributed.world import World
from burnish.model.policy import Policy
from burnish.sampling.vllm.client import Server

AS_STARTED = "default"  # what a server calls the weights that it was started with


@dataclass(frozen=True)
class WeightUpdate:
    """One version of the weights, ready for any server. It is equal on all ranks."""

    version: int
    adapter: str | None  # the name to send as `model`; None for full weights
    label: str  # of this update alone. A server reports it in `weight_versions`, for full weights


class WeightSender(ABC):
    """Gets a policy's weights to servers. The coroutines run on the first rank, where a `ServerError` means: retry."""

    def __init__(self, policy: Policy, world: World) -> None:
        self._policy, self._world = policy, world
        self._run, self._numbers = "burnish-" + world.broadcast(uuid.uuid4().hex[:12]), itertools.count()

    @abstractmethod
    def pack(self) -> WeightUpdate:
        """Export the policy's present weights. All ranks call this together, on the training thread."""

    @abstractmethod
    async def install(self, server: Server, update: WeightUpdate) -> None:
        """Put the update on a server, whatever it held before. Raises `InputError` if it was started wrongly."""

    async def retire(self, server: Server, update: WeightUpdate) -> None:
        """Take an update that no request needs off a server. Full weights are simply replaced by the next."""
        return

    @abstractmethod
    def discard(self, update: WeightUpdate) -> None:
        """Delete an update. Retire it first, since a server reads an adapter again that it has had to evict."""

    @abstractmethod
    def close(self) -> None:
        """Delete all updates, and close any connections."""

    def _next_label(self) -> str:
        """Return a name that no other update has had, since a server's prefix cache knows an adapter by its name."""
        return f"{self._run}-{next(self._numbers)}-v{self._policy.version}"
