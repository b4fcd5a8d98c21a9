"""What a run shows while it trains: a bar, a row for each log entry, and a table of scored completions."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import timedelta
from itertools import chain, zip_longest
from typing import Any, Self

from rich.console import Console
from rich.table import Table
from rich.text import Text

from burnish.chat import Chat
from burnish.runtime.progress import Progress
from burnish.runtime.terminal import forgiving, printable, say
from burnish.sequence import Episode
from burnish.training.monitoring.log_table import LogTable, by_set, column_of
from burnish.training.monitoring.metrics import Meter, Outcome, StepTotals


class TrainingProgress:
    def __init__(self, max_steps: int, headline: str, *, show_bar: bool, done: int = 0) -> None:
        self._max_steps, self._headline, self._done = max_steps, column_of(headline), done
        self._stack = ExitStack()
        self._totals, self._unlogged = StepTotals(), Meter()
        self._value = float("nan")
        self._bar, self._table = Progress(show_bar=show_bar, usual_phase="training"), LogTable(headline, max_steps)

    def __enter__(self) -> Self:
        self._stack.enter_context(forgiving())
        if self._stack.enter_context(self._bar).is_live:
            self._bar.show(f"{self._done}/{self._max_steps}", self._done / self._max_steps)
        return self

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    def advance(self, outcome: Outcome) -> None:
        totals, headline = self._totals, self._headline
        totals.add(outcome)
        self._unlogged.add(outcome)
        # A step that reuses earlier samples has no reward of its own, so the last one stays.
        self._value = {"loss": outcome.loss, **outcome.metrics}.get(headline.key, self._value)
        self._done += 1
        steps_left = self._max_steps - self._done
        if steps_left or self._bar.is_live:  # in a file, the closing line says it
            status = (
                f"{self._done}/{self._max_steps}  {_clock(steps_left * totals.seconds / totals.num_steps)} left  "
                f"{headline.title} {headline.text(self._value)}  {totals.num_tokens / totals.seconds:,.0f} tokens/s"
            )
            self._bar.show(status, self._done / self._max_steps)

    def show_log(self, step: int, entry: Mapping[str, Any]) -> None:
        """Print an entry of training, of an evaluation, or the closing one."""
        is_closing, sets = "train_runtime" in entry, {} if "loss" in entry else by_set(entry)
        lines: list[str] = []
        # The steps since the last entry get a row at the end, or a short run would show none.
        if self._unlogged.has_news and (is_closing or (sets and step == self._max_steps)):
            lines += self._table.lines(step, self._unlogged.flush() | {"epoch": entry.get("epoch")})
        if is_closing:
            speed = f", at {entry['tokens_per_second']:,.0f} tokens/s" if "tokens_per_second" in entry else ""
            lines.append(f"Trained {step:,} step{'s' * (step != 1)} in {_clock(entry['train_runtime'])}{speed}.")
        elif sets:
            lines += [line for name, metrics in sets.items() for line in self._table.lines(step, metrics, name)]
        else:
            lines, self._unlogged = self._table.lines(step, entry), Meter()
        say("\n".join(map(printable, lines)))


def _clock(seconds: float) -> timedelta:
    return timedelta(seconds=round(seconds))


@dataclass(frozen=True)
class CompletionTable:
    chat: Chat
    reward_names: list[str]
    limit: int | None  # None: all
    one_per_prompt: bool

    def show(self, step: int, groups: list[list[Episode]]) -> None:
        if not (episodes := self._chosen(groups)):
            return
        total = sum(map(len, groups))
        table = Table(title=f"Step {step}: {len(episodes)} of {total} completions", show_lines=True, expand=True)
        for name, ratio in (("prompt", 2), ("completion", 3), ("rewards", None)):
            table.add_column(name, ratio=ratio, overflow="fold")
        for episode in episodes:
            table.add_row(*(Text(printable(cell, keep="\n")) for cell in self._cells(episode)))
        console = Console()
        with console.capture() as capture:
            console.print(table)
        say(capture.get(), end="", styled=True)

    def _chosen(self, groups: list[list[Episode]]) -> list[Episode]:
        """The episodes to show, of as many prompts as the limit allows. Nothing is drawn, so no random state moves."""
        if self.one_per_prompt:
            groups = list({group[0].sequence.prompt.tokens.tobytes(): group[:1] for group in groups}.values())
        kept = set([episode for episode in chain(*zip_longest(*groups)) if episode][: self.limit])
        return [episode for episode in chain(*groups) if episode in kept]

    def _cells(self, episode: Episode) -> tuple[str, str, str]:
        sequence = episode.sequence
        prompt, scores = sequence.prompt.tokens, list(zip(self.reward_names, episode.rewards, strict=True))
        if "advantages" in sequence.columns:
            scores.append(("advantage", sequence.columns["advantages"].mean()))
        numbers = "\n".join(f"{name} {value:.4g}" for name, value in scores)
        return self.chat.decode(prompt), self.chat.decode(sequence.tokens[len(prompt) :]), numbers
