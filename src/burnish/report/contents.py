"""Collects what the page says about each run, as plain JSON for its scripts to draw."""

import os
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import asdict
from itertools import groupby

from burnish.report.comparison import TRAIN, ComparedOption, data_reports
from burnish.report.curves import evaluation_curves, evaluations, training_curves
from burnish.report.summary import figures, status_and_notes
from burnish.runtime.records import FOLDER, Json, Record

_FACTS = ("trainer", "model", "headline", "started", "max_steps", "resumed_at")


def describe(records: Sequence[Record], options: Sequence[ComparedOption]) -> list[Json]:
    differing = {option.name for option in options if option.conflicts}
    return [{"name": _name(record, records)} | _run(record, differing) for record in records]


def sampled_steps(record: Record) -> list[Json]:
    """Return each step that has samples, with the rewards of the whole step."""
    metrics = {line["step"]: line["metrics"] for line in record.steps}
    steps = []
    for step, lines in groupby(record.samples, lambda line: line["step"]):
        samples, whole = list(lines), metrics.get(step, {})
        facts = {"of": samples[0].get("of") or whole.get("groups"), "skipped": whole.get("grad_norm", 0) is None}
        steps.append({"step": step, "samples": samples, **facts} | {k: whole.get(k) for k in ("reward", "best_reward")})
    return steps


def _run(record: Record, differing: Collection[str]) -> Json:
    curves = training_curves(record)
    evals = evaluation_curves(record, curves)
    status, notes = status_and_notes(record, curves, evals)
    steps = list(dict.fromkeys(line["step"] for line in record.steps))
    return {fact: record.run[fact] for fact in _FACTS} | {
        "status": asdict(status),
        "notes": list(map(asdict, notes)),
        "figures": list(map(asdict, figures(record.run, curves, evals, differing))),
        "steps": steps,
        # Most metrics have a value at every step, and share the list above.
        "curves": [vars(curve) | {"steps": None if curve.steps == steps else curve.steps} for curve in curves.values()],
        "evals": list(map(vars, evals)),
        "tokens": sum(line["metrics"].get("tokens") or 0 for line in record.steps),
        "seconds": list(_seconds(record).items()),
        "warnings": _warnings(record),
        "datasets": _datasets(record.run),
    }


def _name(record: Record, records: Sequence[Record]) -> str:
    """Name a run. Runs of one name are told apart by where their paths differ."""
    name: str = record.run["name"]
    namesakes = [other.folder.resolve() for other in records if other.run["name"] == name]
    if len(namesakes) == 1:
        return name
    own = record.folder.resolve().relative_to(os.path.commonpath(namesakes)).parts
    return f"{name} ({'/'.join(part for part in own if part not in (name, FOLDER)) or FOLDER})"


def _seconds(record: Record) -> dict[str, float]:
    """Total the time by phase. A step counts the evaluation before it, so those after the last step are added."""
    seconds: dict[str, float] = defaultdict(float)
    for line in record.steps:
        for phase, spent in line["seconds"].items():
            seconds[phase] += spent
    for line in evaluations(record):
        if record.steps and line["step"] == record.steps[-1]["step"] and not line["after_training"]:
            seconds["evaluation"] += sum(s or 0 for key, s in line["metrics"].items() if key.endswith("_runtime"))
    return {phase: spent for phase, spent in seconds.items() if spent > 0}


def _warnings(record: Record) -> list[Json]:
    """Merge the warnings by kind, or by message if they have none, with every step at which each came."""
    merged: dict[str, Json] = {}
    for warning in record.warnings:
        first = {"kind": warning["kind"], "message": warning["message"], "steps": []}
        merged.setdefault(warning["kind"] or warning["message"], first)["steps"].append(warning["step"])
    return list(merged.values())


def _datasets(run: Json) -> list[Json]:
    """Return each set's title, name and report. A record without `datasets` has only an evaluation set's counts."""
    described = run.get("datasets") or {}
    summaries = {TRAIN: run.get("data_summary")}
    summaries |= {title: _summary(report) for title, report in data_reports(run).items() if title != TRAIN}
    return [{"title": title, "summary": summary} | described.get(title, {}) for title, summary in summaries.items()]


def _summary(report: Json) -> str:
    lines = [f"Kept {report['num_kept']:,} of {report['num_rows']:,} rows."]
    for finding, number in report["counts"].items():
        rows = report["first_rows"].get(finding, [])
        lines.append(f"  {number:,} {finding.replace('_', ' ')}: {', '.join(rows + ['...'] * (number > len(rows)))}")
    return "\n".join([*lines, f"  Tokens: {report['num_tokens']:,}"])
