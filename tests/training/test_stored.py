"""Checkpoints that real runs wrote. Those in stored/ stand for the ones that users hold: never write them again."""

import os
import resource
import shutil
from pathlib import Path

import pytest
import torch
from resumed import grpo, high_letters, save_smallest
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from burnish.errors import InputError
from burnish.training.checkpoint.checkpoints import find_checkpoint
from burnish.training.checkpoint.marker import Checkpoint

STORED = Path(__file__).parent / "stored"


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return save_smallest("model")


def weights(folder):
    return Path(folder, "model.safetensors").read_bytes()


def test_a_checkpoint_without_checksums_opens_and_its_truncation_shows(tmp_path):
    folder = shutil.copytree(STORED / "weights-only", tmp_path / "out") / "checkpoint-1"
    assert find_checkpoint(tmp_path / "out", True) == Checkpoint(folder, 1, resumable=False)
    assert AutoModelForCausalLM.from_pretrained(folder).config.hidden_size == 8
    os.truncate(folder / "model.safetensors", 5000)
    with pytest.raises(InputError, match=r"model.safetensors is cut short"):
        find_checkpoint(tmp_path / "out", True)


def test_a_version_1_checkpoint_resumes_with_its_partly_used_batch(model, caplog):
    def reward(completions, **_):
        scored_at.append(trainer.state.global_step)
        return high_letters(completions)

    scored_at = []
    reward.__name__ = high_letters.__name__
    shutil.copytree(STORED / "version-1/checkpoint-1", "out/checkpoint-1")
    trainer = grpo(model, "out", reward=reward)
    assert trainer.train(resume_from_checkpoint=True).global_step == 4
    assert scored_at == [2]
    assert "Changed" not in caplog.text
    # Another processor may round differently. A step moves a weight by about 1e-2.
    expected = load_file(STORED / "version-1/step-2.safetensors")
    torch.testing.assert_close(load_file("out/checkpoint-2/model.safetensors"), expected, atol=1e-5, rtol=0)


def test_a_run_outlives_a_truncated_checkpoint_and_a_full_disk(model, caplog):
    grpo(model, "out").train()
    unbroken = weights("out/checkpoint-4")
    shutil.rmtree("out/checkpoint-4")
    os.truncate("out/checkpoint-3/model.safetensors", 100)

    def fill_the_disk(completions, **_):
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
        return high_letters(completions)

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    trainer = grpo(model, "out", reward=fill_the_disk, save_total_limit=1)
    try:
        with pytest.raises(InputError, match=r"Cannot save to out: File too large"):
            trainer.train(resume_from_checkpoint=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Skipped out/checkpoint-3: model.safetensors has 100 bytes" in caplog.text
    assert find_checkpoint(Path("out"), True).step == 2

    grpo(model, "out").train(resume_from_checkpoint=True)
    assert weights("out/checkpoint-4") == unbroken


def test_a_script_that_is_run_again_works_and_loses_nothing(model, caplog):
    saved = []
    for learning_rate in (1e-2, 2e-2):
        trainer = grpo(model, "out", max_steps=2, learning_rate=learning_rate)
        trainer.train()
        trainer.save_model("out")
        trainer.save_model("out")
        saved.append(weights("out"))
    assert weights("out/earlier-run-1") == weights("out/earlier-run-1/checkpoint-2") == saved[0] != saved[1]
    assert weights("out/checkpoint-2") == saved[1]
    assert Path("out/earlier-run-1/record").is_dir()
    assert caplog.text.count("now moved to out/earlier-run-1") == 1
