"""The GPU's way of decoding, with real numbers: the Triton kernel interpreted on a CPU, and a trace for each graph.

Like a CUDA graph, a trace freezes control flow and the tensors that it reads.
"""

import pytest
import torch
from decoders import engine_sampler, generate_sampler, tokens_of
from plain import forest
from tiny import tiny_model
from torch.fx.experimental.proxy_tensor import make_fx

from burnish import Learner, SamplingParams
from burnish.model.memory.limits import EngineLimits
from burnish.objectives import CrossEntropy
from burnish.sampling.engine import model_runner

pytestmark = pytest.mark.interpreted
SMALL = {"num_attention_heads": 2, "num_key_value_heads": 1}


def trace(step):
    return make_fx(step)()


@pytest.fixture
def samplers(monkeypatch):
    monkeypatch.setattr("burnish.kernels.paged_attention._ENOUGH_PROGRAMS", 1)

    def make(policy, recorder=trace, pages=None):
        monkeypatch.setattr(model_runner, "CudaRecorder", lambda: recorder)
        replayed = engine_sampler(policy, EngineLimits(4, steps_per_launch=3, lookahead=True), pages=pages)
        replayed._decoder._runner._is_probed = False
        return replayed, generate_sampler(policy)

    return make


def assert_same_tokens(pair, seed, max_tokens=7, **options):
    prompts = [sequence.tokens for sequence in forest(seed, count=2, longest=20)]
    params = SamplingParams(max_tokens, stop_tokens=range(4), seed=seed, **options)
    found, expected = (tokens_of(sampler.generate(prompts, params, 2)) for sampler in pair)
    assert found == expected


def test_graphs_outlast_the_cache_and_follow_the_weights(samplers):
    model = tiny_model("gemma2", attn_implementation="eager", **SMALL)  # transformers 5.17's SDPA ignores the soft cap
    learner = Learner(model, device="cpu", bf16=False)
    pair = samplers(learner.policy)
    assert_same_tokens(pair, 0)
    learner.forward_backward(forest(0), CrossEntropy())
    learner.optim_step(learning_rate=0.05)
    assert_same_tokens(pair, 1)
    assert pair[0].stats.graph_captures == 2
    assert_same_tokens(pair, 2, top_k=5, repetition_penalty=1.2)
    assert pair[0].stats.graph_captures == 4


def test_graphs_follow_a_snapshot_that_is_taken_again(samplers):
    learner = Learner(tiny_model(num_hidden_layers=1, **SMALL), device="cpu", bf16=False)
    learner.snapshot("old")
    pair = samplers(learner.policy_of("old"))
    assert_same_tokens(pair, 0)
    learner.forward_backward(forest(0), CrossEntropy())
    learner.optim_step(learning_rate=0.1)
    learner.snapshot("old")
    assert_same_tokens(pair, 0)


@pytest.mark.warns("Memory limits")
def test_replayed_requests_are_preempted_and_resumed(samplers):
    pair = samplers(Learner(tiny_model(num_hidden_layers=1, **SMALL), device="cpu", bf16=False).policy, pages=7)
    found, expected = (tokens_of(sampler.generate([[1, 2, 3]], SamplingParams(36, seed=0), 3)) for sampler in pair)
    assert found == expected
    assert pair[0].stats.preemptions


@pytest.mark.warns("cannot be replayed as a graph, so sampling is slower: its hidden states are 100.0% off")
def test_a_replay_that_is_wrong_is_dropped(samplers):
    def wrong(step):
        replay = trace(step)
        return lambda: 2 * replay()

    assert_same_tokens(samplers(Learner(tiny_model(**SMALL), device="cpu", bf16=False).policy, wrong), 0)


@pytest.mark.warns("attention kernel is not used, so sampling is much slower: its hidden states are")
def test_a_kernel_that_is_wrong_is_dropped(samplers, monkeypatch):
    monkeypatch.setattr("burnish.kernels.paged_attention.paged_attention", lambda q, *_: torch.zeros_like(q))
    assert_same_tokens(samplers(Learner(tiny_model(**SMALL), device="cpu", bf16=False).policy), 0)
