"""The planner's peaks against the allocator's, through the trainers. Running out of memory is a warning, and fails."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from cuda_paths.shapes import chats, shaped_model
from gpu_cases import memory
from gpu_cases.case import Check
from gpu_cases.memory import JOBS, Job
from random_models import published_config

from burnish import InputError, Learner
from burnish.objectives import CrossEntropy
from burnish.sampling.request import Request

CARDS = {14.5: "T4", 15.6: "4080", 23.5: "4090", 31.3: "5090", 79.1: "H100"}
slow = pytest.mark.slow


def uncompiled(job):
    return replace(job, options=job.options | {"torch_compile": False})


def seeded_job(seed):
    """A model of Llama's or Qwen3's kind that no formula was fitted on, with a card that can hold its weights."""
    rng = np.random.default_rng(seed)

    def one_of(*values):
        return values[rng.integers(len(values))]

    heads, head_size = one_of(8, 12, 16, 24, 32), one_of(64, 128)
    hidden, layers, vocabulary = one_of(768, 1280, 2048, 3072), one_of(12, 20, 32), one_of(32000, 65536, 200000)
    shape = {
        "hidden_size": hidden,
        "intermediate_size": hidden * one_of(2, 3, 4),
        "num_hidden_layers": layers,
        "num_attention_heads": math.gcd(heads, hidden),
        "num_key_value_heads": one_of(2, 4),
        "head_dim": head_size,
        "vocab_size": vocabulary,
        "tie_word_embeddings": one_of(True, False),
    }
    mode, method = one_of("full", "full", "lora", "qlora"), one_of("SFT", "SFT", "DPO", "GRPO")
    parameters = hidden * (layers * (4 * hidden + 3 * shape["intermediate_size"]) + 2 * vocabulary)
    gib = one_of(*[gib for gib in CARDS if gib * 2**30 > (12 if mode == "full" else 4) * parameters])
    length = one_of(128, 256) if method == "GRPO" else one_of(500, 1500, 3000, 7000, 16000)
    rows = one_of(16, 64) if method == "GRPO" else one_of(1, 2) if length > 5000 else one_of(2, 8)
    steps = 4 if method == "GRPO" else 12  # a plan is for a large step, which a shorter run may not meet
    return Job(one_of("smollm2-135m", "qwen3-0.6b"), mode, gib, method, length, rows, steps, shortest=0.3, shape=shape)


def case(name, job, *marks):
    return pytest.param(job, id=name, marks=[pytest.mark.card(CARDS[job.gib]), *marks])


@pytest.fixture(autouse=True)
def _random_samples(monkeypatch):
    """This card samples only zeros, and equal completions would share all of their work."""
    add, rng = Request.add, np.random.default_rng(0)
    monkeypatch.setattr(Request, "add", lambda self, _, *more: add(self, int(rng.integers(3, 32000)), *more))
    monkeypatch.setattr("burnish.training.monitoring.health._TRIAL_STEPS", math.inf)  # every gradient is zero too


@pytest.mark.parametrize(
    "job",
    [
        case("quick", uncompiled(replace(JOBS["full-1.7b-24gib"], rows=2))),
        *(case(name, job, slow) for name, job in JOBS.items()),
        *(case(f"{name}-uncompiled", uncompiled(job), slow) for name, job in JOBS.items()),
        *(case(f"seed-{seed}", uncompiled(seeded_job(seed)), slow) for seed in range(20)),
        *(case(f"seed-{seed}", seeded_job(seed), slow) for seed in range(20, 24)),
    ],
)
def test_a_run_fits_and_its_peak_is_as_planned(job, tmp_path):
    memory.peaks(check := Check(tmp_path, small=False, others={}), job)
    found = check.found["measurements"]
    assert "may not fit" not in found["plan"]["value"]
    assert all(entry.get("ok", True) for entry in found.values()), found


@pytest.mark.card("4090")
@pytest.mark.warns("Memory ran out")
def test_memory_that_is_taken_after_planning_ends_in_offloading():
    learner = Learner(shaped_model("qwen3-1.7b", num_hidden_layers=4), compile=False)
    learner.forward_backward(chats(1, 8, 8), CrossEntropy())
    learner.optim_step()
    torch.cuda.empty_cache()
    _taken = torch.empty(torch.cuda.mem_get_info()[0] - 2**30, dtype=torch.uint8, device="cuda")
    learner.forward_backward(chats(2, 256, 256), CrossEntropy())
    assert learner.is_offloaded
    assert all(parameter.grad is not None for parameter in learner.model.parameters())


@pytest.mark.card("4090")
@pytest.mark.host(16)
def test_a_host_without_room_for_the_optimizer_is_named_before_loading(tmp_path):
    published_config("qwen3-1.7b").save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"with 21\.\d GiB free on the host, which has 16.0 GiB; .* with LoRA"):
        Learner(tmp_path)
    assert torch.cuda.max_memory_allocated() == 0
