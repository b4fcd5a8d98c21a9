"""Lets the training thread wait for background work, and lets code in the background ask for that thread.

Two things need that thread: the device, and time limits by signal, which Python grants to the main thread alone.
"""

import signal
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")
PULSE = 0.1  # seconds. A signal that comes just before a wait, or to another thread, does not end that wait.
_is_movable = ContextVar("is_movable", default=False)


def waited(future: Future[T]) -> T:
    """Wait for the result of `future`. Ctrl-C ends the wait, and cancels it."""
    try:
        while not future.done():
            wait([future], PULSE)
        return future.result()
    finally:
        future.cancel()


class NeedsTrainingThread(BaseException):
    """Moves a call to the training thread. It is no `Exception`, which reward functions often turn into a 0."""


def claim_training_thread() -> None:
    """Abandon a `movable` call, so that it is made again on the training thread. Elsewhere this does nothing."""
    if _is_movable.get():
        raise NeedsTrainingThread


@contextmanager
def movable() -> Iterator[None]:
    """Mark a call that can be made again on the training thread, if it raises `NeedsTrainingThread`."""
    token = _is_movable.set(True)
    try:
        yield
    finally:
        _is_movable.reset(token)


@contextmanager
def watching_signals() -> Iterator[None]:
    """Have a movable call claim the training thread if it sets a signal's handler or timer."""
    plain = {name: getattr(signal, name) for name in ("signal", "alarm", "setitimer") if hasattr(signal, name)}

    def watched(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        claim_training_thread()
        return function(*arguments, **keywords)

    vars(signal).update({name: partial(watched, function) for name, function in plain.items()})
    try:
        yield
    finally:
        vars(signal).update(plain)
