"""The results on a run's card. Each says what it is a measure of, and why it may not compare with another run's."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from burnish.report.comparison import REWARDS, TRAIN, data_reports, spell_rewards
from burnish.report.curves import Curve
from burnish.runtime.records import Json

_ENDS = 20  # a run's start and end are each this fraction of it, since a single step is noisy
_GIVEN_BACK = 0.5  # a training curve shows its best if it has since lost this share of what it had gained


@dataclass
class Figure:
    name: str
    values: list[float | None]  # the first and the last, or the only one. None was not finite
    basis: list[str]
    best: tuple[float, str] | None = None  # and where, if the last value is worse
    caveats: list[str] = field(default_factory=list)


def figures(
    run: Json, training: Mapping[str, Curve], evals: Sequence[Curve], differing: Collection[str]
) -> list[Figure]:
    """The headline metric in training and in each evaluation, and the metric that chooses the best model."""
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


def _of_training(curve: Curve, sign: int) -> Figure:
    """`sign` is 1 if more is better, and otherwise -1."""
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
        if sign * (means[start] - last) > _GIVEN_BACK * sign * (means[start] - first) > 0:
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
    """The dataset that an evaluation was made on, if it is one of the trainer's own."""
    name = curve.key.removesuffix(curve.metric.removeprefix("eval/")).removeprefix("eval").strip("_")
    return f"eval_dataset[{name!r}]" if name else "eval_dataset"


def _is_reward(curve: Curve) -> bool:
    return "reward" in curve.metric or "scores" in curve.metric


def _mean(values: Sequence[float | None]) -> float | None:
    finite = [value for value in values if value is not None]
    return sum(value / len(finite) for value in finite) if finite else None


def _span(steps: Sequence[int]) -> str:
    return f"{steps[0]:,}" if len(steps) == 1 else f"{steps[0]:,}\N{EN DASH}{steps[-1]:,}"
