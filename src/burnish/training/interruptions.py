"""Saves the steps that a run has finished before a signal or an error ends it."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from types import FrameType
from typing import Any, Self

import torch

from burnish.distributed import watchdog
from burnish.distributed.collectives import watching_unsaved_work
from burnish.distributed.world import World, world
from burnish.errors import InputError, first_line
from burnish.runtime.logs import log
from burnish.training.checkpoint.marker import Checkpoint

_NOTICE = b"\nburnish: Saving once this step is done. Interrupt again to give the step up.\n"
ECHO_SECONDS = 1.0  # a scheduler signals every process, and a launcher passes the same signal on to its children
_HANG_UP = getattr(signal, "SIGHUP", None)  # which Windows lacks
_HELD = (signal.SIGINT, signal.SIGTERM, *filter(None, [_HANG_UP]))
_usual_handlers: dict[int, Any] = {}  # the process's own handlers, while ours stand in for them


def _restore(*numbers: int) -> None:
    for number in numbers or _HELD:
        if (handler := _usual_handlers.pop(number, None)) is not None:
            signal.signal(number, handler)


if hasattr(os, "register_at_fork"):  # a reward's pool of workers ends them with SIGTERM, and waits
    os.register_at_fork(after_in_child=_restore)


class Signals:
    """Holds back the first signal that comes within its block. A second one acts at once.

    `ranks` are those that enter it together. Off the main thread, and within another, it does nothing.
    """

    def __init__(self, ranks: World) -> None:
        self.held: int | None = None
        self._active = threading.current_thread() is threading.main_thread() and not _usual_handlers
        self._ranks, self._world, self._came_at = ranks, world(), 0.0

    def __enter__(self) -> Self:
        for number in _HELD if self._active else ():
            # None is a handler from outside Python, which could not be put back.
            if (handler := signal.getsignal(number)) not in (signal.SIG_IGN, None):
                _usual_handlers[number] = handler
                signal.signal(number, self._hold)
        return self

    def __exit__(self, error: object, *details: object) -> None:
        for number, handler in list(_usual_handlers.items()) if self._active else ():
            del _usual_handlers[number]
            if signal.getsignal(number) == self._hold:  # else a callback has set one of its own since
                signal.signal(number, handler)
        if error is None and self.has_come():
            self._deliver()

    def has_come(self) -> bool:
        """Whether any rank holds a signal. If so, all do from now on."""
        numbers = [number for number in self._ranks.gather(self.held) if number is not None]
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
            self._hold_again(number)
            return
        self.held, self._came_at = number, time.monotonic()
        with suppress(OSError):  # not through sys.stderr, which the interrupted code may be writing to
            if self._world.is_first:
                os.write(2, _NOTICE)

    def _hold_again(self, number: int) -> None:
        """Let a second signal act, unless it repeats the first, as a launcher or a closing terminal does."""
        is_typed = number == signal.SIGINT and self._world.size == 1
        if number == _HANG_UP or not (is_typed or time.monotonic() - self._came_at > ECHO_SECONDS):
            return
        _restore(signal.SIGINT, signal.SIGTERM)
        if self._world.size == 1:
            _act(number)
        else:  # the others may be anywhere, so no rank could save
            signal.raise_signal(number)

    def _deliver(self) -> None:
        number, self.held, self._came_at = self.held, None, 0.0
        if number is not None:
            _act(number)


def _act(number: int) -> None:
    if callable(handler := signal.getsignal(number)):
        handler(number, None)  # Python's own raises KeyboardInterrupt
    else:
        raise SystemExit(128 + number)


@dataclass
class Rescue:
    """Saves the finished steps when an error ends a run. The loop keeps its fields up to date."""

    save: Callable[[], Checkpoint]  # which also sets `latest`
    signals: Signals
    is_sharded: bool
    num_steps: int = 0
    latest: Checkpoint | None = None  # of this run's saves that hold all that can be saved
    obstacle: str | None = None  # why the present state is that of no step

    def __post_init__(self) -> None:
        self._first_step = self.num_steps

    def has_unsaved_steps(self) -> bool:
        return self.num_steps > (self.latest.step if self.latest else self._first_step)

    def forget(self) -> None:
        """Count every step as saved, since the run's result is on disk and its weights may now be replaced."""
        self._first_step, self.latest = self.num_steps, None

    @contextmanager
    def watching(self) -> Iterator[None]:
        """If this block raises, save any unsaved steps, and add to the error what was saved."""
        try:
            with watching_unsaved_work(self.has_unsaved_steps):
                yield
        except BaseException as error:
            if self.has_unsaved_steps():
                _tell(error, self._save_after(error))
            elif self.latest and isinstance(error, Exception):
                _tell(error, stop_message("Stopped", self.latest))
            raise

    def _save_after(self, error: BaseException) -> str:
        if (reason := self.obstacle or self._obstacle_of_ranks(error)) is None:
            try:
                return stop_message("Stopped", self.save())
            except Exception as failure:
                if self.latest and not self.has_unsaved_steps():  # it was a callback, after the save
                    return stop_message("Stopped", self.latest)
                reason = f"saving raised {type(failure).__name__}: {first_line(failure).removesuffix('.')}"
        latest = f" The newest checkpoint is {self.latest.folder}." if self.latest else ""
        return f"Step {self.num_steps} is not saved, since {reason}.{latest}"

    def _obstacle_of_ranks(self, error: BaseException) -> str | None:
        """Why the ranks cannot save, if they cannot. Saving takes all of them, with no collective left half done."""
        if world().size > 1 and self.signals.held is not None and not isinstance(error, Exception):
            return "the run was interrupted again"
        if self.is_sharded and isinstance(error.__cause__ or error, torch.OutOfMemoryError):
            return "memory ran out while the ranks exchanged weights"
        return None if watchdog.all_ranks_have_failed() else "the other ranks are in the middle of a step"


def stop_message(what: str, saved: Checkpoint) -> str:
    how = " To go on, run this again with resume_from_checkpoint=True (--resume_from_checkpoint)."
    return f"{what} after step {saved.step}, and saved {saved.folder}.{how * saved.resumable}"


def _tell(error: BaseException, news: str) -> None:
    """Put `news` where the user will read it: an `InputError` is shown as one line, and an exit not at all."""
    if isinstance(error, InputError):
        error.args = (f"{error} {news}",)
    elif isinstance(error, Exception):
        error.add_note(f"burnish: {news}")
    else:
        log.warning(news)
