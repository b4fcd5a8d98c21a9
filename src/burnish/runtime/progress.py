"""A progress bar on stderr. Where there is no terminal to redraw, it is a status line now and then."""

import sys
import time
from typing import Self

import rich.progress
from rich.console import Console

from burnish.runtime.terminal import say

_DELAY_SECONDS = 1.0
_REDRAW_SECONDS = 0.2
_QUIET_SECONDS = 30.0  # between status lines


class Progress:
    """By default it appears only for work that takes a while, and then goes. A `lasting` one is always there."""

    def __init__(self, *, show_bar: bool, doing: str = "Preparing", lasting: bool = False) -> None:
        self._doing, self._show_bar, self._lasting = doing, show_bar, lasting
        console = Console(stderr=True)
        self._bar = rich.progress.Progress(
            rich.progress.BarColumn(bar_width=24),
            rich.progress.TextColumn("{task.description}", markup=False),
            *([] if lasting else [rich.progress.TimeRemainingColumn()]),
            console=console,
            transient=not lasting,
            # Workers may be forked while it shows, and must inherit neither a drawing thread's lock nor its streams.
            auto_refresh=False,
            redirect_stdout=lasting and bool(sys.stdout and sys.stdout.isatty()),  # a pipe keeps what is printed to it
            redirect_stderr=lasting,
        )
        self._task = self._bar.add_task("", total=None)
        self.is_live = console.is_interactive or console.is_jupyter
        self._start, self._due = time.monotonic(), 0 if lasting else _DELAY_SECONDS

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._start

    def update(self, num_rows: int, share: float | None) -> None:
        if share != 1:
            self.show(f"{self._doing} rows: {num_rows:,}" + ("" if share is None else f" ({share:.0%})"), share)

    def show(self, status: str, share: float | None) -> None:
        """`share` is how much of the work is done, if that is known. The end is always shown."""
        if not self._show_bar or (self.seconds < self._due and share != 1):
            return
        if self.is_live:
            self._bar.start()
            total = None if share is None else 1
            self._bar.update(self._task, description=status, completed=share, total=total, refresh=True)
            self._due = self.seconds + _REDRAW_SECONDS * (not self._lasting)
        else:
            say(status, stderr=True)
            self._due = self.seconds + _QUIET_SECONDS
