"""Checkpoints across numbers of ranks. check_saved_runs.py and check_saved_layouts.py have the longer cases."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from ranks import on_ranks
from resumed import grpo, save_smallest
from safetensors.torch import load_file

STORED = Path(__file__).parents[1] / "training/stored"
SHARDED = {"fsdp": "full_shard", "per_device_train_batch_size": 2}


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return save_smallest("model")


def assert_second_step_is_that_of(version):
    """Another processor may round differently. A step moves a weight by about 1e-2."""
    expected = load_file(STORED / version / "step-2.safetensors")
    torch.testing.assert_close(load_file("out/checkpoint-2/model.safetensors"), expected, atol=1e-5, rtol=0)


def test_a_version_1_checkpoint_resumes_on_two_sharded_ranks(model, caplog):
    def work():
        grpo(model, "out", **SHARDED).train(resume_from_checkpoint=True)
        return caplog.text

    shutil.copytree(STORED / "version-1/checkpoint-1", "out/checkpoint-1")
    said = on_ranks(2, work)[0]
    assert_second_step_is_that_of("version-1")
    assert "per_device_train_batch_size was 4 and is 2" in said
    assert "num_processes was 1 and is 2" in said
    assert "repeated or skipped" not in said

    folder = Path("out/checkpoint-4")
    marker = json.loads((folder / "burnish_checkpoint.json").read_text())
    files = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
    assert (marker["format_version"], files) == (2, {*marker["files"], "burnish_checkpoint.json"})
    assert {Path(name).suffix for name in files} == {".json", ".jinja", ".safetensors"}
    assert len(list(folder.glob("learner.shards/*"))) == 2


def test_a_version_2_checkpoint_of_two_ranks_resumes_on_one(model, caplog):
    shutil.copytree(STORED / "version-2/checkpoint-1", "out/checkpoint-1")
    assert grpo(model, "out").train(resume_from_checkpoint=True).global_step == 4
    assert_second_step_is_that_of("version-2")
    assert "num_processes was 2 and is 1" in caplog.text
    assert "repeated or skipped" not in caplog.text
    assert json.loads(Path("out/checkpoint-4/burnish_checkpoint.json").read_text())["format_version"] == 1
