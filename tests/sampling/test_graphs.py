"""Replayed decoding. On a CPU, a trace stands in for a CUDA graph: it too freezes control flow and addresses."""

import pytest
import torch
from plain import forest
from tiny import tiny_model
from torch.fx.experimental.proxy_tensor import make_fx

from burnish import Learner, Sampler, SamplingParams
from burnish.objectives import CrossEntropy
from burnish.sampling.engine import Engine
from burnish.sampling.graphs import CudaRecorder, Graphs
from burnish.sampling.scheduler import Pace
from burnish.sampling.stock import StockLoop

pytestmark = pytest.mark.device


@pytest.fixture
def record(device):
    return CudaRecorder() if device != "cpu" else lambda step: make_fx(step)()


def samplers(policy, record):
    replayed, plain = Sampler(policy), Sampler(policy)
    replayed._decoder, plain._decoder = Engine(policy, Pace(max_rows=8, burst=4, bucket=32)), StockLoop(policy)
    replayed._decoder._graphs = Graphs(policy, replayed._decoder._cache, lambda: record)
    return replayed, plain


def assert_same_tokens(pair, seed, longest=20, **options):
    prompts = [sequence.tokens for sequence in forest(seed, count=3, longest=longest)]
    params = SamplingParams(40, stop_tokens={0, 1}, seed=seed, **options)
    found, expected = ([c.tokens.tolist() for g in s.generate(prompts, params, 3) for c in g] for s in pair)
    assert found == expected


@pytest.mark.parametrize("architecture", ["qwen3", "gemma2"])
def test_graphs_are_reused_and_follow_the_weights_and_the_cache(architecture, record, device):
    recorded = []

    def counting(step):
        recorded.append(step)
        return record(step)

    learner = Learner(tiny_model(architecture), device=device, bf16=False)
    pair = samplers(learner.policy, counting)
    for _ in range(2):
        assert_same_tokens(pair, 0)
    count = len(recorded)
    assert_same_tokens(pair, 0)
    assert len(recorded) == count > 0
    learner.forward_backward(forest(0), CrossEntropy())
    learner.optim_step(learning_rate=0.05)
    assert_same_tokens(pair, 0)
    assert_same_tokens(pair, 1, longest=150, top_k=5, repetition_penalty=1.2)  # the cache grows
    assert_same_tokens(pair, 0)
    assert pair[0]._decoder._graphs.active


def test_a_replay_that_is_wrong_is_dropped_with_one_message(record, device, caplog):
    def wrong(step):
        replay = record(step)
        return lambda: 2 * replay()

    pair = samplers(Learner(tiny_model(), device=device, bf16=False).policy, wrong)
    assert_same_tokens(pair, 0)
    assert (
        caplog.text.count("cannot be replayed as a graph, so sampling is slower: its hidden states are 100.0% off") == 1
    )


def test_a_model_that_reads_tensors_on_the_host_is_decoded_step_by_step(record, device, caplog):
    model = tiny_model()
    model.model.norm.register_forward_hook(lambda module, args, output: output * bool(torch.isfinite(output).all()))
    pair = samplers(Learner(model, device=device, bf16=False).policy, record)
    assert_same_tokens(pair, 0)
    assert caplog.text.count("cannot be replayed as a graph") == 1
