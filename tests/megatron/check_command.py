"""The real command on Megatron saves the weights that the torch learner trains in one process."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tiny import save_lettered

from burnish.cli import main

WRAPPER = Path(__file__).with_name("shimmed.py")
COMMON = "--max_steps 2 --optim sgd --learning_rate 0.1 --max_grad_norm 0 --bf16 false --per_device_train_batch_size 4"
LORA = "--use_peft --lora_dropout 0 --lora_target_modules all-linear"
GRPO = "--num_generations 2 --max_completion_length 6 --beta 0.1 --reward_funcs rewards.py:code"


@pytest.mark.parametrize(
    ("method", "options", "layout"),
    [("sft", "", "--pipeline_parallel_size 2"), ("grpo", f"{GRPO} {LORA}", "--tensor_parallel_size 2")],
    ids=["sft-pipeline", "grpo-lora-tensor"],
)
def test_the_command_trains_as_the_torch_learner_does(tmp_path, monkeypatch, method, options, layout):
    monkeypatch.chdir(tmp_path)
    save_lettered("model", "qwen3")
    rows = [{"prompt": f"{n} + {n} =", "completion": f" {2 * n}"} for n in range(8)]
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path("rewards.py").write_text("def code(completions, **_):\n    return [sum(map(ord, c)) for c in completions]\n")
    words = f"{method} --model_name_or_path model --dataset_name rows.jsonl {COMMON} {options}".split()
    assert main([*words, "--output_dir", "torch"]) == 0
    ranks = f"--output_dir megatron --num_processes 2 --learner_backend megatron {layout}".split()
    done = subprocess.run(
        [sys.executable, WRAPPER, *words, *ranks],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=500,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert "Megatron: " in done.stderr

    name = "adapter_model.safetensors" if options else "model.safetensors"
    found, expected = load_file(Path("megatron", name)), load_file(Path("torch", name))
    start = {} if options else load_file("model/model.safetensors")
    moved = [key for key in expected if "lora_A" not in key]
    update = torch.nn.utils.get_total_norm([expected[key] - start.get(key, 0) for key in moved])
    assert found.keys() == expected.keys()
    assert torch.nn.utils.get_total_norm([found[key] - expected[key] for key in expected]) < 1e-4 * update
