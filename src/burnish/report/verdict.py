"""How a run ended, and what a reader must know before trusting its numbers."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal

from burnish.report.curves import Curve
from burnish.runtime.records import Record

_MOST_SPANS = 4
_CHANGED = "Changed since the checkpoint: "


@dataclass(frozen=True)
class Note:
    tone: Literal["bad", "caution", "plain"]
    text: str


def verdict(record: Record, training: Mapping[str, Curve], evals: Sequence[Curve]) -> tuple[Note, list[Note]]:
    """The run's status, and the notes on its card."""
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
    """A fault is bad if it lasts to the end."""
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
    """Such as "at steps 3, 7 to 9, and from step 20 on"."""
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
