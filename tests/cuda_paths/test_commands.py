"""`burnish sft` and `burnish grpo` in processes of their own, with the defaults that a GPU gets."""

import json
import os
import subprocess
import sys

import pytest
import torch
from cuda_paths.shapes import shaped_model
from tiny import letter_tokenizer

REWARD = "def alternating(completions, **_):\n    return [float(index % 2) for index in range(len(completions))]\n"


@pytest.fixture
def run(tmp_path):
    """Runs a command on rows like GSM8K's, with a model just large enough to be compiled. Returns the card's counts."""
    model = shaped_model("qwen3-0.6b", torch.bfloat16, "cpu", num_hidden_layers=1, vocab_size=40960, eos_token_id=5)
    model.save_pretrained(tmp_path / "model")
    letter_tokenizer(end_id=5).save_pretrained(tmp_path / "model")  # every sampled id is 0, which should end nothing
    rows = [
        {
            "question": f"A crate holds {n} pears. " * (1 + n % 4) + "How many pears do two crates hold?",
            "answer": f"They hold 2*{n} = <<2*{n}={2 * n}>>{2 * n} pears.\n#### {2 * n}",
        }
        for n in range(32)
    ]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (tmp_path / "scoring.py").write_text(REWARD)

    def run(command):
        flags = "--model_name_or_path model --dataset_name rows.jsonl --output_dir out --max_steps 3"
        done = subprocess.run(
            [sys.executable, "-m", "burnish", *command.split(), *flags.split()],
            cwd=tmp_path,
            env=os.environ | {"NULL_CUDA_COUNTS": "counts.json"},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        assert "burnish: warning" not in done.stderr
        assert "Computing on cuda:0 in bf16" in done.stderr
        assert (tmp_path / "out/model.safetensors").exists()
        return json.loads((tmp_path / "counts.json").read_text())

    return run


def test_sft_is_compiled(run):
    assert run("sft")["triton_launches"] > 0


def test_grpo_is_compiled_and_replays_graphs(run):
    counts = run("grpo --reward_funcs scoring.py:alternating --max_completion_length 32")
    assert counts["triton_launches"] > 0
    assert counts["replays"] >= 3 * 30 > 10 * counts["captures"]
