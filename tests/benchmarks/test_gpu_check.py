"""The runner and the record of `make gpu-check`, with real processes and made-up cases."""

import json
import os
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

MACHINE = {"commit": "abc", "sources": "123", "versions": {"torch": "2"}, "card": {"name": "H100"}, "small": False}


@pytest.fixture
def run(tmp_path):
    """Runs these cases as one stage, and returns what the file then says of every case."""
    from gpu_cases.record import Record
    from gpu_cases.runner import run_stage
    from made_up_cases import CASES

    def run(*names, seconds=120, **changes):
        run.record = Record(run.file, MACHINE | changes)
        run.record.expect(1, names)
        run_stage("made_up_cases", {name: CASES[name] for name in names}, run.record, seconds=seconds)
        return json.loads(run.file.read_text())["cases"]

    run.file = tmp_path / "gpu-check.json"
    return run


def started(capsys):
    return [line.split()[0] for line in capsys.readouterr().out.splitlines()]


def test_without_a_card_it_says_so_and_fails(benchmarks, tmp_path):
    command = [sys.executable, benchmarks / "gpu_check.py"]
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, cwd=tmp_path, env=hidden, capture_output=True, text=True)
    assert done.returncode == 1
    assert "There is no GPU" in done.stderr
    assert not list(tmp_path.iterdir())


def test_each_way_of_ending_has_its_status(run):
    expected = {"within": "passed", "over": "failed", "under": "failed", "nan": "failed", "raises": "error"}
    expected |= {"dies": "error", "lacks": "missing", "skips": "skipped", "rival": "passed over"}
    cases = run(*expected)
    assert {name: case["status"] for name, case in cases.items()} == expected
    assert [name for name in cases if run.record.is_acceptable(name)] == ["within", "skips", "rival"]
    assert cases["over"]["measurements"] == {"error": {"value": 2, "at_most": 1, "ok": False}}
    table = run.record.table(list(cases))
    assert "error 2 (at most 1)" in table
    assert "The package no_such_package is not installed." in table


def test_a_fallback_is_a_failure_unless_the_case_provokes_it(run):
    cases = run("fallback", "provoked", "advice")
    assert [case["status"] for case in cases.values()] == ["fell back", "passed", "passed"]
    assert [len(case["warnings"]) for case in cases.values()] == [1, 1, 1]
    assert not run.record.is_acceptable("fallback")


def test_a_case_is_stopped_at_its_limit_with_what_it_started_and_keeps_what_it_measured(run):
    cases = run("hangs", "within")
    assert [case["status"] for case in cases.values()] == ["timed out", "passed"]
    assert "in hangs" in cases["hangs"]["traceback"]
    with suppress(psutil.NoSuchProcess):
        assert psutil.Process(cases["hangs"]["measurements"]["child"]["value"]).status() == psutil.STATUS_ZOMBIE


def test_a_stage_stops_in_time_and_a_rerun_takes_up_the_rest_before_the_failures(run, capsys):
    run("over", "within")
    cases = run("skips", "hangs", "reads", seconds=3)
    assert cases["hangs"]["status"] == cases["reads"]["status"] == "not run"
    capsys.readouterr()
    cases = run("over", "within", "reads")
    assert started(capsys) == ["reads", "over"]
    assert cases["reads"]["measurements"]["seen"]["value"] == 0.5


@pytest.mark.parametrize(
    ("change", "kept"),
    [
        ({"versions": {"torch": "2", "trl": "1"}}, True),
        ({"versions": {"torch": "3"}}, False),
        ({"commit": "def"}, False),
        ({"sources": "456"}, False),
        ({"card": {"name": "T4"}}, False),
        ({"small": True}, False),
    ],
)
def test_results_are_kept_only_for_the_same_code_and_card(run, capsys, change, kept):
    run("within")
    run("within", **change)
    assert len(started(capsys)) == (1 if kept else 2)


def test_the_file_names_no_folder_of_the_user(run):
    [case] = run("raises").values()
    assert case["reason"] == "ValueError: Cannot read .../weights"
    assert 'File "tests/benchmarks/made_up_cases.py"' in case["traceback"]
    assert '"/' not in run.file.read_text()
