"""Peaks of torch's allocator, uncompiled. Running out of memory and retrying is a warning, and so a failure."""

import pytest
import torch
from cuda_paths.counters import peak_gib
from cuda_paths.shapes import CUDA, chats, in_four_bits, lora, shaped_model

from burnish import Learner
from burnish.kernels.attention import Scoring, Window
from burnish.kernels.sdpa import SuffixAttention
from burnish.model.hardware import choose_dtype
from burnish.objectives import CrossEntropy

card = pytest.mark.card


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        pytest.param("qwen3-0.6b", "full", marks=card("T4")),
        pytest.param("qwen3-8b", "lora", marks=card("4090")),
        pytest.param("qwen3-8b", "qlora", marks=card("4080")),
        pytest.param("qwen3-4b", "full", marks=card("H100")),
    ],
)
def test_the_largest_models_of_a_card_train_on_2048_tokens(name, mode):
    dtype = torch.float32 if mode == "full" else choose_dtype(CUDA, None)
    model = in_four_bits(name, dtype) if mode == "qlora" else shaped_model(name, dtype)
    learner = Learner(model, compile=False, peft_config=None if mode == "full" else lora())
    for _ in range(2):
        learner.forward_backward(chats(2, 1024, 1024), CrossEntropy())
        learner.optim_step(learning_rate=1e-5)
    assert torch.cuda.memory_stats()["num_ooms"] == 0


@card("T4")
def test_a_long_example_trains_in_fp32():
    learner = Learner(shaped_model("qwen3-0.6b"), bf16=False, compile=False)
    learner.forward_backward(chats(1, 4096, 4096), CrossEntropy())
    assert peak_gib() < 12


@card("T4", "H100")
@pytest.mark.parametrize("kind", ["causal", "after a prompt", "window", "softcap", "sinks"])
def test_plain_attention_takes_memory_in_proportion_to_the_length(kind):
    def peak(length):
        size, dtype = length // 4 if kind == "after a prompt" else length, choose_dtype(CUDA, None)
        shapes = (16, size), (8, length), (8, length)
        inputs = [torch.empty(1, *shape, 128, device=CUDA, dtype=dtype, requires_grad=True) for shape in shapes]
        sinks = torch.empty(16, device=CUDA) if kind == "sinks" else None
        attention = SuffixAttention(length, size, CUDA, Window(length // 2 if kind == "window" else None))
        torch.cuda.reset_peak_memory_stats()
        attention(None, *inputs, Scoring(0.1, 0.0, 50.0 if kind == "softcap" else None, sinks)).sum().backward()
        return peak_gib()

    assert peak(16384) < 2.1 * peak(8192) < 4
