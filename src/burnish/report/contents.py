"""What the page says about each run, as plain JSON. It knows nothing of how that is drawn."""

import json
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

from burnish.errors import InputError
from burnish.records import FOLDER, Record

Curve = tuple[list[int], list[float]]  # steps in order, and the value at each

_DIGITS = 6
_ENDS = 20  # a run's start and end are each this fraction of it, since a single step is noisy
_FACTS = ("trainer", "model", "headline", "status", "started", "max_steps", "resumed_at", "data_summary")


def describe(records: Sequence[Record]) -> list[dict[str, Any]]:
    runs = []
    for record in records:
        try:
            runs.append(_run(record, _name(record, records)))
        except (KeyError, TypeError, AttributeError) as error:
            raise InputError(f"The record in {record.folder} is damaged ({error!r}). Leave that run out.") from error
    return runs


def _run(record: Record, name: str) -> dict[str, Any]:
    curves = _training_curves(record)
    steps = [line["step"] for line in record.steps]
    seconds: dict[str, float] = defaultdict(float)
    for line in record.steps:
        for phase, spent in line["seconds"].items():
            seconds[phase] += spent
    return {fact: record.run.get(fact) for fact in _FACTS} | {
        "name": name,
        "steps": steps,
        # Most metrics have a value at every step, and share the list above.
        "curves": [
            {"metric": metric, "steps": None if at == steps else at, "values": values}
            for metric, (at, values) in curves.items()
        ],
        "evals": [
            {"metric": metric, "split": split, "steps": at, "values": values}
            for (metric, split), (at, values) in _evaluation_curves(record, curves).items()
        ],
        "ends": _ends(curves[record.run["headline"]][1]) if record.run["headline"] in curves else None,
        "tokens": sum(line["metrics"].get("tokens") or 0 for line in record.steps),
        "elapsed": record.steps[-1]["elapsed"] if steps else 0,
        "seconds": list(seconds.items()),
        "warnings": _warnings(record),
        "options": list(_options(record.run)),
    }


def _name(record: Record, records: Sequence[Record]) -> str:
    """Runs of one name are told apart by where their paths part."""
    name = record.run["name"]
    namesakes = [other.folder.resolve() for other in records if other.run.get("name") == name]
    if len(namesakes) == 1:
        return name
    own = record.folder.resolve().relative_to(os.path.commonpath(namesakes)).parts
    return f"{name} ({'/'.join(part for part in own if part not in (name, FOLDER)) or FOLDER})"


def _training_curves(record: Record) -> dict[str, Curve]:
    curves: dict[str, Curve] = defaultdict(lambda: ([], []))
    for line in record.steps:
        seconds = {f"seconds/{phase}": spent for phase, spent in line["seconds"].items()}
        for metric, value in (line["metrics"] | seconds).items():
            _extend(curves, metric, line["step"], value)
    return dict(curves)


def _evaluation_curves(record: Record, training: Mapping[str, Curve]) -> dict[tuple[str, str], Curve]:
    """By metric and split. `eval_math_loss` joins the chart of `loss`, if training has one, as `eval_math`."""
    curves: dict[tuple[str, str], Curve] = defaultdict(lambda: ([], []))
    for line in record.evals:
        splits = ["eval", *(key.removesuffix("_runtime") for key in line["metrics"] if key.endswith("_runtime"))]
        for key, value in line["metrics"].items():
            if split := max((split for split in splits if key.startswith(f"{split}_")), key=len, default=None):
                metric = key.removeprefix(f"{split}_")
                _extend(curves, (metric if metric in training else f"eval/{metric}", split), line["step"], value)
            elif key not in training:  # from the user's own call of `log`
                _extend(curves, (key, ""), line["step"], value)
    return dict(curves)


def _extend(curves: dict[Any, Curve], key: Any, step: int, value: Any) -> None:
    """Of two values at one step, the later stays. What is no number, such as a NaN's null, is not drawn."""
    if isinstance(value, int | float):
        steps, values = curves[key]
        if steps and steps[-1] == step:
            del steps[-1], values[-1]
        steps.append(step)
        values.append(value if isinstance(value, int) else float(f"{value:.{_DIGITS}g}"))


def _ends(values: list[float]) -> dict[str, float]:
    count = max(1, len(values) // _ENDS)
    return {"first": fmean(values[:count]), "last": fmean(values[-count:]), "count": count}


def _warnings(record: Record) -> list[dict[str, Any]]:
    """One for each kind, or each message that has no kind, with every step at which it came."""
    merged: dict[str, dict[str, Any]] = {}
    for warning in record.warnings:
        first = {"kind": warning["kind"], "message": warning["message"], "steps": []}
        merged.setdefault(warning["kind"] or warning["message"], first)["steps"].append(warning["step"])
    return list(merged.values())


def _options(run: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    yield from _flat({"trainer": run["trainer"], "model": run["model"]} | dict(sorted(run["config"].items())))
    for section in ("rewards", "peft", "chosen", "versions"):
        yield from _flat(run.get(section) or {}, f"{section}.")


def _flat(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in values.items():
        if isinstance(value, dict) and value:
            yield from _flat(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False)
