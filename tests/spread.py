"""Trains any method for two SGD steps, on however many ranks there are, with the same rows in each step."""

import os

import pytest
import torch
from algorithms.test_every_method import CASES, TAUGHT
from peft import LoraConfig
from plain import distance
from tiny import save_lettered

import burnish

LAYOUTS = {"replicated": {}, "fsdp": {"fsdp": "full_shard"}, "tensor": {"tensor_parallel_size": 2}}
_QUIET = {"use_cpu": True, "bf16": False, "save_strategy": "no", "disable_tqdm": True, "logging_steps": 1}
_STEPS = {"optim": "sgd", "learning_rate": 0.05, "max_steps": 2, "max_grad_norm": 0.1}


def save_models(root):
    save_lettered(root / "model")
    save_lettered(root / "teacher", hidden_size=16, seed=1)
    return root


def build(root, case, *, lora=False, batch=8, given=None, **options):
    """`batch` is for all ranks together."""
    name, rows, own, arguments = CASES[case]
    shares = int(os.environ.get("WORLD_SIZE", "1")) // options.get("tensor_parallel_size", 1)
    options = _QUIET | _STEPS | own | {"per_device_train_batch_size": batch // shares} | options
    if arguments is TAUGHT:
        arguments = {"teacher_model": str(root / "teacher")}
    adapter = LoraConfig(r=4, init_lora_weights=False) if lora else None
    given = {"model": str(root / "model"), "train_dataset": rows * 2, "peft_config": adapter} | (given or {})
    args = getattr(burnish, f"{name}Config")(**{"output_dir": str(root / "out")} | options)
    return getattr(burnish, f"{name}Trainer")(args=args, **arguments | given)


def trained(trainer):
    """The change of all weights, a critic's too, and the logged losses and norms."""
    before = _weights(trainer)
    trainer.train()
    names = ("loss", "grad_norm", "reward", "epoch", "num_tokens", "eval_loss", "eval_reward", "eval_total")
    logged = [entry[name] for entry in trainer.state.log_history for name in names if name in entry]
    return _weights(trainer) - before, logged


def _weights(trainer):
    return torch.cat([w.flatten() for learner in trainer._models.trained.values() for _, w in learner.policy.export()])


def assert_same(found, expected, what="", tolerance=1e-4):
    assert distance(found[0], expected[0]) < tolerance, what
    assert found[1] == pytest.approx(expected[1], rel=tolerance, abs=1e-5), what
