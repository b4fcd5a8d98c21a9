"""What a run shows while it trains: a bar on stderr, and one line on stdout for each log entry."""

import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack
from datetime import timedelta
from typing import Any, Self

import rich.progress
from rich.console import Console

from burnish.terminal import forgiving, printable, say
from burnish.training.metrics import Outcome, StepTotals

_QUIET_SECONDS = 30.0  # between status lines where there is no terminal to redraw


class TrainingProgress:
    def __init__(self, max_steps: int, headline: str, *, show_bar: bool, done: int = 0) -> None:
        self._max_steps, self._headline, self._done = max_steps, headline, done
        self._stack = ExitStack()
        self._totals = StepTotals()
        self._value = float("nan")
        console = Console(stderr=True)
        self._bar = rich.progress.Progress(
            rich.progress.BarColumn(bar_width=24),
            rich.progress.TextColumn("{task.description}", markup=False),
            console=console,
            refresh_per_second=2,
            redirect_stdout=bool(sys.stdout and sys.stdout.isatty()),  # a piped stdout keeps what is printed to it
        )
        self._task = self._bar.add_task(f"{done}/{max_steps}", total=max_steps, completed=done)
        self._live = show_bar and (console.is_interactive or console.is_jupyter)
        self._next_line = 0.0 if show_bar and not self._live else None

    def __enter__(self) -> Self:
        self._stack.enter_context(forgiving())
        if self._live:
            self._stack.enter_context(self._bar)
        return self

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    def advance(self, outcome: Outcome) -> None:
        totals = self._totals
        totals.add(outcome)
        # A step that reuses earlier samples has no reward of its own, so the last one stays.
        self._value = {"loss": outcome.loss, **outcome.metrics}.get(self._headline, self._value)
        self._done += 1
        steps_left = self._max_steps - self._done
        time_left = timedelta(seconds=round(steps_left * totals.seconds / totals.num_steps))
        status = (
            f"{self._done}/{self._max_steps}  {self._headline} {self._value:.4g}  "
            f"{totals.num_tokens / totals.seconds:,.0f} tokens/s  {time_left} left"
        )
        self._bar.update(self._task, completed=self._done, description=status)
        if self._next_line is not None and (time.monotonic() >= self._next_line or not steps_left):
            say(status, stderr=True)
            self._next_line = time.monotonic() + _QUIET_SECONDS

    def show_log(self, step: int, entry: Mapping[str, Any]) -> None:
        shown = (
            f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={value}" for name, value in entry.items()
        )
        say(printable(" ".join([f"step {step}:", *shown])))
