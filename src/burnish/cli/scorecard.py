"""Computes and prints the statistics of `burnish eval`, from a few numbers for each prompt."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from burnish.errors import InputError
from burnish.sequence import Episode

FORMAT_VERSION = 1
_SLACK = 1e-9  # weights of 0.7, 0.2 and 0.1 add up to less than 1
_Row = tuple[str, str, str]  # of a table: a label, a mean and its interval
_FEWEST_CALLS = 8  # that show tools to be broken. A few may all have had bad arguments


class Scorecard:
    """Accumulates rewards, with prompts counting equally. NaN is left out of the means, and does not pass."""

    def __init__(self, names: Sequence[str], weights: np.ndarray, num_generations: int, threshold: float) -> None:
        self._names, self._weights, self._size, self._threshold = names, weights, num_generations, threshold
        self._means: list[list[float]] = [[] for _ in range(1 + len(names))]  # of prompts; the weighted sum's first
        self.prompt_rewards: list[float] = []  # the weighted means of all prompts, with NaN for the unscored
        self._passes: Counter[int] = Counter()  # prompts, by how many of their samples passed
        self._counts: Counter[str] = Counter()
        self._endings: Counter[str] = Counter()
        self._metrics: dict[str, list[tuple[float, int]]] = defaultdict(list)

    def total(self, episode: Episode) -> float:
        return math.nan if np.isnan(episode.rewards).all() else float(np.nansum(episode.rewards * self._weights))

    def add(self, groups: list[list[Episode]], metrics: Mapping[str, float]) -> None:
        """Take in a batch, with what its tools and reward functions measured."""
        for group in groups:
            totals = np.array([self.total(episode) for episode in group])
            for means, values in zip(self._means, [totals, *np.array([e.rewards for e in group]).T], strict=True):
                if not np.isnan(values).all():
                    means.append(float(np.nanmean(values)))
            self.prompt_rewards.append(math.nan if np.isnan(totals).all() else self._means[0][-1])
            if not np.isnan(totals).all():
                self._passes[int((totals >= self._threshold - _SLACK).sum())] += 1
            self._endings.update(episode.ending for episode in group)
            self._counts.update(
                prompts=1,
                unscored=int(np.isnan(totals).sum()),
                cut_off=sum(episode.finish_reason == "length" for episode in group),
                tokens=sum(len(episode.sequence.at) for episode in group),
            )
        num_calls = metrics.get("tools/call_frequency", 0) * sum(map(len, groups))
        for name in ("failure", "exception", "timeout"):
            self._counts[name] += round(num_calls * metrics.get(f"tools/{name}_frequency", 0))
        self._counts["calls"] += round(num_calls)
        for name, value in metrics.items():
            if not name.startswith(("completions/", "episodes/ended_by_")):  # counted exactly above
                self._metrics[name].append((value, len(groups)))

    def check(self) -> None:
        """Refuse figures that say nothing about the model."""
        counts = self._counts
        num_samples, broken = counts["prompts"] * self._size, counts["exception"] + counts["timeout"]
        if counts["unscored"] == num_samples:
            raise InputError(
                f"None of the {num_samples:,} samples was scored: {', '.join(self._names)} returned None for each. "
                "Check that the rewards suit these rows."
            )
        if counts["failure"] == counts["calls"] and broken >= min(_FEWEST_CALLS, num_samples):
            raise InputError(
                f"All {broken:,} calls that reached a tool raised or timed out, so the scores would say nothing about "
                "the model. Mend the tools, or raise --tool_timeout."
            )

    def summary(self) -> dict[str, Any]:
        n, counts = self._size, self._counts
        num_samples = counts["prompts"] * n
        ks = sorted({n, *(2**power for power in range(n.bit_length()))}) if self._passes else []
        return {
            "format_version": FORMAT_VERSION,
            "num_prompts": counts["prompts"],
            "num_generations": n,
            "num_unscored": counts["unscored"],
            "reward": estimate(self._means[0]),
            "rewards": {name: estimate(means) for name, means in zip(self._names, self._means[1:], strict=True)},
            "reward_weights": dict(zip(self._names, self._weights.tolist(), strict=True)),
            "pass_threshold": self._threshold,
            "pass_at": {str(k): self._pass_at(k) for k in ks},
            "cut_off": counts["cut_off"] / num_samples,
            "mean_length": counts["tokens"] / num_samples,
            "endings": dict(self._endings),
            "metrics": {name: _weighted_mean(pairs) for name, pairs in self._metrics.items()},
        }

    def _pass_at(self, k: int) -> dict[str, Any]:
        """Estimate the chance that k of a prompt's n samples are not all failures (Chen et al. 2021, eq. 1)."""
        n = self._size
        chances = {passed: 1 - math.comb(n - passed, k) / math.comb(n, k) for passed in self._passes}
        return estimate([chances[passed] for passed in self._passes.elements()], bounds=(0, 1))


def estimate(values: Sequence[float], bounds: tuple[float, float] = (-math.inf, math.inf)) -> dict[str, Any]:
    """Return the mean of one value for each prompt, with Student's 95% interval.

    Samples of one prompt are correlated, so the prompt is the unit. Equal values show no spread to build one from.
    """
    mean, interval = float(np.mean(values)) if values else None, None
    if mean is not None and max(values) - min(values) > _SLACK:
        margin = _t_quantile(len(values) - 1) * np.std(values, ddof=1) / math.sqrt(len(values))
        interval = np.clip([mean - margin, mean + margin], *bounds).tolist()
    return {"mean": mean, "interval": interval, "num_prompts": len(values)}


def change(values: np.ndarray, of_base: np.ndarray) -> dict[str, Any]:
    """Estimate the gain over the base, row by row. That is more exact than a comparison of the two intervals."""
    differences = values - of_base
    return estimate(differences[~np.isnan(differences)].tolist())


def table(summary: Mapping[str, Any]) -> list[str]:
    """Return the lines that show a summary of rewards or of the loss, with its "base" beside it if it has one."""
    is_loss, base = "loss" in summary, summary.get("base")
    rows_of, notes = (_loss_rows, []) if is_loss else (_reward_rows, _reward_notes(summary))
    rows = [("", "mean", "base", "95% interval")]
    of_base = {label: mean for label, mean, _ in rows_of(base)} if base else {}
    rows += [(label, mean, of_base.get(label, "-"), interval) for label, mean, interval in rows_of(summary)]
    # Episodes have many counts, most of which are 0.
    idle = {
        name
        for name in summary.get("metrics", ())
        if not any(side["metrics"].get(name) for side in (summary, base or summary))
    }
    rows = [row for row in rows if row[0] not in idle]
    widths = [max(len(row[column]) for row in rows) for column in range(4)]
    lines = [
        f"{label:<{widths[0]}}  {mean:>{widths[1]}}  {interval:<{widths[3]}}  {other if base else '':>{widths[2]}}"
        for label, mean, other, interval in rows
    ]
    if base:
        notes = [f"The base is {base['model']}.", *_change_notes("loss" if is_loss else "reward", summary), *notes]
    if is_loss:
        title = f"Rows: {summary['num_rows']:,}. Tokens scored: {summary['num_tokens']:,}."
    else:
        title = f"Prompts: {summary['num_prompts']:,}. Samples of each: {summary['num_generations']}."
    return [title, "", *map(str.rstrip, lines), *([""] if notes else []), *notes]


def _loss_rows(summary: Mapping[str, Any]) -> list[_Row]:
    loss = summary["loss"]
    with np.errstate(over="ignore"):
        perplexity = {"mean": np.exp(loss["mean"]), "interval": loss["interval"] and np.exp(loss["interval"]).tolist()}
    return [_row("loss", loss), _row("perplexity", perplexity), _row("token accuracy", summary["mean_token_accuracy"])]


def _reward_rows(summary: Mapping[str, Any]) -> list[_Row]:
    rows = [
        _row(
            label,
            found,
            "" if found["num_prompts"] == summary["num_prompts"] else f"  (on {found['num_prompts']:,} of the prompts)",
        )
        for label, found in _reward_estimates(summary)
    ]
    rows += [("cut off", f"{summary['cut_off']:.1%}", ""), ("tokens", f"{summary['mean_length']:.1f}", "")]
    return rows + [(name, f"{value:.3f}", "") for name, value in summary["metrics"].items() if value is not None]


def _reward_estimates(summary: Mapping[str, Any]) -> list[tuple[str, Mapping[str, Any]]]:
    estimates = [("reward", summary["reward"])]
    for name, weight in summary["reward_weights"].items():
        estimates.append((f"  {name}" + ("" if weight == 1 else f" (weight {weight:g})"), summary["rewards"][name]))
    return estimates + [(f"pass@{k}", found) for k, found in summary["pass_at"].items()]


def _row(label: str, found: Mapping[str, Any], note: str = "") -> _Row:
    interval = "{:.3f} to {:.3f}".format(*found["interval"]) if found["interval"] else "-"
    return label, "-" if found["mean"] is None else f"{found['mean']:.3f}", interval + note


def _change_notes(name: str, summary: Mapping[str, Any]) -> list[str]:
    if (found := summary["change"])["mean"] is None:
        return []
    interval = " (95% interval: {:+.3f} to {:+.3f})".format(*found["interval"]) if found["interval"] else ""
    return [f"The {name} differs from the base's by {found['mean']:+.3f}{interval}."]


def _reward_notes(summary: Mapping[str, Any]) -> list[str]:
    notes = [f"A sample passes with a reward of {summary['pass_threshold']:g} or more (--pass_threshold)."]
    if any(found["mean"] is not None and not found["interval"] for _, found in _reward_estimates(summary)):
        notes.append("There is no interval where every prompt scored the same.")
    if idle := [name for name, found in summary["rewards"].items() if found["mean"] is None]:
        notes.append(f"{', '.join(idle)} returned None for every sample. Check that the rewards suit these rows.")
    if unscored := summary["num_unscored"]:
        notes.append(f"No function scored {unscored:,} of the samples. They are in no mean, and do not pass.")
    return notes


def _t_quantile(freedom: int) -> float:
    """Find where Student's t has 2.5% left above it, by summing its density. That is 12.71 at most."""
    edges, step = np.linspace(0, 13, 13_001, retstep=True)
    scale = math.exp(math.lgamma((freedom + 1) / 2) - math.lgamma(freedom / 2)) / math.sqrt(freedom * math.pi)
    density = scale * (1 + (edges[1:] - step / 2) ** 2 / freedom) ** (-(freedom + 1) / 2)
    return float(np.interp(0.475, np.cumsum(density) * step, edges[1:]))


def _weighted_mean(pairs: list[tuple[float, int]]) -> float | None:
    mean = sum(value * weight for value, weight in pairs) / sum(weight for _, weight in pairs)
    return mean if math.isfinite(mean) else None
