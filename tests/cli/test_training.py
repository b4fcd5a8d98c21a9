"""Whole runs of the command on a tiny model."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from tiny import save_tiny
from transformers import AutoModelForCausalLM

from burnish.cli import main
from burnish.cli.commands import COMMANDS


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("model"))


@pytest.fixture
def flags(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    rows = [{"question": f"{n}+{n}?", "answer": f"Double it.\n#### {2 * n}"} for n in range(4)]
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return shlex.split(
        f"--model_name_or_path {model} --dataset_name rows.jsonl --output_dir out --max_steps 2 --learning_rate 1e-2 "
        "--per_device_train_batch_size 4"
    )


def moved(before, after):
    before, after = (AutoModelForCausalLM.from_pretrained(name).model.norm.weight for name in (before, after))
    return not torch.equal(before, after)


def test_sft_trains_saves_and_says_where_in_a_real_process(model, flags):
    done = subprocess.run([sys.executable, "-m", "burnish", "sft", *flags], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.endswith("burnish: Saved the model to out\n")
    assert "Loading weights" not in done.stderr
    assert "Writing model shards" not in done.stderr
    assert moved(model, "out")


def test_sft_with_lora_saves_a_trained_adapter(flags):
    assert main(["sft", *flags, "--use_peft", "--lora_r", "2", "--lora_target_modules", "v_proj"]) == 0
    adapter = AutoPeftModelForCausalLM.from_pretrained("out").base_model.model.model.layers[0].self_attn.v_proj
    assert adapter.lora_B["default"].weight.shape[1] == 2
    assert adapter.lora_B["default"].weight.any()


def test_dpo_trains_on_pairs_of_messages(model, flags):
    sides = {side: [{"role": "assistant", "content": text}] for side, text in (("chosen", "4"), ("rejected", "5"))}
    Path("rows.jsonl").write_text(json.dumps({"prompt": [{"role": "user", "content": "2+2?"}], **sides}))
    assert main(["dpo", *flags, "--beta", "0.2", "--loss_type", "sigmoid"]) == 0
    assert moved(model, "out")


def test_grpo_trains_on_a_reward_from_a_file(model, flags):
    Path("by_length.py").write_text(
        "def reward(completions, solution):\n"
        "    assert set(solution) <= {'0', '2', '4', '6'}\n"
        "    return [len(completion[0]['content']) for completion in completions]\n"
    )
    sampling = ["--num_generations", "4", "--max_completion_length", "4"]
    assert main(["grpo", *flags, *sampling, "--reward_funcs", "by_length.py:reward", "think_format_reward"]) == 0
    assert moved(model, "out")


def test_a_reward_that_fails_in_training_ends_the_run_with_one_message(flags, capsys):
    Path("failing.py").write_text("def reward(completions):\n    return [1 / 0]\n")
    sampling = ["--num_generations", "4", "--max_completion_length", "2"]
    assert main(["grpo", *flags, *sampling, "--reward_funcs", "failing.py:reward"]) == 2
    last = capsys.readouterr().err.splitlines()[-1]
    assert last.startswith("burnish: error: Reward function reward raised ZeroDivisionError")
    assert "failing.py, line 2" in last
    assert "of rows.jsonl" in last
    assert not Path("out/model.safetensors").exists()


def test_the_overview_and_version_import_nothing_heavy():
    code = (
        "import sys; from burnish.cli import main\n"
        "assert [main(words) for words in ([], ['--help'], ['--version'])] == [0, 0, 0]\n"
        "assert not {'torch', 'transformers', 'datasets'} & sys.modules.keys()"
    )
    output = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout
    assert re.findall(r"^  (\w+)", output, re.MULTILINE) == 2 * list(COMMANDS)
    assert max(map(len, output.splitlines())) <= 100
    assert output.splitlines()[-1].startswith("burnish 0.")
