"""Makes the calls of tools and environments that use signals, which Python grants to the main thread alone."""

import signal
import threading
import traceback
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

from burnish.rollouts import background
from burnish.rollouts.background import CallError, CallTimeoutError, Stopped, Worker
from burnish.runtime.threads import NeedsTrainingThread, movable

_TIMERS = [getattr(signal, name) for name in ("alarm", "setitimer") if hasattr(signal, name)]
# Ignored by default, so one that comes late does no harm. Windows lacks it, and has no timers either.
_WAKE = getattr(signal, "SIGURG", None)


async def call_on_worker(call: Callable[[], Any], worker: Worker, seconds: float | None) -> Any:
    """Make a plain call on `worker`. Raise `NeedsTrainingThread` just before it would use a signal."""

    def watched() -> Any:
        with movable():
            return call()

    if _names_a_timer(call.func if isinstance(call, partial) else call):
        raise NeedsTrainingThread
    try:
        return await background.call_with_timeout(watched, worker, seconds)
    except CallError as failure:
        if isinstance(failure.error, NeedsTrainingThread):
            raise failure.error from None
        raise


async def call_on_main_thread(call: Callable[[], Any], seconds: float | None) -> Any:
    """Make a plain call on the main thread. The time that it waits for its turn does not count."""
    result = await background.on_main_thread(partial(_call_within, call, seconds))
    return await background.resolved(result, seconds)


def _names_a_timer(function: Any) -> bool:
    """Whether the function uses a timer by `from signal import alarm`, which `watching_signals` cannot see."""
    names = function.__code__.co_names if hasattr(function, "__code__") else ()
    return any(function.__globals__.get(name) is timer for name in names for timer in _TIMERS)


def _call_within(call: Callable[[], Any], seconds: float | None) -> Any:
    """Stop the call by a signal. Unlike an exception from another thread, that ends a sleep and cannot come late."""
    if seconds is None or _WAKE is None:
        return _attempt(call)
    has_left, has_expired = threading.Event(), threading.Event()

    def watch() -> None:
        for pause in (seconds, *background.STOP_PAUSES):
            if has_left.wait(pause):
                return
            has_expired.set()
            signal.pthread_kill(threading.main_thread().ident or 0, _WAKE)

    def stop(_: int, top: FrameType | None) -> None:
        stack = list(traceback.walk_stack(top))
        if has_expired.is_set() and any(frame.f_code is _attempt.__code__ for frame, _ in stack):
            background.kill_awaited(stack)
            raise Stopped

    usual = signal.signal(_WAKE, stop)
    (watcher := threading.Thread(target=watch, name="burnish-stop", daemon=True)).start()
    try:
        result = _attempt(call)
    except (Stopped, CallError):
        if not has_expired.is_set():
            raise
    finally:
        has_left.set()
        watcher.join()
        signal.signal(_WAKE, usual or signal.SIG_DFL)
    if has_expired.is_set():
        signal.alarm(0)  # the call's own, which would go off in the middle of training
        raise CallTimeoutError
    return result


def _attempt(call: Callable[[], Any]) -> Any:
    try:
        return call()
    except BaseException as error:
        is_terminated = isinstance(error, SystemExit) and error.code == 128 + signal.SIGTERM
        if is_terminated or isinstance(error, KeyboardInterrupt):  # meant for the run, and no failure of the call
            raise
        raise CallError(error) from None
