"""Lets the training thread wait for background work, and lets code in the background ask for that thread.

Two things need that thread: the device, and time limits by signal, which Python grants to the main thread alone.
"""

import os
import signal
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")
PULSE = 0.1  # seconds. A signal that comes just before a wait, or to another thread, does not end that wait.


@dataclass
class _MovableCall:
    process: int = field(default_factory=os.getpid)  # a forked child inherits the call, but has its own main thread
    has_claimed: bool = False


_movable_call = ContextVar[_MovableCall | None]("movable_call", default=None)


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
    if (call := _movable_call.get()) and call.process == os.getpid():
        call.has_claimed = True
        raise NeedsTrainingThread


@contextmanager
def movable() -> Iterator[None]:
    """Mark a call that can be made again on the training thread. If it claims that, raise `NeedsTrainingThread`."""
    token = _movable_call.set(call := _MovableCall())
    try:
        yield
    except Exception:
        if not call.has_claimed:
            raise
    finally:
        _movable_call.reset(token)
    if call.has_claimed:  # a bare `except` has caught it
        raise NeedsTrainingThread


@contextmanager
def watching_signals() -> Iterator[None]:
    """Have a movable call claim the training thread if it sets a signal's handler or timer."""
    # `signal.signal` is watched in the function that it wraps, so that `from signal import signal` is seen too.
    places = [(sys.modules["_signal"], "signal"), (signal, "alarm"), (signal, "setitimer")]
    plain = {(module, name): getattr(module, name) for module, name in places if hasattr(module, name)}

    def watched(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        claim_training_thread()
        return function(*arguments, **keywords)

    for (module, name), function in plain.items():
        setattr(module, name, partial(watched, function))
    try:
        yield
    finally:
        for (module, name), function in plain.items():
            setattr(module, name, function)
