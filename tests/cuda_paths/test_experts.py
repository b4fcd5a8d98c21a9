"""Mixtures of experts while sampling."""

from unittest.mock import patch

import pytest
import torch
from tiny import tiny_model

from burnish.kernels import grouped_matmul as kernel
from burnish.sampling.engine.experts import grouped, plain_experts

_UNGATED = {"layers_block_type": ["moe"], "n_routed_experts": 4, "moe_intermediate_size": 16, "num_experts_per_tok": 2}


@pytest.mark.interpreted
@pytest.mark.parametrize(
    ("architecture", "options"),
    [("qwen3_moe", {}), ("gpt_oss", {}), ("nemotron_h", _UNGATED)],
    ids=["gated", "transposed with biases", "ungated"],
)
@torch.no_grad()
def test_grouped_experts_give_the_models_own_logits_and_leave_no_trace(architecture, options):
    model, tokens = tiny_model(architecture, **options), torch.arange(7)[None]
    for parameter in model.parameters():
        parameter.normal_(0, 0.3)  # biases start at zero
    config, expected = dict(vars(model.config)), model(tokens, use_cache=False).logits
    with grouped(plain_experts(model)), patch.object(kernel, "grouped_matmul", wraps=kernel.grouped_matmul) as spy:
        found = model(tokens, use_cache=False).logits
    assert spy.called
    torch.testing.assert_close(found, expected)
    assert vars(model.config) == config


@pytest.mark.interpreted
@torch.no_grad()
def test_the_compiler_traces_grouped_experts_whole():
    model, states = tiny_model("gpt_oss"), torch.randn(1, 5, 32)
    mixture = model.model.layers[0].mlp
    with grouped(plain_experts(model)):
        found = torch.compile(mixture, fullgraph=True, dynamic=True, backend="aot_eager")(states)
    torch.testing.assert_close(found, mixture(states))
