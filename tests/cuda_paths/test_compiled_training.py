"""Inductor, Triton and ptxas on the layers, attention and head of real shapes."""

import numpy as np
import pytest
import torch
from cuda_paths.counters import counting
from cuda_paths.shapes import CUDA, chats, shaped_model

from burnish import Learner
from burnish.kernels import flex
from burnish.kernels.attention import Scoring, Window
from burnish.kernels.selection import PLAIN
from burnish.kernels.tree import build_tree
from burnish.objectives import CrossEntropy

card, slow = pytest.mark.card, pytest.mark.slow


def compiled_learner(name, **changes):
    learner = Learner(shaped_model(name, num_hidden_layers=1, **changes), compile=True)
    kernels = learner.policy.kernels
    assert issubclass(kernels.attention, flex.FlexAttention)
    assert kernels.forwards
    assert kernels.scorer is not PLAIN.scorer
    return learner


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("qwen3-0.6b", {"vocab_size": 40960}),  # as in test_commands.py, so that both share the compiler's work
        pytest.param("smollm2-135m", {}, marks=slow),
        pytest.param("qwen3-moe", {}, marks=slow),
        pytest.param("gemma3-1b", {}, marks=slow),
    ],
)
def test_a_warm_pass_of_any_length_neither_compiles_nor_waits(name, changes):
    learner = compiled_learner(name, **changes)
    assert learner.policy.kernels.attention is flex.FlexAttention
    learner.forward_backward(chats(3, 40, 20), CrossEntropy())
    if name == "qwen3-moe":  # Inductor builds a second variant for 32,767 or more pairs of a token and an expert
        learner.forward_backward(chats(16, 300, 200), CrossEntropy())
    for shape in [(2, 30, 10), (3, 500, 300), (5, 900, 700), (1, 9000, 9000)]:
        with counting() as counts:
            learner.forward_backward(chats(*shape), CrossEntropy())
        assert (counts.compiles, counts.waits) == (0, 0), shape
        assert counts.triton_launches > 0
        learner.optim_step()


@card("4090")
def test_small_blocks_fit_heads_of_256_in_shared_memory():
    query, key, value = (
        torch.empty(1, heads, 640, 256, device=CUDA, dtype=torch.bfloat16, requires_grad=True) for heads in (4, 1, 1)
    )
    attention = flex.SmallBlockFlexAttention(build_tree([np.arange(640)]), CUDA, Window(512))
    with counting() as counts, torch._dynamo.config.patch(specialize_float=True):
        attention(None, query, key, value, Scoring(0.1)).sum().backward()
    assert counts.triton_launches > 0


@slow
@card("4090")
def test_large_heads_stay_compiled_on_a_card_with_little_shared_memory():
    learner = compiled_learner("gemma3-1b")
    with counting() as counts:
        learner.forward_backward(chats(4, 600, 600), CrossEntropy())
    assert counts.triton_launches > 0


def test_a_plain_pass_never_waits():
    learner = Learner(shaped_model("qwen3-0.6b", num_hidden_layers=2), compile=False)
    with counting() as counts:
        learner.forward_backward(chats(16, 300, 200, shared=True), CrossEntropy())
    assert counts.waits == 0 < counts.launches
