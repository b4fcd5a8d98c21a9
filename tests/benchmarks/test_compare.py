"""Which settings TRL is compared in, and what is made of its runs."""

import json
from importlib import import_module

import pytest


@pytest.fixture
def compare(monkeypatch):
    """With the settings of a GPU, which include those of a CPU."""
    monkeypatch.setattr(module := import_module("compare"), "ON_GPU", True)
    return module


def test_every_workload_has_small_micro_batches_that_make_up_the_same_step(compare):
    def sizes(options):
        rows = options["per_device_train_batch_size"]
        return rows, rows * options.get("gradient_accumulation_steps", 1)

    workloads = import_module("workloads")
    for size in workloads.SIZES.values():
        for name in workloads.WORKLOADS:
            workload = workloads.build(name, size, steps=1)
            (small, step), (usual, same) = sizes(workload.small_micro_batches(size.split)), sizes(workload.options)
            assert small < usual
            assert step == same


def test_the_table_has_both_baselines_and_passes_over_a_setting_that_fails(compare):
    def run(library, options, **_):
        if library == "burnish":
            return {"step_s": 2, "peak_gib": 4, "floor_s": 1}
        if "per_device_train_batch_size" in options:
            return {"step_s": 6, "peak_gib": 3}
        return {"step_s": 10, "peak_gib": 5} if options["gradient_checkpointing"] else {"error": "Out of memory"}

    row = compare.table_row("dpo", run, steps=None, small=False)
    assert "| 2 s, 4.0 GiB | 10 s, 5.0 GiB | 5.0x | 6 s, 3.0 GiB | 3.0x |" in row
    assert "micro-batches; script failed" in row


def test_memory_is_held_against_fp32_weights_in_small_micro_batches_and_against_more_rows(compare):
    def run(library, options, scale=1, **_):
        if library == "burnish":
            return {"peak_gib": {1: 4, 10: 4.2}[scale]}
        assert options["model_init_kwargs"]["dtype"] == "float32" and options["per_device_train_batch_size"] == 1
        return {"peak_gib": 5}

    assert compare.memory_row("sft", run, steps=None, small=False) == "| `sft` | 4.00 GiB | 5.00 GiB | 4.20 GiB | 5% |"


def test_runs_are_written_as_they_end_and_those_that_finished_are_not_repeated(compare, tmp_path, monkeypatch):
    outcomes, file = [{"step_s": 1}, {"error": "Killed"}, {"step_s": 2}], tmp_path / "bench.jsonl"
    monkeypatch.setattr(compare, "in_new_process", lambda **_: outcomes.pop(0))
    first = compare.Runs(file, resume=False)
    found = [first(name="sft"), first(name="dpo")]
    assert [json.loads(line)["found"] for line in file.read_text().splitlines()] == found
    again = compare.Runs(file, resume=True)
    assert [again(name="sft"), again(name="dpo")] == [{"step_s": 1}, {"step_s": 2}]


def test_the_lead_on_a_gpu_is_held_against_the_fastest_setting_that_ran(compare, tmp_path):
    case, steps = import_module("gpu_cases.case"), import_module("gpu_cases.steps")
    others = {f"dpo-trl-{label}": None for label in compare.trl_settings("dpo")}
    tuned = next(name for name in others if name.endswith("micro-batches"))
    for name, seconds in {"dpo": 1.0, "dpo-trl-script": 8.0, tuned: 2.0}.items():
        others[name] = {"step_s": seconds, "peak_gib": 1}
    found = case.run_case(steps.CASES["dpo-lead"], case.Check(tmp_path, small=False, others=others))
    assert found["status"] == "failed"
    assert found["measurements"]["lead_over_fastest"] == {"value": 2, "at_least": 3, "ok": False}
    assert found["measurements"]["lead_over_same_script"] == {"value": 8}
