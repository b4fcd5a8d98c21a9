"""Makes a failure on one rank a failure on all, so that none is left waiting. It does not know what they were doing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from burnish.errors import InputError
from burnish.world import World

T = TypeVar("T")


@contextmanager
def together(world: World) -> Iterator[None]:
    """All ranks leave this block at once, and all raise if one does. Within it no rank may wait for another."""
    try:
        yield
    except Exception as error:
        world.gather(_portable(error, world.rank))
        raise
    if failure := next(filter(None, world.gather(None)), None):
        raise failure


def on_first(world: World, call: Callable[[], T]) -> T:
    """As `World.first`, for a call that may fail in any way, as writing does."""
    with together(world):
        result: Any = call() if world.is_first else None
    return world.broadcast(result)


def _portable(error: Exception, rank: int) -> Exception:
    if isinstance(error, InputError):
        return InputError(str(error))
    if isinstance(error, OSError) and error.errno:
        return OSError(error.errno, error.strerror, error.filename)
    return RuntimeError(f"Rank {rank} failed with {type(error).__name__}: {error}")
