"""Turns a record's metrics into curves. A value that was not finite stays in its curve, as None."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from burnish.runtime.records import Json, Record

_DIGITS = 6
_AFTER_TRAINING = " after training"
_TIMINGS = ("_runtime", "_per_second")


@dataclass
class Curve:
    metric: str  # the chart that it is drawn on
    split: str = ""  # what the page calls an evaluation, such as "eval_math"
    key: str = ""  # what the log calls the metric, such as "eval_math_loss"
    steps: list[int] = field(default_factory=list)
    values: list[float | None] = field(default_factory=list)

    @property
    def nonfinite(self) -> list[int]:
        return [step for step, value in zip(self.steps, self.values, strict=True) if value is None]

    @property
    def ends_in_nan(self) -> bool:
        return self.values[-1] is None

    @property
    def is_after_training(self) -> bool:
        return self.split.endswith(_AFTER_TRAINING)

    @property
    def name(self) -> str:
        return self.key + _AFTER_TRAINING * self.is_after_training

    def add(self, step: int, value: float | None) -> None:
        """Append a value, replacing any earlier one at the same step."""
        if self.steps and self.steps[-1] == step:
            del self.steps[-1], self.values[-1]
        self.steps.append(step)
        self.values.append(float(f"{value:.{_DIGITS}g}") if isinstance(value, float) else value)


def training_curves(record: Record) -> dict[str, Curve]:
    curves: dict[str, Curve] = {}
    for line in record.steps:
        # A method logs no reward for a batch that no function scored, just as for a step that samples no batch.
        unscored = {record.run["headline"]: None} if record.run.get("rewards") and "groups" in line["metrics"] else {}
        seconds = {f"seconds/{phase}": spent for phase, spent in line["seconds"].items()}
        for metric, value in (unscored | line["metrics"] | seconds).items():
            if metric not in curves:
                curves[metric] = Curve(metric, key=metric)
            curves[metric].add(line["step"], value)
    return curves


def evaluation_curves(record: Record, training: Iterable[str]) -> list[Curve]:
    """Return the evaluations' curves. `eval_math_loss` joins training's chart of `loss`, if any, as `eval_math`."""
    curves: dict[tuple[str, str], Curve] = {}
    charts, logged = {*training, record.run["headline"]}, set[str]()
    for line in evaluations(record):
        splits = ["eval", *(key.removesuffix("_runtime") for key in line["metrics"] if key.endswith("_runtime"))]
        unscored = {key: None for split in splits[1:] if (key := f"{split}_{record.run['headline']}") in logged}
        logged.update(line["metrics"])
        for key, value in (unscored | line["metrics"]).items():
            if split := max((split for split in splits if key.startswith(f"{split}_")), key=len, default=""):
                metric = key.removeprefix(f"{split}_")
                metric = metric if metric in charts else f"eval/{metric}"
                split += _AFTER_TRAINING * line["after_training"]
            elif (metric := key) in charts:  # any other is from the user's own call of `log`
                continue
            curves.setdefault((metric, split), Curve(metric, split, key)).add(line["step"], value)
    return list(curves.values())


def evaluations(record: Record) -> Iterator[Json]:
    """Yield each evaluation with its `after_training`, leaving out those that only repeat an earlier result.

    One after training may have scored the best checkpoint or other rows, so it must not pass for the last step's. Where
    a record does not mark it, it is the second of its kind at the last step.
    """
    results: dict[tuple[object, ...], list[Json]] = {}
    last = record.steps[-1]["step"] if record.steps else None
    for line in record.evals:
        result = {key: value for key, value in line["metrics"].items() if not key.endswith(_TIMINGS)}
        earlier = results.setdefault((line["step"], *result), [])
        if result not in earlier:
            yield line | {"after_training": bool(line.get("after_training", earlier and line["step"] == last))}
        earlier.append(result)
