"""Sets the options of runs side by side, and finds which of them differ. Data and rewards count as options."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

from burnish.runtime.records import Json, Record
from burnish.runtime.redaction import redacted

TRAIN, REWARDS = "train_dataset", "reward_funcs"

_LABELS = ("output_dir", "run_name", "logging_dir")  # they name a run, and so differ between any two
# Options that start so seldom explain a difference between two runs, and come after the others.
_MINOR = """logging_ log_ save_ eval_ do_ per_device_eval_ load_best metric_for_best greater_is_better hub_ push_to_hub
    report_to resume_from disable_tqdm chat_template chosen. versions."""


@dataclass(frozen=True)
class ComparedOption:
    name: str
    values: list[str | None]  # None for a run that has no such option, or whose record does not say
    differs: bool
    conflicts: bool  # whether it differs even between the runs that have it


@dataclass(frozen=True)
class _Value:
    text: str
    digests: tuple[str, ...] = ()  # two values that share one are the same
    outline: str | None = None  # what is compared where either value has no digest, if not the text

    def differs_from(self, other: "_Value") -> bool:
        if self.digests and other.digests:
            return set(self.digests).isdisjoint(other.digests)
        return (self.outline or self.text) != (other.outline or other.text)


def compare(records: Sequence[Record]) -> list[ComparedOption]:
    """Return every option of any run, with those most likely to explain a difference first."""
    runs = [_sections(record.run) for record in records]
    options = []
    for section in ("model", "data", "rewards", "given", "config", "peft", "chosen", "versions"):
        for name in dict.fromkeys(name for run in runs for name in run.get(section, ())):
            # A run that lacks a whole section has no say in it: a run with an adapter differs by one option, not 30.
            known = [run[section].get(name) for run in runs if section in run]
            values = [run.get(section, {}).get(name) for run in runs]
            conflicts = name not in _LABELS and any(a and b and a.differs_from(b) for a, b in combinations(known, 2))
            options.append(ComparedOption(name, _texts(values), conflicts or None in known, conflicts))
    minor = tuple(_MINOR.split())
    return sorted(options, key=lambda option: (option.name.startswith(minor), option.differs > option.conflicts))


def spell_rewards(weights: Mapping[str, float]) -> str:
    return " + ".join(name if weight == 1 else f"{weight:g} * {name}" for name, weight in weights.items())


def data_reports(run: Json) -> Json:
    """Return the counts of each dataset, by its title."""
    return ({TRAIN: run["data"]} if run.get("data") else {}) | (run.get("eval_data") or {})


def _texts(values: list[_Value | None]) -> list[str | None]:
    """Spell the values. Those that read the same but differ get the start of a digest."""
    pairs = combinations(filter(None, values), 2)
    unclear = {one.text for one, other in pairs if one.text == other.text and one.differs_from(other)}

    def text(value: _Value) -> str:
        return f"{value.text} #{value.digests[0][:6]}" if value.text in unclear and value.digests else value.text

    return [text(value) if value else None for value in values]


def _sections(run: Json) -> dict[str, dict[str, _Value]]:
    config, peft = _sorted(redacted(run["config"])), _sorted(run.get("peft") or {})
    adapter = peft.get("peft_type", "an adapter") if peft else None
    sections = {
        "model": dict(_flat({"trainer": run["trainer"], "model": run["model"], "peft": adapter})),
        "data": {title: _dataset(run, title, report) for title, report in data_reports(run).items()},
        "given": dict(_flat(run.get("given") or {})),
        "peft": dict(_flat(peft, "peft.")),
        **{name: dict(_flat(run.get(name) or {}, f"{name}.")) for name in ("chosen", "versions")},
    }
    if weights := run.get("rewards"):
        config.pop("reward_weights", None)
        sources, text = run.get("reward_digests") or {}, spell_rewards(_sorted(weights))
        sections["rewards"] = {REWARDS: _Value(text, (_joined(sources, text),) if sources else ())}
    return {name: section for name, section in sections.items() if section} | {"config": dict(_flat(config))}


def _sorted(values: Mapping[str, Any]) -> Json:
    return dict(sorted(values.items()))


def _joined(sources: Mapping[str, str], text: str) -> str:
    return hashlib.sha256(ascii((sorted(sources.items()), text)).encode()).hexdigest()


def _dataset(run: Json, title: str, report: Json) -> _Value:
    described = (run.get("datasets") or {}).get(title, {})
    rows = f"{report['num_rows']:,} row{'s' * (report['num_rows'] != 1)}"
    outline = f"{rows}, {report['num_tokens']:,} tokens"
    size = "a stream" if described.get("is_stream") else rows
    text = ", ".join(filter(None, (described.get("name"), size))) if described else outline
    return _Value(text, tuple(described.get("digests", ())), outline)


def _flat(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, _Value]]:
    for name, value in values.items():
        if isinstance(value, dict) and value:
            yield from _flat(value, f"{prefix}{name}.")
        else:
            text = value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False)
            # 1 and 1.0 are one value.
            yield prefix + name, _Value(text, outline=repr(float(value)) if type(value) is int else None)
