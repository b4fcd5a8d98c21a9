"""Builds the card that sums up a run: its main results, how it ended, and what to know before trusting it."""

import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal

from burnish.report.comparison import REWARDS, TRAIN, data_reports, spell_rewards
from burnish.report.curves import Curve
from burnish.runtime.records import Json, Record

_ENDS = 20  # a run's start and end are each this fraction of it, since a single step is noisy
_REGRESSION = 0.5  # a training curve shows its best if it has since lost this share of what it had gained
_MOST_SPANS = 4
_CHANGED = "Changed since the checkpoint: "


@dataclass
class Figure:
    """One result, with what it is a measure of, and why it may not compare with another run's."""

    name: str
    values: list[float | None]  # the first and the last, or the only one. None was not finite
    basis: list[str]
    best: tuple[float, str] | None = None  # and where, if the last value is worse
    caveats: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Note:
    tone: Literal["bad", "caution", "plain"]
    text: str


def figures(
    run: Json, training: Mapping[str, Curve], evals: Sequence[Curve], differing: Collection[str]
) -> list[Figure]:
    """Return the headline metric in training and in each evaluation, and the metric that chooses the best model."""
    headline, config = run["headline"], run["config"]
    chooser = "eval_" + str(config.get("metric_for_best_model")).removeprefix("eval_")
    is_nan = {curve.split for curve in [*training.values(), *evals] if curve.metric == "loss" and curve.ends_in_nan}
    shown = []
    for curve in [*training.values(), *evals]:
        if curve.metric != headline and curve.key != chooser:
            continue
        asked = config.get("greater_is_better") if curve.key == chooser else None
        sign = 1 if (not curve.key.endswith("loss") if asked is None else asked) else -1
        figure = _of_evaluation(curve, sign) if curve.split else _of_training(curve, sign)
        title = _title(curve) if curve.split else TRAIN
        if _is_reward(curve) and run.get("rewards") and not curve.split:
            figure.basis.append(f"by {spell_rewards(run['rewards'])}")
        if curve.split in is_nan and not curve.ends_in_nan:
            figure.caveats.append("measured while the loss was NaN")
        figure.caveats += _incomparable(curve, title, differing)
        if curve.split and (report := data_reports(run).get(title)) and report["num_kept"] < report["num_rows"]:
            figure.caveats.append(f"on {report['num_kept']:,} of {report['num_rows']:,} rows")
        shown.append(figure)
    return shown


def status_and_notes(record: Record, training: Mapping[str, Curve], evals: Sequence[Curve]) -> tuple[Note, list[Note]]:
    """Return the run's status, and the notes on its card."""
    run, last = record.run, record.steps[-1]["step"] if record.steps else 0
    faults = list(_nonfinite(run["headline"], training, evals))
    is_ruined = any(note.tone == "bad" for note in faults)
    name = "running or killed" if run["status"] == "running" else run["status"]
    if name == "finished" and last < run["max_steps"]:
        name = "finished early"
    if name == "failed" or is_ruined:
        status = Note("bad", name if name == "failed" else f"{name}, with NaN")
    else:
        status = Note("plain" if name == "finished" and not faults else "caution", name)
    return status, [*_ending(record, last), *faults, *_history(record, last)]


def _of_training(curve: Curve, sign: int) -> Figure:
    """Compare the mean of a curve's start with that of its end. `sign` is 1 if more is better, and otherwise -1."""
    steps, values = curve.steps, curve.values
    size = max(1, len(values) // _ENDS)
    first = _mean(values[:size])
    last = None if curve.ends_in_nan else _mean(values[-size:])
    if len(values) == 1:
        return Figure(curve.name, [last], [f"mean of step {steps[0]:,}"])
    ends = f"{_span(steps[:size])} and {_span(steps[-size:])}"
    figure = Figure(curve.name, [first, last], [f"mean of {size:,} step{'s' * (size > 1)}, at {ends}"])
    starts = range(0, len(values) - size, size)
    means = {start: mean for start in starts if (mean := _mean(values[start : start + size])) is not None}
    if first is not None and last is not None and means:
        start = max(means, key=lambda start: sign * means[start])
        if sign * (means[start] - last) > _REGRESSION * sign * (means[start] - first) > 0:
            figure.best = means[start], f"step{'s' * (size > 1)} {_span(steps[start : start + size])}"
    return figure


def _of_evaluation(curve: Curve, sign: int) -> Figure:
    steps, values = curve.steps, curve.values
    if len(values) == 1:
        return Figure(curve.name, values, [] if curve.is_after_training else [f"at step {steps[0]:,}"])
    figure = Figure(curve.name, [values[0], values[-1]], [f"at steps {steps[0]:,} and {steps[-1]:,}"])
    if finite := {step: value for step, value in zip(steps, values, strict=True) if value is not None}:
        step = max(finite, key=lambda step: sign * finite[step])
        if finite[step] != values[-1]:
            figure.best = finite[step], f"step {step:,}"
    return figure


def _incomparable(curve: Curve, dataset: str, differing: Collection[str]) -> list[str]:
    reasons = {
        "data": dataset in differing,
        "reward functions": _is_reward(curve) and REWARDS in differing,
        "loss functions": curve.key.endswith("loss") and not {"trainer", "loss_type", "beta"}.isdisjoint(differing),
    }
    found = [reason for reason, holds in reasons.items() if holds]
    return [f"runs have different {' and '.join(found)}"] if found else []


def _title(curve: Curve) -> str:
    """Name the dataset that an evaluation was made on, if it is one of the trainer's own."""
    name = curve.key.removesuffix(curve.metric.removeprefix("eval/")).removeprefix("eval").strip("_")
    return f"eval_dataset[{name!r}]" if name else "eval_dataset"


def _is_reward(curve: Curve) -> bool:
    return "reward" in curve.metric or "scores" in curve.metric


def _mean(values: Sequence[float | None]) -> float | None:
    finite = [value for value in values if value is not None]
    return sum(value / len(finite) for value in finite) if finite else None


def _span(steps: Sequence[int]) -> str:
    return f"{steps[0]:,}" if len(steps) == 1 else f"{steps[0]:,}\N{EN DASH}{steps[-1]:,}"


def _ending(record: Record, last: int) -> Iterator[Note]:
    run = record.run
    when = f"after step {last:,}" if last else "before its first step"
    if run["status"] == "failed":
        yield Note("bad", f"Failed {when}. {run.get('error') or 'The record does not say why.'}")
    elif run["status"] == "stopped":
        yield Note("caution", f"Stopped {when}. {run.get('error') or ''}".strip())
    elif run["status"] == "running":
        # A process that is killed cannot say so, and a record can be copied while its run goes on.
        if record.steps and (written := record.steps[-1].get("time")):
            silence = _spell_seconds(time.time() - written)
            yield Note("caution", f"Its last step, {last:,}, was recorded {silence} before this page was made.")
    elif last < run["max_steps"]:
        yield Note("caution", f"Its record ends {when} of {run['max_steps']:,}, as when a callback stops a run.")
    if run["status"] == "finished" and run["config"].get("load_best_model_at_end"):
        yield Note("plain", "load_best_model_at_end is set, so the model is the best checkpoint and not the last step.")


def _nonfinite(headline: str, training: Mapping[str, Curve], evals: Sequence[Curve]) -> Iterator[Note]:
    """Yield a note for each main curve that has NaN. It is bad if that lasts to the end."""
    for curve in [*training.values(), *evals]:
        if curve.nonfinite and curve.metric in (headline, "loss", "grad_norm"):
            where = _where(curve)
            if curve.metric == "grad_norm":
                skipped = f"{len(curve.nonfinite):,} of {len(curve.steps):,} steps"
                text = f"{skipped} were skipped and changed no weight: the gradient was not finite {where}."
            else:
                text = f"{curve.name} is NaN or infinite {where}."
            yield Note("bad" if curve.ends_in_nan else "caution", text)


def _history(record: Record, last: int) -> Iterator[Note]:
    steps = {line["step"] for line in record.steps}
    if steps and min(steps) > 1:
        yield Note("caution", f"The record starts at step {min(steps):,}, so its first values are not the run's.")
    if steps and (missing := last - min(steps) + 1 - len(steps)):
        yield Note("caution", f"The record has gaps: it lacks {missing:,} of its steps.")
    if len(steps) < len(record.steps):
        yield Note("bad", "Steps are recorded twice, so two runs wrote to this folder at once. The curves mix both.")
    for warning in record.warnings:
        if warning["message"].startswith(_CHANGED):
            changes = warning["message"].removeprefix(_CHANGED)
            yield Note("caution", f"Changed on resuming at step {warning['step']:,}: {changes}")


def _where(curve: Curve) -> str:
    """Say where a curve is not finite, as in "at steps 3, 7 to 9, and from step 20 on"."""
    points = zip(curve.steps, curve.values, strict=True)
    spans = [[step for step, _ in run] for is_nan, run in groupby(points, lambda point: point[1] is None) if is_nan]
    ending = [f"from step {spans.pop()[0]:,} on"] if curve.ends_in_nan else []
    named = [f"{span[0]:,}" + (f" to {span[-1]:,}" if len(span) > 1 else "") for span in spans[:_MOST_SPANS]]
    named += ["..."] if len(spans) > _MOST_SPANS else []
    earlier = [f"at step{'s' * (sum(map(len, spans)) > 1)} {', '.join(named)}"] if spans else []
    return ", and ".join(earlier + ending)


def _spell_seconds(seconds: float) -> str:
    for unit, size in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.0f} {unit}"
    return "under 2 minutes"
