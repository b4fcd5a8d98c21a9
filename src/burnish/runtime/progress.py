"""A bar on stderr for a pass over the rows. A pass that is over in a moment shows none."""

import time
from typing import Self

import rich.progress
from rich.console import Console

from burnish.runtime.terminal import say

_DELAY_SECONDS = 1.0
_QUIET_SECONDS = 30.0  # between status lines where there is no terminal to redraw


class Progress:
    def __init__(self, *, show_bar: bool, doing: str = "Preparing") -> None:
        self._doing = doing
        console = Console(stderr=True)
        self._bar = rich.progress.Progress(
            rich.progress.BarColumn(bar_width=24),
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.TimeRemainingColumn(),
            console=console,
            transient=True,
            # Workers are forked while it shows, and must inherit neither a drawing thread's lock nor its streams.
            auto_refresh=False,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._task = self._bar.add_task("", total=None)
        self._live = console.is_interactive or console.is_jupyter
        self._start = time.monotonic()
        self._due = _DELAY_SECONDS if show_bar else float("inf")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._start

    def update(self, num_rows: int, share: float | None) -> None:
        if (seconds := self.seconds) < self._due or share == 1:
            return
        status = f"{self._doing} rows: {num_rows:,}" + ("" if share is None else f" ({share:.0%})")
        self._due = seconds + (0.2 if self._live else _QUIET_SECONDS)
        if self._live:
            self._bar.start()
            self._bar.update(self._task, description=status, completed=share, total=share and 1, refresh=True)
        else:
            say(status, stderr=True)
