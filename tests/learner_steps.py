"""A few steps that use all of a learner, to compare several ranks with one process."""

import os
from dataclasses import replace

import numpy as np
import pytest
import torch
from peft import LoraConfig
from tiny import tiny_model

from burnish import Head, Learner, Sampler, SamplingParams, Sequence, Teacher
from burnish.kernels.selection import PLAIN
from burnish.objectives import CrossEntropy, PreferenceLoss
from burnish.objectives.distillation import DistillationLoss, Divergence


def sequences(lengths, seed=0):
    rng = np.random.default_rng(seed)
    stem = rng.integers(64, size=6)
    return [Sequence.from_completion(stem, rng.integers(64, size=n)).with_columns(weights=0.1) for n in lengths]


def train(folder, lora, parallel, **options):
    adapter = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False) if lora else None
    torch.manual_seed(0)
    options = {"bf16": False, "micro_batch_tokens": 24} | options
    learner = Learner(folder, peft_config=adapter, parallel=parallel, **options)
    learner.snapshot("reference")
    learner.attach("teacher", tiny_model("llama", seed=3))
    before = {name: tensor.clone() for name, tensor in learner.policy.export()}
    learner.optimizer = torch.optim.SGD(learner.policy.weights.masters, lr=0.05, momentum=0.5, foreach=True)
    uneven, alone = sequences([1, 9, 30, 2, 4]), sequences([5], seed=1)
    pairs = [tuple(uneven[:2]), tuple(uneven[2:4])]
    taught = [replace(s, teacher=Teacher(name)) for s, name in zip(uneven, ["teacher", "reference"] * 3, strict=False)]
    steps = [
        [(uneven, CrossEntropy())],
        [(alone, CrossEntropy()), (uneven[:2], CrossEntropy())],
        [(pairs, PreferenceLoss())],
        [(taught, DistillationLoss(Divergence(0.5)))],
    ]
    numbers, sampler = [], Sampler(learner.policy)
    for step in steps:
        numbers += [value for units, loss in step for value in _measured(learner.forward_backward(units, loss))]
        numbers.append(learner.optim_step(max_grad_norm=0.5)["grad_norm"])
        learner.snapshot("reference", mix=0.3)
    numbers += torch.cat([s.logprobs for s in learner.forward(uneven, Head(), weights="reference")]).tolist()
    numbers += sampler.generate([[1, 2, 3]], SamplingParams(max_tokens=5))[0][0].logprobs.tolist()
    return torch.cat([(tensor - before[name]).flatten() for name, tensor in learner.policy.export()]), numbers


def next_norm(learner):
    learner.forward_backward(sequences([3, 9, 5, 7]), CrossEntropy())
    return learner.optim_step()["grad_norm"]


def failing_compiler(stage, ranks):
    """In place of `compiled_kernels`. On these ranks, its first layer fails in the "forward" or "backward" pass."""

    def fail_in(now):
        if now == stage and int(os.environ["RANK"]) in ranks:
            raise RuntimeError("no compiler")

    def compiled_kernels(layers, device):
        def forward(*args, plain=layers[0].forward, **options):
            fail_in("forward")
            output = plain(*args, **options).clone()
            if output.requires_grad:
                output.register_hook(lambda _: fail_in("backward"))
            return output.clone()

        return replace(PLAIN, forwards={layers[0]: forward})

    return compiled_kernels


def _measured(result):
    return [value for name, value in sorted(result.metrics.items()) if name != "tokens/computed"]


def assert_same(found, expected, tolerance=1e-4):
    (update, numbers), (plain, plain_numbers) = found, expected
    assert numbers == pytest.approx(plain_numbers, rel=tolerance, abs=tolerance)
    assert (update - plain).norm() < tolerance * plain.norm()


def save(folder, architecture="qwen3", **options):
    """In bf16, as published models are."""
    tiny_model(architecture, tie_word_embeddings=True, **options).bfloat16().save_pretrained(folder)
    return str(folder)
