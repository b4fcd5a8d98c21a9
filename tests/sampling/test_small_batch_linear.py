"""The compiled product of a few rows against torch's own."""

import shutil

import numpy as np
import pytest
import torch
from tiny import tiny_model

from burnish import Learner, Sampler, SamplingParams, Sequence
from burnish.kernels import small_batch_linear


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=str)
def dtype(request):
    if not (shutil.which("gcc") and small_batch_linear.has_instructions(request.param)):
        pytest.skip("needs gcc, and AVX2 for fp32 or AVX-512 BF16 for bf16")
    return request.param


@pytest.mark.parametrize("rows", [0, 1, 15, 16, 17, 32, 40])
@pytest.mark.parametrize(("size", "depth"), [(1, 8), (6, 16), (53, 40), (200, 576)])
def test_the_kernel_equals_a_plain_product(rows, size, depth, dtype):
    product, depth = small_batch_linear.streaming_product(dtype), depth * 4 // dtype.itemsize
    assert product is not small_batch_linear.transposed_product
    inputs, weight = torch.randn(rows + size, depth, generator=torch.Generator().manual_seed(0)).split([rows, size])
    inputs, weight = inputs.to(dtype), weight.to(dtype)
    found, rounding = product(inputs, weight), max(1e-5, torch.finfo(dtype).eps / 2)
    assert found.dtype == dtype
    torch.testing.assert_close(found.float(), inputs.float() @ weight.float().T, atol=1e-4, rtol=rounding)


def test_samples_from_the_kernel_have_the_learners_logprobs(monkeypatch, dtype):
    monkeypatch.setattr(small_batch_linear, "_STREAMED_FROM", 0)
    learner = Learner(tiny_model(attention_bias=True), device="cpu", bf16=dtype == torch.bfloat16)
    for completion in Sampler(learner.policy).generate([[1, 2, 3]], SamplingParams(6), n=3)[0]:
        [scores] = learner.forward([Sequence.from_completion([1, 2, 3], completion.tokens)])
        np.testing.assert_allclose(completion.logprobs, scores.logprobs, atol=1e-4 if dtype == torch.float32 else 0.05)


def test_without_a_compiler_it_falls_back_and_says_so(monkeypatch, caplog, dtype):
    monkeypatch.setenv("CC", "no-such-compiler")
    assert small_batch_linear.streaming_product.__wrapped__(dtype) is small_batch_linear.transposed_product
    assert "C compiler" in caplog.text
