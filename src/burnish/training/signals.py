"""Holds Ctrl-C and SIGTERM back until the run can be saved. It does not know what saving is."""

import os
import signal
import threading
import time
from contextlib import suppress
from types import FrameType
from typing import Any, Self

from burnish.world import world

_NOTICE = b"\nburnish: Saving once this step is done. Interrupt again to end at once, without saving.\n"
_ECHO_SECONDS = 1.0  # a scheduler signals every rank, and their launcher passes the same signal on to them
_displaced: dict[int, Any] = {}  # the process's own handlers, while ours stand in for them


def _restore() -> None:
    for number in list(_displaced):
        if (handler := _displaced.pop(number, None)) is not None:
            signal.signal(number, handler)


if hasattr(os, "register_at_fork"):  # a reward's pool of workers ends them with SIGTERM, and waits
    os.register_at_fork(after_in_child=_restore)


class Signals:
    """Within this the first signal is only noted, and a second acts as usual. Off the main thread it does nothing."""

    def __init__(self) -> None:
        self.held: int | None = None
        self._active = threading.current_thread() is threading.main_thread() and not _displaced
        self._world, self._came_at = world(), 0.0

    def __enter__(self) -> Self:
        for number in (signal.SIGINT, signal.SIGTERM) if self._active else ():
            # None is a handler from outside Python, which could not be put back.
            if (handler := signal.getsignal(number)) not in (signal.SIG_IGN, None):
                _displaced[number] = handler
                signal.signal(number, self._hold)
        return self

    def __exit__(self, error: object, *details: object) -> None:
        for number, handler in list(_displaced.items()) if self._active else ():
            del _displaced[number]
            if signal.getsignal(number) == self._hold:  # else a callback has set one of its own since
                signal.signal(number, handler)
        if error is None and self.has_come():
            self._deliver()

    def has_come(self) -> bool:
        """Whether any rank holds a signal. If so, all do from now on."""
        numbers = [number for number in self._world.gather(self.held) if number is not None]
        if numbers:
            self.held = numbers[0]
        return bool(numbers)

    def release(self) -> None:
        """Let the held signal act. This returns only if the program has a handler of its own that does."""
        if self._active:  # the signal may have come to another rank
            _restore()
        self._deliver()
        self.__enter__()

    def _hold(self, number: int, frame: FrameType | None) -> None:
        if self._came_at:
            if time.monotonic() - self._came_at > _ECHO_SECONDS:
                _restore()
                signal.raise_signal(number)
            return
        self.held, self._came_at = number, time.monotonic()
        if self._world.size == 1:
            _restore()
        with suppress(OSError):  # not through sys.stderr, which the interrupted code may be writing to
            if self._world.is_first:
                os.write(2, _NOTICE)

    def _deliver(self) -> None:
        number, self.held, self._came_at = self.held, None, 0.0
        if number is None:
            return
        if callable(handler := signal.getsignal(number)):
            handler(number, None)  # Python's own raises KeyboardInterrupt
        else:
            raise SystemExit(128 + number)
