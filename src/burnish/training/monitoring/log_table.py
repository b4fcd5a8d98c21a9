"""Lays log entries out as a table of 80 columns: the most telling figures that a method logs, and the user's own."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

from burnish.rollouts.rewards import BUILT_IN_METRICS

_WIDTH = 79
_HEADER_EVERY = 20  # lines, so that one is always on the screen
_GAP = "  "


@dataclass(frozen=True)
class Column:
    key: str  # in the log entry
    title: str
    form: str = ".4f"
    least_width: int = 7
    headline: str | None = None  # of the one method that logs it. In other methods that name is the user's

    @property
    def width(self) -> int:
        return max(len(self.title), self.least_width)

    def text(self, value: Any) -> str:
        """The value in this column's form, or with an exponent if that would be too wide or would show only zeros."""
        if not isinstance(value, Real):
            return "-"
        number = float(value) + 0.0  # which makes -0.0 plain
        text = format(number, self.form)
        is_lost = self.form == ".4f" and 0 < abs(number) < 1e-4
        if math.isfinite(number) and (is_lost or len(text) > self.width):
            forms = (".1e", ".0e") if is_lost else (".2f", ".0f", ".1e", ".0e")
            texts = [format(number, form) for form in forms]
            return next((each for each in texts if len(each) <= self.width), texts[-1])
        return text


# After the method's headline, the table has the first of these that the method logs and that fit. Of several with one
# title it has the first.
_TELLING = (
    Column("reward", "reward"),
    Column("objective/scores", "reward"),
    Column("self_distillation/reward_mean", "reward"),
    Column("loss", "loss"),
    Column("rewards/accuracies", "accuracy", ".1%"),
    Column("accuracy", "accuracy", ".1%", headline="accuracy"),
    Column("rewards/margins", "margin"),
    Column("margin", "margin", headline="accuracy"),
    Column("nll_loss", "nll_loss"),
    Column("rewards/chosen", "chosen"),
    Column("completions/mean_length", "length", ".1f", 6),
    Column("completions/clipped_ratio", "cut_off", ".0%"),
    Column("critic_loss", "critic"),
    Column("kl", "kl"),
    Column("objective/kl", "kl"),
    Column("mean_token_accuracy", "token_acc", ".1%"),
    Column("entropy", "entropy"),
)
_OF_THE_UPDATE = (
    Column("grad_norm", "grad_norm"),
    Column("learning_rate", "lr", ".1e"),
    Column("epoch", "epoch", ".2f", 5),
)
# What burnish logs beside `BUILT_IN_METRICS`. All of that is left to the record, and any other name is the user's.
_ALSO_BUILT_IN = re.compile(
    r"(min|mean|max)_reward | reverse_kl | mean_chosen_length | log_odds_\w+ | (staleness|ssd|sdft|sdpo)/.+",
    re.VERBOSE,
)
_OF_A_REWARD = re.compile(r"rewards/(.+)/(mean|std)", re.DOTALL)
_KNOWN = {column.key: column for column in (*_TELLING, *_OF_THE_UPDATE)}
_SET_MARK = "_steps_per_second"


def column_of(key: str) -> Column:
    return _KNOWN.get(key) or Column(key, key)


def by_set(entry: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Split an evaluation's entry into each set's metrics, by the prefix that they then lose."""
    sets: dict[str, dict[str, Any]] = {key.removesuffix(_SET_MARK): {} for key in entry if key.endswith(_SET_MARK)}
    for key, value in entry.items():
        if name := max((name for name in sets if key.startswith(f"{name}_")), key=len, default=""):
            sets[name][key.removeprefix(f"{name}_")] = value
    return sets


class LogTable:
    """Makes the lines of each entry. A column stays once it is there, and has "-" where an entry lacks its figure."""

    def __init__(self, headline: str, max_steps: int) -> None:
        self._step_width = max(len(str(max_steps)), len("step"))
        self._telling = [column_of(headline), *(column for column in _TELLING if column.headline in (None, headline))]
        self._seen: set[str] = set()
        self._header, self._num_lines = "", 0

    def lines(self, step: int, metrics: Mapping[str, Any], held_out: str = "") -> list[str]:
        """The row of a held-out set has its name in place of the figures of the update."""
        self._seen |= metrics.keys()
        telling = self._columns()
        header = self._row("step", [column.title.rjust(column.width) for column in (*telling, *_OF_THE_UPDATE)])
        columns = telling if held_out else [*telling, *_OF_THE_UPDATE]
        cells = [column.text(metrics.get(column.key)).rjust(column.width) for column in columns]
        lines = [self._row(str(step), [*cells, held_out] if held_out else cells), *self._own_lines(metrics)]
        if header != self._header or self._num_lines >= _HEADER_EVERY:
            self._header, self._num_lines, lines = header, 0, [header, *lines]
        self._num_lines += len(lines)
        return lines

    def _columns(self) -> list[Column]:
        room = _WIDTH - self._step_width - sum(len(_GAP) + column.width for column in _OF_THE_UPDATE)
        chosen: dict[str, Column] = {}
        for column in self._telling:
            if column.key in self._seen and column.title not in chosen and len(_GAP) + column.width <= room:
                chosen[column.title] = column
                room -= len(_GAP) + column.width
        return list(chosen.values())

    def _row(self, step: str, cells: list[str]) -> str:
        return _GAP.join([step.rjust(self._step_width), *cells])

    def _own_lines(self, metrics: Mapping[str, Any]) -> list[str]:
        """The user's figures, whose names may be of any length, as text under the row."""
        lines: list[str] = []
        for name, value in self._own(metrics):
            figure = f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={value}"
            if not lines or len(lines[-1] + _GAP + figure) > _WIDTH:
                lines.append(" " * self._step_width)
            lines[-1] += _GAP + figure
        return lines

    def _own(self, metrics: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        """Each reward, if there are several, and whatever burnish does not log itself."""
        rewards = {
            found[1]: metrics[key] for key in metrics if (found := _OF_A_REWARD.fullmatch(key)) and found[2] == "mean"
        }
        if len(rewards) > 1:
            yield from rewards.items()
        known = {column.key for column in self._telling}
        for key, value in metrics.items():
            if not (
                key in known or any(names.fullmatch(key) for names in (BUILT_IN_METRICS, _ALSO_BUILT_IN, _OF_A_REWARD))
            ):
                yield key, value
