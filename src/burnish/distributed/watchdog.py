"""Ends all ranks on the first uncaught error of any, through a key-value store and without a collective.

A rank that waits in a collective learns only that a connection has closed, and a busy one learns nothing. So the error
goes into the store at which the ranks met, and a thread of every rank watches for it there.
"""

import atexit
import json
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from types import TracebackType
from typing import Any, NamedTuple, NoReturn

from burnish.errors import first_line
from burnish.runtime.terminal import visible

_POLL_SECONDS = 0.2
_NOTICE_SECONDS = 3.0  # for every rank to learn of an error
_EXIT_SECONDS = 5.0  # for the rank that raised it to exit by itself
_UNWIND_SECONDS = 10.0  # for all ranks that have raised an error together to reach the same `except`
_LOST_PEER = ("by peer", "Connection reset", "Broken pipe", "remote process exited", "Connection was likely closed")

_watchdog: "FailureWatchdog | None" = None
_exit_callbacks: list[Callable[[], object]] = []


class OtherRankError(RuntimeError):
    """Raised in place of an error that is another rank's, and that may not survive pickling."""


class Failure(NamedTuple):
    rank: int
    status: int
    summary: str


@dataclass
class FailureWatchdog:
    """A thread that watches the store for another rank's failure, and then ends this process."""

    store: Any  # under a prefix of this run's own, since a launcher that restarts its workers keeps its store
    rank: int
    size: int
    launcher_has_store: bool  # or else the first rank has it, and may be the first to finish
    quiet: bool = False  # all ranks print to one place, where the error is shown once

    def __post_init__(self) -> None:
        self._pid, self._ending, self._over = os.getpid(), threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._watch, name="burnish-watchdog", daemon=True)
        self._num_counts = 0

    def start(self) -> None:
        self._thread.start()
        atexit.register(self._stop)

    def _stop(self) -> None:
        """Stop the thread, which would abort the process if it came back from the store during shutdown."""
        if os.getpid() == self._pid:
            self._over.set()
            self._thread.join(_POLL_SECONDS * 5)

    def _watch(self) -> None:
        try:
            while (failure := self._read()) is None:
                if self._over.wait(_POLL_SECONDS):
                    return
        except RuntimeError:
            if self.launcher_has_store and not self._ending.locked():
                self._exit_with(1, f"Rank {self.rank} ends, since its launcher is gone.")
            return
        if failure.rank == self.rank:  # a hung thread or a collective in a `finally` could keep it from exiting
            time.sleep(_NOTICE_SECONDS + _EXIT_SECONDS)
            _exit(failure.status)
        self._exit_because_of(failure)

    def report(self, error: BaseException, status: int, show: Callable[[], object]) -> None:
        """Show the error if it is the run's first. If it is not, end this process as the first one says."""
        if os.getpid() != self._pid:  # a forked child shares the store's connection
            show()
            return
        with suppress(RuntimeError):
            has_lost_peer = isinstance(error, RuntimeError) and any(words in str(error) for words in _LOST_PEER)
            if has_lost_peer or isinstance(error, OtherRankError):
                self._await(self._read)  # it is most likely an effect, so let the cause come first
            own = Failure(self.rank, status, f"{type(error).__name__}: {first_line(error)}")
            first = Failure(*json.loads(self.store.compare_set("failure", "", json.dumps(own))))
            if first.rank != self.rank:
                self._exit_because_of(first)
        self._ending.acquire()
        show()
        self._wait_for_all_ranks()

    def all_ranks_arrive(self) -> bool:
        """Return whether every rank makes this call within a few seconds. All that make it get the same answer."""
        self._num_counts += 1
        key = f"count-{self._num_counts}"
        try:
            if self.store.add(f"{key}/ranks", 1) == self.size:
                self.store.compare_set(key, "", "all")
            self._await(lambda: self.store.check([key]), _UNWIND_SECONDS)
            return bool(self.store.compare_set(key, "", "some") == b"all")
        except RuntimeError:
            return False

    def _read(self) -> Failure | None:
        return Failure(*json.loads(self.store.get("failure"))) if self.store.check(["failure"]) else None

    def _exit_because_of(self, failure: Failure) -> NoReturn:
        reason = f"Rank {self.rank} ends, since rank {failure.rank} raised {failure.summary}"
        self._exit_with(failure.status, None if self.quiet else reason)

    def _exit_with(self, status: int, reason: str | None) -> NoReturn:
        self._ending.acquire()  # of two threads that get here, the second waits for the end
        try:
            with suppress(OSError):
                os.write(2, f"burnish: {visible(reason)}\n".encode(errors="replace") if reason else b"")
            for callback in reversed(_exit_callbacks):
                callback()
            self._wait_for_all_ranks()
        finally:
            _exit(status)

    def _wait_for_all_ranks(self) -> None:
        """Wait until every rank has shown its message, since a launcher ends all as soon as one exits."""
        with suppress(RuntimeError):
            self.store.add("heard", 1)
            self._await(lambda: self.store.add("heard", 0) >= self.size)
        if self.rank == 0 and not self.launcher_has_store:  # the others' last look at the store should find it
            time.sleep(_POLL_SECONDS * 5)

    def _await(self, done: Callable[[], object], seconds: float = _NOTICE_SECONDS) -> None:
        deadline = time.monotonic() + seconds
        while not done() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS / 10)


def install(watchdog: FailureWatchdog) -> None:
    """Make an uncaught error here end the other ranks, and one of theirs end this process."""
    global _watchdog
    _watchdog, usual = watchdog, sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if isinstance(error, Exception):
            watchdog.report(error, 1, lambda: usual(kind, error, trace))
        else:  # after Ctrl-C the others may still be saving
            usual(kind, error, trace)

    sys.excepthook = hook
    watchdog.start()


def report(error: BaseException, status: int, show: Callable[[], object]) -> None:
    """Report an error that a program catches only to `show` it and exit with `status`."""
    if _watchdog is None:
        show()
    else:
        _watchdog.report(error, status, show)


def all_ranks_have_failed() -> bool:
    """Return whether every rank has come to this `except`, since only then is a collective safe in it."""
    return _watchdog is None or _watchdog.all_ranks_arrive()


@contextmanager
def reporting_after(seconds: float, error: BaseException) -> Iterator[None]:
    """Report `error` if the block takes too long, as when it waits for ranks that wait in another collective."""
    timer = threading.Timer(seconds, report, (error, 1, partial(sys.__excepthook__, type(error), error, None)))
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def keep_quiet() -> None:
    if _watchdog is not None:
        _watchdog.quiet = True


@contextmanager
def if_another_rank_fails(callback: Callable[[], object]) -> Iterator[None]:
    """Run a brief `callback` on another thread before another rank's failure ends this process without unwinding."""
    _exit_callbacks.append(callback)
    try:
        yield
    finally:
        _exit_callbacks.remove(callback)


def _exit(status: int) -> NoReturn:
    try:
        import psutil

        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                child.kill()
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)
