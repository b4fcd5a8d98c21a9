"""Offloaded inputs and tiled MLPs in sharded and in compiled layers. `make test-parallel` runs these."""

import pytest
import torch
from learner_steps import next_norm, save
from peft import LoraConfig
from plain import distance, forest, plain_gradient, take_gradient
from ranks import on_ranks
from savings import force_savings
from tiny import tiny_model
from torch import nn
from torch._dynamo.utils import counters

from burnish import Learner, Parallel
from burnish.model.memory.tiling import TiledForward
from burnish.objectives import CrossEntropy


@pytest.mark.parametrize("parallel", [Parallel(shard=True), Parallel(tensor=2)], ids=["fsdp", "tensor"])
def test_two_ranks_make_the_plain_update(tmp_path, parallel):
    folder = save(tmp_path)

    def norms(parallel, adapted, **savings):
        torch.manual_seed(0)
        adapter = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False) if adapted else None
        learner = force_savings(Learner(folder, bf16=False, peft_config=adapter, parallel=parallel), **savings)
        assert len(learner.policy.mlps) == 2
        return [next_norm(learner) for _ in range(2)]

    def work():
        return [
            norms(parallel, adapted, recomputed=1 + adapted, offloaded=True, mlp_tile=4) for adapted in (False, True)
        ]

    assert on_ranks(2, work) == [[pytest.approx(norms(None, adapted), rel=1e-4) for adapted in (False, True)]] * 2


def test_compiled_tiles_give_the_plain_gradient_and_compile_once_for_all_lengths():
    learner = Learner(tiny_model("qwen3"), bf16=False, compile=True)
    assert learner.policy.kernels.forwards
    force_savings(learner, recomputed=2, offloaded=True, mlp_tile=30)
    num_graphs = []
    for seed, longest in enumerate([100, 30, 60]):
        sequences = forest(seed, longest=longest)
        learner.forward_backward(sequences, CrossEntropy())
        assert distance(take_gradient(learner.model), plain_gradient(learner.model, sequences)) < 1e-4
        num_graphs.append(counters["stats"]["unique_graphs"])
    assert num_graphs == num_graphs[:1] * 3


def test_compiled_tiles_draw_the_same_dropout_in_both_passes():
    class Dropped(nn.Linear):
        def forward(self, rows):
            return super().forward(nn.functional.dropout(rows))

    whole = torch.rand(2, 10, 8, requires_grad=True)
    output = TiledForward(Dropped(8, 8, bias=False), 40, compiled=True)(whole)
    output.sum().backward()
    torch.testing.assert_close((whole * whole.grad).sum(-1), output.sum(-1))  # linear, but only under one mask
