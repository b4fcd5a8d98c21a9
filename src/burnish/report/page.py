"""Collects what the page says about each run, and puts that, the template, its styles and its scripts into one file.

The data travels as gzipped JSON in base64, so no text of a user's is ever read by the HTML parser.
"""

import base64
import gzip
import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import asdict
from importlib.resources import files
from itertools import groupby
from pathlib import Path
from string import Template
from typing import Any

from burnish.errors import InputError
from burnish.report.comparison import TRAIN, ComparedOption, compare, data_reports
from burnish.report.curves import evaluation_curves, evaluations, training_curves
from burnish.report.summary import figures, status_and_notes
from burnish.runtime.files import replacing
from burnish.runtime.records import FOLDER, Json, Record
from burnish.runtime.redaction import without_secrets

_SIGNATURE = b'<meta name="generator" content="burnish report">'
_STYLES = ("uplot/uPlot.min.css", "assets/theme.css", "assets/sections.css")
# One scope, in this order: each script uses only names from those before it.
_OWN_SCRIPTS = ("dom", "numbers", "chart", "setup", "time", "warnings", "summary", "curves", "samples", "main")
_SCRIPTS = ("uplot/uPlot.iife.min.js", *(f"assets/{name}.js" for name in _OWN_SCRIPTS))
_FACTS = ("trainer", "model", "headline", "started", "max_steps", "resumed_at")


def write_report(records: Sequence[Record], output: Path, *, asked_for: bool = True) -> None:
    """Write the page whole or not at all. It may replace an earlier report, or an empty file that was `asked_for`."""
    try:
        if output.exists() and not _is_replaceable(output, asked_for):
            raise InputError(f"{output} exists and is not an earlier report. Give --output another file name.")
        target = output.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        with replacing(target) as partial:
            partial.write_bytes(_render(records).encode())
    except OSError as error:
        raise InputError(f"Cannot write {output}: {error.strerror}. Give --output another place.") from error


def _is_replaceable(path: Path, asked_for: bool) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(256)
    return _SIGNATURE in head or (asked_for and not head)


def _render(records: Sequence[Record]) -> str:
    style = "\n".join(map(_asset, _STYLES))
    script = "\n".join([f"/* uPlot\n\n{_asset('uplot/LICENSE')}*/", *map(_asset, _SCRIPTS)])
    # Samples are most of the bytes, so each run's are unpacked apart, once the curves are on the screen.
    options = compare(records)
    blocks = [_block("runs", describe(records, options)), _block("compared", [asdict(row) for row in options])]
    blocks += [_block(f"samples-{index}", sampled_steps(record)) for index, record in enumerate(records)]
    return Template(_asset("assets/page.html")).substitute(
        style=style, style_hash=_hash(style), script=script, script_hash=_hash(script), data="\n".join(blocks)
    )


def _asset(name: str) -> str:
    return files("burnish.report").joinpath(name).read_text(encoding="utf-8")


def _hash(source: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()


def _block(name: str, value: Any) -> str:
    packed = gzip.compress(
        json.dumps(without_secrets(value), separators=(",", ":"), allow_nan=False).encode(), 6, mtime=0
    )
    return f'<script type="application/gzip" id="{name}">{base64.b64encode(packed).decode()}</script>'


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
