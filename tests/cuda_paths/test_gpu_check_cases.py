"""The cases of `make gpu-check` run to their end with no fallback. Their numbers mean nothing on this card."""

import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch

BENCHMARKS = Path(__file__).resolve().parents[2] / "benchmarks"

from gpu_cases import correctness, memory, offloading, optional, sampling  # noqa: E402
from gpu_cases.case import Check, run_case  # noqa: E402

pytestmark = pytest.mark.slow
CASES = correctness.CASES | sampling.CASES | offloading.CASES | {"qlora": optional.CASES["qlora"]}
del CASES["kernels"]  # the profiler needs a real driver
WARNINGS = {"full-cache": "Memory limits", "out-of-memory": "Memory ran out", "toy-grpo": "Nothing is being learned"}
# These limits need values or time. All others, such as those on steps, captures and preemptions, must hold here too.
UNKNOWABLE = ("change_by_update", "last_reward", "fall_in_loss", "rows_")


@pytest.fixture
def _traced_only(monkeypatch):
    """Other tests build the kernels, which would take a minute in each of these."""
    compile = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda function, dynamic=None, **_: compile(function, dynamic=dynamic, backend="eager")
    )


@pytest.mark.usefixtures("_traced_only")
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=pytest.mark.warns(WARNINGS[name])) if name in WARNINGS else name for name in CASES],
)
def test_a_case_runs_at_its_full_size(name, tmp_path, monkeypatch):
    # Every gradient is zero on this card, for which a run of many steps would rightly be failed at its end.
    monkeypatch.setattr("burnish.training.monitoring.health._TRIAL_STEPS", math.inf)
    found = run_case(CASES[name], Check(tmp_path, small=False, others={}))
    assert found["status"] in ("passed", "failed"), found["traceback"] or found
    assert found["measurements"]
    missed = [name for name, entry in found["measurements"].items() if entry.get("ok") is False]
    assert not [name for name in missed if not name.startswith(UNKNOWABLE)], found


@pytest.mark.parametrize("name", ["time-optimizer", "time-inputs", "growth"])
def test_a_case_of_memory_runs_when_it_is_small(name, tmp_path, monkeypatch):
    """Attention that is only traced would not fit at their full size. test_planner.py has the cases of peaks."""
    monkeypatch.setattr("burnish.training.monitoring.health._TRIAL_STEPS", math.inf)
    found = run_case(memory.CASES[name], Check(tmp_path, small=True, others={"time-resident": {"step_s": 1.0}}))
    assert found["status"] == "passed", found["traceback"] or found
    assert found["measurements"].keys() & {"over_resident", "growth_mib"}


def test_the_command_compiles_a_step_cold_and_warm_and_records_it(tmp_path):
    subprocess.run(
        [sys.executable, BENCHMARKS / "gpu_check.py", "--small", "--stage=3", "sft"], cwd=tmp_path, check=True
    )
    record = json.loads((tmp_path / "gpu-check.json").read_text())
    assert (record["card"]["name"], record["small"]) == ("Null H100", True)
    assert {"step_s", "cold_start_s", "warm_start_s"} <= set(record["cases"]["sft"]["measurements"])
