"""The choice of tokens against its plain twin, which sorts the vocabulary and works in fp64."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from plain import seeds

from burnish import SamplingParams
from burnish.sampling.choice import SamplingTensors, choose, uniforms_per_token
from burnish.sampling.request import Request
from burnish.sequence import Prompt

pytestmark = pytest.mark.device
PROMPT = Prompt.of([0, 1, 1, 2])


def plain_probabilities(logits, params):
    logits = logits.double().clone()
    seen, penalty = logits[PROMPT.tokens], params.repetition_penalty
    logits[PROMPT.tokens] = torch.where(seen < 0, seen * penalty, seen / penalty)
    probs, order = (logits / (params.temperature or 1)).softmax(-1).sort(descending=True, stable=True)
    probs[(params.top_k or len(probs)) if params.temperature else 1 :] = 0
    if params.top_p < 1:
        probs[probs.cumsum(0) - probs >= params.top_p * probs.sum()] = 0
    probs[probs < (params.min_p or 0) * probs[0]] = 0
    return torch.zeros_like(probs).scatter(0, order, probs / probs.sum())


def plain_token(probs, uniforms):
    start = 0
    for size, uniform in zip((1024, 32, 1)[-len(uniforms) :], uniforms, strict=True):
        parts = probs.split(size)
        ends = torch.stack([part.sum() for part in parts]).cumsum(0)
        index = int(torch.searchsorted(ends, uniform * ends[-1], right=True))
        start, probs = start + index * size, parts[index]
    return start


def chosen(logits, params, uniforms, device):
    """One uniform for a row serves every stage."""
    requests = [Request(PROMPT, each, 1, np.random.default_rng(0)) for each in params]
    settings = SamplingTensors.of(requests, logits.shape[1], torch.device(device))
    uniforms = torch.tensor(uniforms, dtype=torch.float64).view(len(logits), -1)
    uniforms = uniforms.expand(-1, uniforms_per_token(logits.shape[1])).to(device)
    return [x[:, 0].cpu() for x in choose(logits.to(device, copy=True), settings, uniforms)]


PARAMS = st.builds(
    SamplingParams,
    temperature=st.sampled_from([1.0, 0.0, 0.3, 2.0]),
    top_k=st.sampled_from([0, 1, 7, 5000]),
    top_p=st.sampled_from([1.0, 0.9, 0.4, 1e-6]),
    min_p=st.sampled_from([None, 0.05, 1.0]),
    repetition_penalty=st.sampled_from([1.0, 1.0, 1.5]),
)


@pytest.mark.parametrize("size", [3, 1024, 2048, 3000])
@given(seed=seeds, params=st.lists(PARAMS, min_size=1, max_size=6))
def test_each_row_gets_the_plain_token_and_the_learners_logprob(size, device, seed, params):
    rng = np.random.default_rng(seed)
    logits = torch.tensor(3 * rng.standard_normal((len(params), size))).float()
    uniforms = rng.random((len(params), uniforms_per_token(size)))
    for row, each, uniform, token, logprob in zip(
        logits, params, uniforms, *chosen(logits, params, uniforms, device), strict=True
    ):
        assert token == plain_token(plain_probabilities(row, each), uniform)
        assert abs(logprob - (row / (each.temperature or 1)).log_softmax(-1)[token]) < 2e-5


def test_the_extreme_draws_never_give_a_token_that_is_ruled_out(device):
    logits = torch.full((2, 2500), -torch.inf)
    logits[:, [1030, 2047]] = 0
    tokens, _ = chosen(logits, [SamplingParams()] * 2, [0.0, 1 - 2.0**-53], device)
    assert tokens.tolist() == [1030, 2047]


def test_a_rare_token_keeps_its_share(device):
    logits = torch.full((3, 3000), -torch.inf)
    logits[:, 0], logits[:, 2000], logits[:, 2999] = 0, np.log(1e-10), 0
    tokens, _ = chosen(logits, [SamplingParams()] * 3, [0.5 - 3e-11, 0.5, 0.5 + 3e-11], device)
    assert tokens.tolist() == [0, 2000, 2999]


@pytest.mark.parametrize("params", [SamplingParams(top_k=2), SamplingParams(top_p=0.5)], ids=["top_k", "top_p"])
def test_tokens_that_tie_at_a_filters_edge_are_all_kept(params, device):
    logits = torch.tensor([0.1, 0.25, 0.4, 0.25]).log().expand(50, 4)
    tokens, _ = chosen(logits, [params] * 50, np.linspace(0, 0.99, 50), device)
    assert set(tokens.tolist()) == {1, 2, 3}


def test_tokens_of_a_large_vocabulary_follow_their_distribution(device):
    rng, places = np.random.default_rng(0), [0, 1, 31, 32, 1023, 1024, 1500, 2048, 2099]
    logits = torch.full((2100,), -torch.inf)
    logits[places] = torch.tensor(rng.standard_normal(9)).float()
    tokens, _ = chosen(logits.expand(5000, -1), [SamplingParams()] * 5000, rng.random((5000, 3)), device)
    expected = 5000 * logits.softmax(0).numpy()
    assert np.all(np.abs(np.bincount(tokens, minlength=2100) - expected) <= 4 * np.sqrt(expected))


def test_rounding_in_the_logits_seldom_changes_a_token(device):
    """Another batch sums in another order."""
    rng = np.random.default_rng(0)
    logits, uniforms = torch.tensor(2 * rng.standard_normal((300, 30000))).float(), rng.random((300, 3))
    noisy = logits + 1e-3 * torch.tensor(rng.standard_normal(logits.shape)).float()
    first, second = (chosen(each, [SamplingParams()] * 300, uniforms, device)[0] for each in (logits, noisy))
    assert (first != second).sum() <= 6
