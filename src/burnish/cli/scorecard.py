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
_FEWEST_CALLS = 8  # that show tools to be broken. A few may all have had bad arguments


class Scorecard:
    """Accumulates rewards, with prompts counting equally. NaN is left out of the means, and does not pass."""

    def __init__(self, names: Sequence[str], weights: np.ndarray, num_generations: int, threshold: float) -> None:
        self._names, self._weights, self._size, self._threshold = names, weights, num_generations, threshold
        self._means: list[list[float]] = [[] for _ in range(1 + len(names))]  # of prompts; the weighted sum's first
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


def table(summary: Mapping[str, Any]) -> list[str]:
    """Return the lines that show a `Scorecard.summary`."""
    num_prompts, n = summary["num_prompts"], summary["num_generations"]
    estimates = [("reward", summary["reward"])]
    for name, weight in summary["reward_weights"].items():
        estimates.append((f"  {name}" + ("" if weight == 1 else f" (weight {weight:g})"), summary["rewards"][name]))
    estimates += [(f"pass@{k}", found) for k, found in summary["pass_at"].items()]
    rows = [("", "mean", "95% interval")]
    for label, found in estimates:
        interval = "{:.3f} to {:.3f}".format(*found["interval"]) if found["interval"] else "-"
        note = "" if found["num_prompts"] == num_prompts else f"  (on {found['num_prompts']:,} of the prompts)"
        rows.append((label, "-" if found["mean"] is None else f"{found['mean']:.3f}", interval + note))
    rows += [("cut off", f"{summary['cut_off']:.1%}", ""), ("tokens", f"{summary['mean_length']:.1f}", "")]
    rows += [(name, f"{value:.3f}", "") for name, value in summary["metrics"].items() if value]
    left, right = (max(len(row[column]) for row in rows) for column in (0, 1))
    lines = [f"{label:<{left}}  {mean:>{right}}  {interval}".rstrip() for label, mean, interval in rows]
    notes = [f"A sample passes with a reward of {summary['pass_threshold']:g} or more (--pass_threshold)."]
    if any(found["mean"] is not None and not found["interval"] for _, found in estimates):
        notes.append("There is no interval where every prompt scored the same.")
    if idle := [name for name, found in summary["rewards"].items() if found["mean"] is None]:
        notes.append(f"{', '.join(idle)} returned None for every sample. Check that the rewards suit these rows.")
    if unscored := summary["num_unscored"]:
        notes.append(f"No function scored {unscored:,} of the samples. They are in no mean, and do not pass.")
    return [f"Prompts: {num_prompts:,}. Samples of each: {n}.", "", *lines, "", *notes]


def _t_quantile(freedom: int) -> float:
    """Find where Student's t has 2.5% left above it, by summing its density. That is 12.71 at most."""
    edges, step = np.linspace(0, 13, 13_001, retstep=True)
    scale = math.exp(math.lgamma((freedom + 1) / 2) - math.lgamma(freedom / 2)) / math.sqrt(freedom * math.pi)
    density = scale * (1 + (edges[1:] - step / 2) ** 2 / freedom) ** (-(freedom + 1) / 2)
    return float(np.interp(0.475, np.cumsum(density) * step, edges[1:]))


def _weighted_mean(pairs: list[tuple[float, int]]) -> float | None:
    mean = sum(value * weight for value, weight in pairs) / sum(weight for _, weight in pairs)
    return mean if math.isfinite(mean) else None
