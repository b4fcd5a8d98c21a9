"""Writes the record of a run as it goes. It only watches: nothing here changes what is learned, or ends a run."""

import math
import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from burnish.algorithms.base import Step
from burnish.errors import InputError
from burnish.rollouts import completions_log
from burnish.runtime import records
from burnish.runtime.logs import log, take_warnings
from burnish.runtime.records import Json, Record
from burnish.runtime.redaction import redacted
from burnish.sequence import Episode
from burnish.training.monitoring.health import Health
from burnish.training.monitoring.metrics import Outcome
from burnish.training.monitoring.progress import CompletionTable
from burnish.training.monitoring.samples import SampleDescriber

Status = Literal["finished", "stopped", "failed"]

_SAMPLED_STEPS = {"group": 100, "unit": 10}  # spread evenly over a run. A dataset's rows do not change as it goes
_MOST_WARNINGS = 200


class Recorder:
    """Records one run. `facts` and `data` give the trainer's part of `run.json`. An evaluation may add to `data`."""

    def __init__(
        self,
        output_dir: Path,
        facts: Callable[[], Json],
        data: Callable[[], Json],
        describer: SampleDescriber,
        table: CompletionTable | None,
    ) -> None:
        self._output_dir, self._folder = output_dir, output_dir / records.FOLDER
        self._facts, self._data, self._describer, self._table = facts, data, describer, table
        self._run: Json = {}
        self._health = Health()
        self._step, self._elapsed, self._clock, self._evaluating = 0, 0.0, time.perf_counter(), 0.0
        self._sampled = dict.fromkeys(_SAMPLED_STEPS, 0)  # the last step of each kind of sample
        self._warned: set[str] = set()
        self._unprinted: list[list[Episode]] = []
        self._is_ours = self._has_failed = False

    def begin(self, step: int, *, same_run: bool = True) -> None:
        """Start at `step`, or go on from it. Unless `same_run`, the checkpoint came from another run's folder."""
        self._step = step
        fresh: Json = {"status": "running", "started": _now(), "ended": None, "resumed_at": [], "summary": None}
        self._run = self._facts() | self._data() | fresh | {"id": uuid.uuid4().hex}
        self._health = Health(self._run.get("rewards") or (), logs_completions=self._table is not None)
        with self._writing():
            if step and same_run and (earlier := self._rewind(step)):
                self._recall(earlier)
            else:
                self._set_aside()
            if step:
                self._run["resumed_at"] = [*(at for at in self._run["resumed_at"] if at < step), step]
            self._is_ours = True
            records.write_run(self._folder, self._run)
        self._warn({})
        self._clock = time.perf_counter()

    def step(self, number: int, step: Step, outcome: Outcome) -> None:
        """Record a finished step, whose `number` counts from 1."""
        self._step, now = number, time.perf_counter()
        seconds = _seconds(outcome, now - self._clock, self._evaluating)
        self._elapsed, self._clock, self._evaluating = self._elapsed + sum(seconds.values()), now, 0.0
        metrics = _rounded(self._metrics(step, outcome))
        line = {"time": round(time.time()), "elapsed": round(self._elapsed, 3), "seconds": _rounded(seconds)}
        self._append("steps", [line | {"metrics": metrics}])
        self._append("samples", self._samples(step))
        self._warn(self._health.see(_finite(metrics)))
        if self._table and step.groups:
            self._unprinted = step.groups

    def log(self, step: int, entry: Mapping[str, Any]) -> None:
        """Record an evaluation or the closing summary. Other entries only average steps that are recorded already."""
        self._step = step
        numbers = _rounded({name: value for name, value in entry.items() if isinstance(value, int | float)})
        if "train_runtime" in entry:
            self._run["summary"] = numbers
        elif "loss" not in entry:
            self._evaluated(numbers)
            return
        if self._table and self._unprinted:
            self._table.show(step, self._unprinted)
            self._unprinted = []

    def end(self, status: Status, error: str | None = None) -> None:
        """Record how the run ended. `error` says why it did not finish."""
        self._warn(self._health.finish() if status == "finished" else {})
        self._unprinted = []
        self._update({"status": status, "ended": _now(), "error": redacted(error)})

    def _evaluated(self, numbers: dict[str, float]) -> None:
        self._evaluating += sum(value for name, value in numbers.items() if name.endswith("_runtime"))
        # Once a run has ended, the model may hold its best checkpoint, and `evaluate()` may be given other rows.
        has_ended = self._run["status"] != "running"
        if has_ended and not records.is_written(self._folder, self._run):
            return  # Another run has taken the folder since.
        self._append("evals", [{"metrics": numbers, "after_training": has_ended}])
        if (data := self._data())["datasets"].keys() != self._run["datasets"].keys():
            self._update(data)

    def _update(self, facts: Json) -> None:
        self._run |= facts
        if self._is_ours:
            with self._writing():
                records.write_run(self._folder, self._run)

    def _rewind(self, step: int) -> Record | None:
        """Forget what came after `step`, which is about to happen again. None if there is no record to go on with."""
        try:
            records.read_record(self._folder)
        except InputError:
            return None
        for name in records.STREAMS:
            records.rewind(self._folder / f"{name}.jsonl", lambda line: line["step"] > step)
        completions_log.rewind(self._output_dir / completions_log.NAME, step)
        return records.read_record(self._folder)

    def _recall(self, earlier: Record) -> None:
        self._run |= {"started": earlier.run["started"], "resumed_at": earlier.run["resumed_at"]}
        for line in earlier.steps:
            self._health.see(_finite(line["metrics"]))
            self._elapsed = line["elapsed"]
        self._sampled |= {line["kind"]: line["step"] for line in earlier.samples}
        self._warned = {line["message"] for line in earlier.warnings}

    def _set_aside(self) -> None:
        """Move an earlier run's files to the first free of record-1, record-2, ... Any others stay where they are."""
        own = (self._folder / name for name in (records.RUN, *(f"{stream}.jsonl" for stream in records.STREAMS)))
        earlier = [path for path in own if path.exists()]
        completions = self._output_dir / completions_log.NAME
        # A user's file of that name stays, unless this run would add to it.
        if completions_log.is_ours(completions) or (self._table is not None and completions.exists()):
            earlier.append(completions)
        if not earlier:
            return
        names = (self._output_dir / f"{records.FOLDER}-{number}" for number in count(1))
        aside = next(name for name in names if not name.exists())
        aside.mkdir()
        for path in earlier:
            shutil.move(path, aside)
        log.info("The record of the earlier run is now in %s.", aside)

    def _metrics(self, step: Step, outcome: Outcome) -> dict[str, float]:
        metrics = {name: getattr(outcome, name) for name in ("loss", "grad_norm", "learning_rate", "epoch")}
        metrics |= {"tokens": outcome.num_tokens, "tokens_per_second": outcome.num_tokens / outcome.seconds}
        if step.groups:
            metrics["groups"] = len(step.groups)
            rewards = (self._describer.reward(episode) for group in step.groups for episode in group)
            if scored := [reward for reward in rewards if reward is not None]:
                metrics |= {"reward": fmean(scored), "best_reward": max(scored)}
        return metrics | dict(outcome.metrics)

    def _samples(self, step: Step) -> list[Json]:
        kind, max_steps = "group" if step.groups else "unit", self._run["max_steps"]
        interval = math.ceil(max_steps / _SAMPLED_STEPS[kind])
        is_due = (self._step - 1) // interval > (self._sampled[kind] - 1) // interval or self._step == max_steps
        if not is_due or not (step.groups or _is_from_dataset(step)):
            return []
        self._sampled[kind] = self._step
        return self._describer.groups(step) if step.groups else self._describer.units(step)

    def _warn(self, findings: dict[str, str]) -> None:
        """Say the findings, and record them with every other warning since the last call."""
        for message in findings:
            log.warning(message)
        lines = []
        for said in [*take_warnings(), *findings]:  # the log level may have kept the findings from being heard
            message = redacted(said)
            if message not in self._warned and (said in findings or len(self._warned) < _MOST_WARNINGS):
                self._warned.add(message)
                lines.append({"kind": findings.get(said), "message": message})
        self._append("warnings", lines)

    def _append(self, name: str, lines: list[Json]) -> None:
        if lines and self._is_ours:
            with self._writing():
                records.append_lines(self._folder / f"{name}.jsonl", ({"step": self._step} | line for line in lines))

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._has_failed:
                reason = error.strerror
                log.warning(f"Cannot write to {self._folder}: {reason}. Training goes on, with gaps in its record.")
            self._has_failed = True


class Unrecorded(Recorder):
    """Records nothing. It serves all ranks but the first, which sees every step whole."""

    def begin(self, step: int, *, same_run: bool = True) -> None: ...

    def step(self, number: int, step: Step, outcome: Outcome) -> None: ...

    def log(self, step: int, entry: Mapping[str, Any]) -> None: ...

    def end(self, status: Status, error: str | None = None) -> None: ...


def _seconds(outcome: Outcome, since_last: float, evaluating: float) -> dict[str, float]:
    """Where the time since the last step went. "other" is saving, logging and callbacks."""
    between = max(since_last - outcome.seconds, 0.0)
    return {
        "sampling": outcome.seconds_sampling,
        "rewards": outcome.seconds_rewards,
        "training": outcome.seconds - outcome.seconds_sampling - outcome.seconds_rewards,
        "evaluation": min(evaluating, between),
        "other": max(between - evaluating, 0.0),
    }


def _is_from_dataset(step: Step) -> bool:
    """Whether the step trains on a dataset's rows, and not on the samples of an earlier step."""
    return bool(step.units) and not {"sampler_logprobs", "advantages"} & step.units[0][0].columns.keys()


def _rounded(numbers: Mapping[str, float]) -> dict[str, float]:
    return {name: value if isinstance(value, int) else float(f"{value:.7g}") for name, value in numbers.items()}


def _finite(metrics: Mapping[str, float | None]) -> dict[str, float]:
    return {name: value for name, value in metrics.items() if value is not None and math.isfinite(value)}


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
