"""What all ways of sending weights to a server have in common. It does not know which servers there are."""

import asyncio
import itertools
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

from burnish.distributed.world import World
from burnish.errors import InputError
from burnish.model.policy import Policy
from burnish.runtime.records import Json
from burnish.sampling.vllm.client import RefusedError, Server, ServerError

AS_STARTED = "default"  # what a server calls the weights that it was started with
_UNFINISHED = "burnish-unfinished"
_RESUME_SECONDS = 30


@dataclass(frozen=True)
class WeightUpdate:
    """One version of the weights, ready for any server. It is equal on all ranks."""

    version: int
    adapter: str | None  # the name to send as `model`; None for full weights
    label: str  # of this shipment alone. A server reports it in `weight_versions`, for full weights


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


async def label_on(server: Server) -> str | None:
    """Of the full weights that a server holds. None if it lacks the routes that replace them."""
    try:
        reply = await server.call("/weight_info", method="GET")
    except RefusedError as error:
        if error.status == 404:
            return None
        raise refusal(server, "/weight_info", error) from None
    if not isinstance(reply, dict) or "weight_version" not in reply:
        raise ServerError("its reply to /weight_info names no version")
    return str(reply["weight_version"])


async def replaceable(server: Server) -> str:
    """As `label_on`, for a server that must take full weights."""
    if (label := await label_on(server)) is None:
        raise InputError(
            f"The server at {server.url} has no routes for replacing its weights. Start `vllm serve`, version 0.32 or "
            "later, with VLLM_SERVER_DEV_MODE=1 in its environment."
        )
    return label


@asynccontextmanager
async def paused(server: Server) -> AsyncIterator[None]:
    """Requests in flight wait, and then go on. Only a cache that is cleared can lend its memory to a reload."""
    try:
        await command(server, "/pause", params={"mode": "keep", "clear_cache": "true"})
        yield
    except BaseException:
        with suppress(ServerError, RefusedError):
            await asyncio.shield(server.call("/resume", seconds=_RESUME_SECONDS))
        raise
    await command(server, "/resume")


@asynccontextmanager
async def replacing(server: Server, label: str) -> AsyncIterator[None]:
    """Around a change to a paused server's weights. One that fails leaves a label that no run takes for its own."""
    await command(server, "/update_weight_version", {"new_version": _UNFINISHED})
    yield
    # Without the first parameter, one request in flight keeps the whole cache. With it, they are computed afresh.
    everything = {"reset_running_requests": "true", "reset_external": "true"}
    if await command(server, "/reset_prefix_cache", params=everything) != {"success": True}:
        raise ServerError("it could not reset its prefix cache")
    await command(server, "/update_weight_version", {"new_version": label})


async def command(server: Server, route: str, body: Json | None = None, **options: Any) -> Any:
    """A call that a server which was started rightly never refuses."""
    try:
        return await server.call(route, body, **options)
    except RefusedError as error:
        raise refusal(server, route, error) from None


def refusal(server: Server, route: str, error: RefusedError) -> InputError:
    remedy = (
        "Set VLLM_API_KEY to its --api-key."
        if error.status == 401
        else "Check that this is the address of `vllm serve`, version 0.32 or later."
    )
    return InputError(f"The server at {server.url} refused {route} with {error.status} ({error}). {remedy}")


def load_failure(server: Server, error: ServerError) -> InputError:
    if "memory" in str(error):
        return InputError(
            f"The server at {server.url} has no memory to take new weights in: {error}. Restart it with a lower "
            "--gpu-memory-utilization."
        )
    return InputError(
        f"The server at {server.url} cannot load the trained model's weights: {error}. Restart it from the model that "
        "is trained, or from a saved copy if its vocabulary has been resized."
    )
