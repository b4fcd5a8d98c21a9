"""How the first uncaught error of any rank ends them all. It knows a key-value store, and no collective.

A rank that waits in a collective learns only that a connection has closed, and a busy one learns nothing. So the
error goes into the store at which the ranks met, and a thread of every rank watches for it there.
"""

import atexit
import json
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import astuple, dataclass
from functools import partial
from types import TracebackType
from typing import Any, NoReturn

from burnish.errors import first_line
from burnish.runtime.terminal import visible

_POLL = 0.2  # seconds, as are the next three
_HEARING = 3.0  # for every rank to learn of an error
_LEAVING = 5.0  # for the rank that raised it to exit by itself
_UNWINDING = 10.0  # for all ranks that have raised an error together to reach the same `except`
_LOST_PEER = ("by peer", "Connection reset", "Broken pipe", "remote process exited", "Connection was likely closed")

_alarm: "FailureWatchdog | None" = None
_last_acts: list[Callable[[], object]] = []


class OtherRankError(RuntimeError):
    """Raised in place of an error that is another rank's, and that may not survive pickling."""


@dataclass(frozen=True)
class Failure:
    rank: int
    status: int
    summary: str


@dataclass
class FailureWatchdog:
    store: Any  # under a prefix of this run's own, since a launcher that restarts its workers keeps its store
    rank: int
    size: int
    launcher_has_store: bool  # or else the first rank has it, and may be the first to finish
    quiet: bool = False  # all ranks print to one place, where the error is shown once

    def __post_init__(self) -> None:
        self._pid, self._ending, self._over = os.getpid(), threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._watch, name="burnish-alarm", daemon=True)
        self._num_counts = 0

    def start(self) -> None:
        self._thread.start()
        atexit.register(self._stop)

    def _stop(self) -> None:
        """A thread that came back from the store while Python shuts down would abort the process."""
        if os.getpid() == self._pid:
            self._over.set()
            self._thread.join(_POLL * 5)

    def _watch(self) -> None:
        try:
            while (failure := self._read()) is None:
                if self._over.wait(_POLL):
                    return
        except RuntimeError:
            if self.launcher_has_store and not self._ending.locked():
                self._leave(1, f"Rank {self.rank} ends, since its launcher is gone.")
            return
        if failure.rank == self.rank:  # a hung thread or a collective in a `finally` could keep it from exiting
            time.sleep(_HEARING + _LEAVING)
            _exit(failure.status)
        self._follow(failure)

    def sound(self, error: BaseException, status: int, show: Callable[[], object]) -> None:
        """Show the error if it is the run's first. If it is not, end this process as the first one says."""
        if os.getpid() != self._pid:  # a forked child shares the store's connection
            show()
            return
        with suppress(RuntimeError):
            has_lost_peer = isinstance(error, RuntimeError) and any(words in str(error) for words in _LOST_PEER)
            if has_lost_peer or isinstance(error, OtherRankError):
                self._await(self._read)  # it is most likely an effect, so let the cause come first
            own = Failure(self.rank, status, f"{type(error).__name__}: {first_line(error)}")
            first = Failure(*json.loads(self.store.compare_set("failure", "", json.dumps(astuple(own)))))
            if first.rank != self.rank:
                self._follow(first)
        self._ending.acquire()
        show()
        self._meet()

    def count_ranks(self) -> bool:
        """Whether every rank makes this call within a few seconds. All that make it get the same answer."""
        self._num_counts += 1
        key = f"count-{self._num_counts}"
        try:
            if self.store.add(f"{key}/ranks", 1) == self.size:
                self.store.compare_set(key, "", "all")
            self._await(lambda: self.store.check([key]), _UNWINDING)
            return bool(self.store.compare_set(key, "", "some") == b"all")
        except RuntimeError:
            return False

    def _read(self) -> Failure | None:
        return Failure(*json.loads(self.store.get("failure"))) if self.store.check(["failure"]) else None

    def _follow(self, failure: Failure) -> NoReturn:
        reason = f"Rank {self.rank} ends, since rank {failure.rank} raised {failure.summary}"
        self._leave(failure.status, None if self.quiet else reason)

    def _leave(self, status: int, reason: str | None) -> NoReturn:
        self._ending.acquire()  # of two threads that get here, the second waits for the end
        try:
            with suppress(OSError):
                os.write(2, f"burnish: {visible(reason)}\n".encode(errors="replace") if reason else b"")
            for act in reversed(_last_acts):
                act()
            self._meet()
        finally:
            _exit(status)

    def _meet(self) -> None:
        """A launcher ends all ranks as soon as one exits, so none exits before all have had their say."""
        with suppress(RuntimeError):
            self.store.add("heard", 1)
            self._await(lambda: self.store.add("heard", 0) >= self.size)
        if self.rank == 0 and not self.launcher_has_store:  # the others' last look at the store should find it
            time.sleep(_POLL * 5)

    def _await(self, done: Callable[[], object], seconds: float = _HEARING) -> None:
        deadline = time.monotonic() + seconds
        while not done() and time.monotonic() < deadline:
            time.sleep(_POLL / 10)


def arm(alarm: FailureWatchdog) -> None:
    """From now on an uncaught error here ends the other ranks, and one of theirs ends this process."""
    global _alarm
    _alarm, usual = alarm, sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if isinstance(error, Exception):
            alarm.sound(error, 1, lambda: usual(kind, error, trace))
        else:  # after Ctrl-C the others may still be saving
            usual(kind, error, trace)

    sys.excepthook = hook
    alarm.start()


def report(error: BaseException, status: int, show: Callable[[], object]) -> None:
    """For a program that catches an error only to `show` it and exit with `status`."""
    if _alarm is None:
        show()
    else:
        _alarm.sound(error, status, show)


def all_ranks_have_failed() -> bool:
    """For an `except`, in which a collective is safe only if every rank has come to it."""
    return _alarm is None or _alarm.count_ranks()


@contextmanager
def reporting_after(seconds: float, error: BaseException) -> Iterator[None]:
    """Around a wait for ranks that may never come, since they wait for this one in another collective."""
    timer = threading.Timer(seconds, report, (error, 1, partial(sys.__excepthook__, type(error), error, None)))
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def keep_quiet() -> None:
    if _alarm is not None:
        _alarm.quiet = True


@contextmanager
def if_another_rank_fails(act: Callable[[], object]) -> Iterator[None]:
    """This process then ends without unwinding. `act` is called first, from another thread, and must be brief."""
    _last_acts.append(act)
    try:
        yield
    finally:
        _last_acts.remove(act)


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
