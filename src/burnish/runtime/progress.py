"""A progress bar on stderr, with the phase that the work is in. In a pipe or a file it is a line now and then.

Work only names its phase, and says how to tell how far it is. A thread reads that a few times a second and draws it, so
no loop pays for the bar, and nothing here touches a device.
"""

import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

from burnish.runtime.status_line import StatusLine, drawing, open_status_line
from burnish.runtime.terminal import printable, say

T = TypeVar("T")

_DELAY_SECONDS = 1.0
_REDRAW_SECONDS = 0.25
_QUIET_SECONDS = 30.0  # between status lines
_SLOW_SECONDS = 2.0  # from which a phase without a share shows its time
_BAR_WIDTH = 12
_PHASE_WIDTH = 13  # kept free, so that the status does not come and go with the length of the phase's text


@dataclass(frozen=True, eq=False)
class _Phase:
    name: str
    share: Callable[[], float] | None
    start: float = field(default_factory=time.monotonic)

    def __str__(self) -> str:
        if self.share:
            return f"{self.name} {self.share():.0%}"
        seconds = time.monotonic() - self.start
        return f"{self.name} {seconds:.0f}s" if seconds >= _SLOW_SECONDS else self.name


class _ThreadWork(threading.local):
    """What a thread is doing. A bar shows only its own thread's phases, and so none of the work in the background."""

    def __init__(self) -> None:
        self.phases: list[_Phase] = []  # the outermost first
        self.has_bar = False


_work = _ThreadWork()


@contextmanager
def phase(name: str, share: Callable[[], float] | None = None) -> Iterator[None]:
    """Name what this block does. `share` says how much is done. Another thread calls it, so it must only read."""
    phases, own = _work.phases, _Phase(name, share)
    phases.append(own)
    try:
        yield
    finally:
        phases.remove(own)


def counted(name: str, items: Collection[T]) -> Iterator[T]:
    """Yield the items, in a phase whose share is that of the items before the present one."""
    num_done, total = 0, len(items)
    with phase(name, (lambda: num_done / total) if total > 1 else None):
        for item in items:
            yield item
            num_done += 1


class Progress:
    """A bar that appears once the work has taken a while, and goes at its end. Within another bar it shows nothing.

    With `usual_phase` it appears at once, and shows that name whenever the work is in no other phase.
    """

    def __init__(self, *, show_bar: bool, usual_phase: str = "") -> None:
        self._show_bar, self._usual_phase = show_bar, usual_phase
        self._status = ""
        self._share: float | None = None
        self._start, self._due = time.monotonic(), 0 if usual_phase else _DELAY_SECONDS
        self._line: StatusLine | None = None
        self._drawer: threading.Thread | None = None
        self._has_ended = threading.Event()

    def __enter__(self) -> Self:
        if self._show_bar and not _work.has_bar:
            self._phases, self._line, _work.has_bar = _work.phases, open_status_line(), True
            self._drawer = threading.Thread(target=self._keep_drawing, name="burnish-progress", daemon=True)
            self._drawer.start()
        return self

    def __exit__(self, *error: object) -> None:
        if self._drawer:
            self._has_ended.set()
            with drawing:
                self._drawer, _work.has_bar = None, False
                if self._line:
                    self._line.close()

    @property
    def is_live(self) -> bool:
        return self._line is not None

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._start

    def update(self, num_rows: int, share: float | None) -> None:
        if share != 1:
            self.show(f"Preparing rows: {num_rows:,}" + ("" if share is None else f" ({share:.0%})"), share)

    def show(self, status: str, share: float | None) -> None:
        """`share` is how much of the work is done, if that is known. A narrow bar leaves out the last of the status."""
        self._status, self._share = status, share
        self._draw_if_due()

    def _keep_drawing(self) -> None:
        while not self._has_ended.wait(_REDRAW_SECONDS if self._line else _QUIET_SECONDS):
            self._draw_if_due()

    def _draw_if_due(self) -> None:
        with drawing:
            if self._drawer is None or self.seconds < self._due:
                return
            # A phase that is named again further in, where more is known of it, is shown once.
            phases = list({each.name: each for each in self._phases.copy()}.values())
            doing = ", ".join(map(str, phases))
            if self._line:
                self._line.draw(self._fitted(phases, doing or self._usual_phase, self._line.width))
                self._due = self.seconds + _REDRAW_SECONDS / 2
            elif text := _joined(self._status, doing):
                say(text, stderr=True)
                self._due = self.seconds + _QUIET_SECONDS

    def _fitted(self, phases: list[_Phase], doing: str, width: int) -> str:
        shares = [each.share() for each in phases if each.share] if self._share is None else [self._share]
        bar, status = _bar(shares[0]) if shares else "", printable(self._status)
        while len(_joined(bar, status, doing.ljust(_PHASE_WIDTH))) > width and "  " in status:
            status = status.rpartition("  ")[0]
        return _joined(bar, status, doing)[:width]


@contextmanager
def moving_weights(name: str, *, show_bar: bool) -> Iterator[None]:
    """Show a phase in which transformers reads or writes weights. Its own bars for that become the phase's share."""
    from transformers.utils import logging

    def hidden(bar: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if args and isinstance(args[0], Collection):
            args = counted(name, args[0]), *args[1:]
        return bar(*args, **kwargs | {"disable": True})

    usual = logging.set_tqdm_hook(hidden)
    try:
        with Progress(show_bar=show_bar), phase(name):
            yield
    finally:
        logging.set_tqdm_hook(usual)


def _bar(share: float) -> str:
    done, left = "━·" if "utf" in (getattr(sys.stderr, "encoding", None) or "utf-8").lower() else "#."
    return (done * int(share * _BAR_WIDTH)).ljust(_BAR_WIDTH, left)


def _joined(*parts: str) -> str:
    return "  ".join(filter(None, parts))
