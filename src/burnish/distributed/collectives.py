"""Makes a failure on one rank a failure on all, so that none is left waiting."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, TypeVar

from burnish.distributed.watchdog import OtherRankError, reporting_after
from burnish.distributed.world import World
from burnish.errors import InputError, SamplerLostError

T = TypeVar("T")
_TIMEOUT = 600.0  # seconds, for the other ranks to get through their share of the user's code
_has_unsaved_work = ContextVar[Callable[[], bool]]("has_unsaved_work", default=bool)


@contextmanager
def together(world: World, *, timeout: float | None = None) -> Iterator[None]:
    """Have all ranks leave this block at once, and all raise if one does.

    Within it no rank may wait for another, unless there is a `timeout` after which an error ends them all.
    """
    try:
        yield
    except Exception as error:
        with nullcontext() if timeout is None else reporting_after(timeout, error):
            world.gather(_picklable(error, world.rank))
        raise
    if failure := next(filter(None, world.gather(None)), None):
        raise failure


def on_first(world: World, call: Callable[[], T]) -> T:
    """Make the call on the first rank alone. All ranks wait for it, and get its result or its error."""
    with together(world):
        result: Any = call() if world.is_first else None
    return world.broadcast(result)


def user_code(world: World) -> AbstractContextManager[None]:
    """Wrap the user's code. While there is unsaved work, its error is raised on all ranks, since saving takes all."""
    return together(world, timeout=_TIMEOUT) if world.size > 1 and _has_unsaved_work.get()() else nullcontext()


@contextmanager
def watching_unsaved_work(has_any: Callable[[], bool]) -> Iterator[None]:
    """Have `user_code` ask `has_any` whether there is unsaved work. It must give every rank the same answer."""
    token = _has_unsaved_work.set(has_any)
    try:
        yield
    finally:
        _has_unsaved_work.reset(token)


def _picklable(error: Exception, rank: int) -> Exception:
    if isinstance(error, InputError):
        return (SamplerLostError if isinstance(error, SamplerLostError) else InputError)(str(error))
    if isinstance(error, OSError) and error.errno:
        return OSError(error.errno, error.strerror, error.filename)
    return OtherRankError(f"Rank {rank} failed with {type(error).__name__}: {error}")
