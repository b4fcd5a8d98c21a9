"""Runs a mixture's experts as grouped Triton products, which any card can capture in a graph.

transformers' own ways either wait for the device or copy an expert's weights for every token, except on Hopper.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ExpertsInterface

_NAME = "burnish"
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def plain_experts(model: nn.Module) -> list[nn.Module]:
    """Find the experts that go through transformers' interface, unless any are quantized and have their own kernels."""
    found: list[Any] = [m for m in model.modules() if hasattr(m, "has_gate") and hasattr(m, "is_transposed")]
    return found if all(getattr(experts.down_proj, "dtype", None) in _DTYPES for experts in found) else []


@contextmanager
def grouped(experts: list[Any]) -> Iterator[None]:
    """Send these experts through the grouped product, and give them back afterwards. There is no backward pass."""
    configs = {id(module.config): module.config for module in experts}.values()
    originals = [config._experts_implementation for config in configs]
    if experts:
        import burnish.kernels.grouped_matmul  # noqa: F401  (an operator cannot be defined while a layer is traced)
    for config in configs:
        config._experts_implementation = {"": _NAME}  # in this form, the configs inside it keep their own
    try:
        yield
    finally:
        for config, original in zip(configs, originals, strict=True):
            config._experts_implementation = {"": original}


def _forward(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """[T, H] states, each with [T, k] experts and their weights -> [T, H]. Models pass these by transformers' names."""
    from burnish.kernels.grouped_matmul import grouped_matmul, sort_pairs  # only a GPU build of torch has Triton

    chosen = top_k_index.flatten()
    order, offsets = sort_pairs(chosen, experts.num_experts)

    def project(name: str, inputs: Tensor) -> Tensor:
        weights = getattr(experts, name)
        weights = weights if experts.is_transposed else weights.mT
        outputs = grouped_matmul(inputs.to(weights.dtype), weights, order, offsets)
        return outputs + getattr(experts, f"{name}_bias")[chosen] if experts.has_bias else outputs

    if experts.has_gate:
        inner = experts._apply_gate(project("gate_up_proj", hidden_states))
    else:
        inner = experts.act_fn(project("up_proj", hidden_states))
    outputs = project("down_proj", inner)
    if getattr(experts, "has_post_expert_norm", False):
        outputs = experts._apply_post_expert_norm(outputs, chosen)
    return (outputs.unflatten(0, top_k_index.shape) * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)


ExpertsInterface.register(_NAME, _forward)
