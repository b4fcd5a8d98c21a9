"""The choice of tokens against its plain twin, which sorts the vocabulary and inverts it whole in fp64."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from plain import seeds

from burnish import SamplingParams
from burnish.sampling.choice import SamplingTensors, choose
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


def chosen(logits, params, uniforms, device):
    requests = [Request(PROMPT, each, 1, np.random.default_rng(0)) for each in params]
    settings = SamplingTensors.of(requests, logits.shape[1], torch.device(device))
    found = choose(
        logits.to(device, copy=True), settings, torch.tensor(uniforms, dtype=torch.float64)[:, None].to(device)
    )
    return [x[:, 0].cpu() for x in found]


PARAMS = st.builds(
    SamplingParams,
    temperature=st.sampled_from([1.0, 0.0, 0.3, 2.0]),
    top_k=st.sampled_from([0, 1, 7, 5000]),
    top_p=st.sampled_from([1.0, 0.9, 0.4, 1e-6]),
    min_p=st.sampled_from([None, 0.05, 1.0]),
    repetition_penalty=st.sampled_from([1.0, 1.0, 1.5]),
)


@pytest.mark.parametrize("size", [3, 1023, 1024, 3000])
@given(seed=seeds, params=st.lists(PARAMS, min_size=1, max_size=6))
def test_each_row_gets_the_plain_token_and_the_learners_logprob(size, device, seed, params):
    rng = np.random.default_rng(seed)
    logits, uniforms = torch.tensor(3 * rng.standard_normal((len(params), size))).float(), rng.random(len(params))
    for row, each, uniform, token, logprob in zip(
        logits, params, uniforms, *chosen(logits, params, uniforms, device), strict=True
    ):
        assert token == torch.searchsorted(plain_probabilities(row, each).cumsum(0), uniform, right=True)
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
