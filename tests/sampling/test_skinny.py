"""The compiled product of a few rows against torch's own."""

import shutil

import numpy as np
import pytest
import torch
from tiny import tiny_model

from burnish import Learner, Sampler, SamplingParams, Sequence
from burnish.sampling import skinny

needs_kernel = pytest.mark.skipif(
    not shutil.which("gcc") or torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"),
    reason="needs gcc and AVX2",
)


@needs_kernel
@pytest.mark.parametrize("rows", [0, 1, 15, 16, 17, 40])
@pytest.mark.parametrize(("size", "depth"), [(1, 8), (6, 16), (53, 40), (200, 576)])
def test_the_kernel_equals_a_plain_product(rows, size, depth):
    product = skinny.streaming_product()
    assert product is not skinny.transposed_product
    inputs, weight = torch.randn(rows + size, depth, generator=torch.Generator().manual_seed(0)).split([rows, size])
    torch.testing.assert_close(product(inputs, weight), inputs @ weight.T, atol=1e-4, rtol=1e-5)


@needs_kernel
def test_samples_from_the_kernel_have_the_learners_logprobs(monkeypatch):
    monkeypatch.setattr(skinny, "_STREAMED_FROM", 0)
    learner = Learner(tiny_model(attention_bias=True), device="cpu", bf16=False)
    for completion in Sampler(learner.policy).generate([[1, 2, 3]], SamplingParams(6), n=3)[0]:
        [scores] = learner.forward([Sequence.from_completion([1, 2, 3], completion.tokens)])
        np.testing.assert_allclose(completion.logprobs, scores.logprobs, atol=1e-4)


@needs_kernel
def test_without_a_compiler_it_falls_back_and_says_so(monkeypatch, caplog):
    monkeypatch.setenv("CC", "no-such-compiler")
    assert skinny.streaming_product.__wrapped__() is skinny.transposed_product
    assert "C compiler" in caplog.text
