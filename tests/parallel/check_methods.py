"""Every method gives one process's update on two ranks, and so does an unchanged script under real launchers."""

import json
import os
import subprocess
import sys
from itertools import islice

import pytest
import torch
from algorithms.test_every_method import ANSWERED, CASES
from plain import distance
from ranks import free_port, on_ranks
from safetensors.torch import load_file
from spread import LAYOUTS, assert_same, build, save_models, trained

MAIN = ("sft", "dpo", "grpo", "distillation")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return save_models(tmp_path_factory.mktemp("methods"))


def compare(make, layouts, size=2):
    expected = trained(make())
    for found in on_ranks(size, lambda: {name: trained(make(**options)) for name, options in layouts.items()}):
        for name in layouts:
            assert_same(found[name], expected, name)


@pytest.mark.parametrize(
    ("case", "lora"), [*((case, False) for case in CASES), *((case, True) for case in (*MAIN, "ppo", "reward"))]
)
def test_training_and_evaluation(root, case, lora):
    given = {"eval_dataset": CASES[case][1][:5]}
    compare(lambda **layout: build(root, case, lora=lora, given=given, eval_strategy="epoch", **layout), LAYOUTS)


@pytest.mark.parametrize("case", MAIN)
def test_a_share_may_be_empty(root, case):
    options = {"given": {"train_dataset": CASES[case][1][:1]}, "batch": 4 if case == "grpo" else 2}
    compare(lambda **layout: build(root, case, **options | layout), LAYOUTS)


@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("grpo", {"generation_batch_size": 16, "max_steps": 3}),
        ("grpo", {"steps_per_generation": 2, "gradient_accumulation_steps": 2, "batch": 4}),
        ("sft", {"gradient_accumulation_steps": 2, "dataloader_drop_last": True, "batch": 10}),
        ("sft", {"packing": True, "max_length": 64, "batch": 2}),
        ("dpo", {"precompute_ref_log_probs": True}),
        ("dpo", {"sync_ref_model": True, "ref_model_sync_steps": 1}),
        ("ppo", {"total_episodes": 8, "max_steps": -1, "num_ppo_epochs": 1, "num_mini_batches": 2}),
    ],
)
def test_batch_options(root, case, options):
    compare(lambda **layout: build(root, case, **options | layout), dict(islice(LAYOUTS.items(), 2)))


@pytest.mark.parametrize("case", ["sft", "grpo", "online_dpo"])
def test_a_stream_is_read_for_all_ranks(root, case):
    from datasets import Dataset

    stream = Dataset.from_list(CASES[case][1] * 4).to_iterable_dataset()
    compare(lambda: build(root, case, given={"train_dataset": stream}), {"replicated": {}})


def test_compute_metrics_sees_every_row(root):
    given = {"eval_dataset": ANSWERED[:5], "compute_metrics": lambda seen: {"total": abs(seen.predictions).mean()}}
    compare(lambda **layout: build(root, "sft", given=given, eval_strategy="steps", **layout), LAYOUTS)


def test_four_ranks(root):
    layouts = {
        "hybrid": {"fsdp": "hybrid_shard", "fsdp_config": {"replicas": 2}},
        "fsdp and tensor": {"fsdp": "shard_grad_op offload", "tensor_parallel_size": 2},
    }
    compare(lambda **layout: build(root, "dpo", **layout), layouts, size=4)


SCRIPT = """
import json, sys
from burnish import SFTConfig, SFTTrainer

model, rows, output_dir, batch = sys.argv[1:]
args = SFTConfig(
    output_dir, per_device_train_batch_size=int(batch), max_steps=2, logging_steps=1, optim="sgd", learning_rate=0.05,
    bf16=False,
)
trainer = SFTTrainer(model, args=args, train_dataset=json.loads(rows))
trainer.train()
trainer.save_model()
trainer.accelerator.print("sharded:", trainer.learner.policy.sharded, args.world_size)
trainer.end()
"""
LAUNCHERS = {
    "torchrun": "torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {}",
    "accelerate": "accelerate.commands.launch --use_fsdp --num_processes 2 --num_machines 1 --mixed_precision no "
    "--dynamo_backend no --main_process_ip 127.0.0.1 --main_process_port {}",
}


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_an_unchanged_script(root, tmp_path, launcher):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    out = tmp_path / "out"
    command = [sys.executable, "-m", *LAUNCHERS[launcher].format(free_port()).split(), script]
    run = subprocess.run(
        [*command, root / "model", json.dumps(ANSWERED * 2), out, "4"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert run.returncode == 0, run.stderr[-4000:]
    assert run.stdout.count("Trained ") == run.stdout.count(f"sharded: {launcher == 'accelerate'} 2") == 1
    assert run.stderr.count("1/2  ") == 1
    alone = build(root, "sft", max_grad_norm=1.0)
    alone.train()
    start, found = load_file(root / "model/model.safetensors"), load_file(out / "model.safetensors")
    changes = [torch.cat([(w[n] - start[n]).flatten() for n in start]) for w in (found, alone.model.state_dict())]
    assert distance(*changes) < 1e-4
