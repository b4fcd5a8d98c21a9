"""Merges LoRA into a second copy of the weights, so that a linear layer decodes with one product instead of three.

Where that copy would take much memory, and for every layer that is not plain LoRA on a plain linear layer, peft's own
forward runs, as it does in the learner. The model's weights are only read.
"""

from typing import Any

import torch
from torch import Tensor, nn

from burnish.kernels.selection import Forwards
from burnish.model.load import has_adapter
from burnish.model.memory.limits import can_merge_adapters
from burnish.model.policy import Policy

_SPACING = {torch.bfloat16: 2**16, torch.float16: 2**13}  # in units of the last bit of fp32


class MergedAdapters:
    """Holds the merged weights, and `forwards` that use them. Build and refresh it inside `policy.running()`."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        inside = {module for layer in policy.layers for module in layer.modules()}
        self._layers = [layer for layer in adapted_layers(policy.model) if layer in inside]
        self._merged: dict[Any, nn.Linear] = {}
        self.refresh()

    @property
    def forwards(self) -> Forwards:
        # A compiled layer checks a method by its code, so all layers share one build. A `partial` would need one each.
        return {layer: merged.forward for layer, merged in self._merged.items()}

    def refresh(self) -> None:
        """Take up the present weights. The copy keeps its addresses unless `adapter_settings` have changed."""
        plain = list(filter(_is_plain, self._layers))
        size = sum(layer.base_layer.weight.nbytes for layer in plain)
        if not can_merge_adapters(size, self._policy.spare_memory):
            plain = []
        self._merged = {layer: self._merged.get(layer) or _empty_like(layer.base_layer) for layer in plain}
        # With the same draws each time, the copy depends on the weights alone, and a resumed run repeats.
        generator = torch.Generator(self._policy.device).manual_seed(0)
        for layer, merged in self._merged.items():
            _merge(layer, merged.weight, generator)
            merged.bias = layer.base_layer.bias


def adapted_layers(model: nn.Module) -> list[Any]:
    if not has_adapter(model):
        return []
    from peft.tuners.tuners_utils import BaseTunerLayer

    return [module for module in model.modules() if isinstance(module, BaseTunerLayer)]


def adapter_settings(layers: list[Any]) -> object:
    """Return what adapted layers read beside tensors. A caller can switch these without changing a weight."""
    return [(m.disable_adapters, m.merged, [*m.active_adapters], dict(getattr(m, "scaling", {}))) for m in layers]


def _empty_like(base: nn.Linear) -> nn.Linear:
    linear = nn.Linear(base.in_features, base.out_features, bias=False, device="meta")
    linear.weight = nn.Parameter(torch.empty_like(base.weight), requires_grad=False)
    return linear


def _is_plain(layer: Any) -> bool:
    """Whether the layer computes x (W + scale B A)' + b, and nothing else."""
    from peft.tuners import lora

    if type(layer) is not lora.Linear or type(layer.base_layer) is not nn.Linear:
        return False
    weight, names = layer.base_layer.weight, layer.active_adapters
    is_dense = type(weight) is nn.Parameter and weight.dtype in (torch.float32, *_SPACING)
    is_one = len(names) == 1 and names[0] in layer.lora_A and not (layer.disable_adapters or layer.merged)
    return is_dense and is_one and names[0] not in layer.lora_variant and layer.lora_B[names[0]].bias is None


@torch.no_grad()
def _merge(layer: Any, merged: Tensor, generator: torch.Generator) -> None:
    [name] = layer.active_adapters
    factors = layer.lora_B[name].weight.float(), layer.lora_A[name].weight.float()
    exact = merged.copy_(layer.base_layer.weight).float().addmm_(*factors, alpha=layer.scaling[name])
    if spacing := _SPACING.get(merged.dtype):
        # Rounding to the nearest would erase a young adapter, whose update is far below the dtype's spacing. Adding
        # random low bits and cutting them off rounds up with just the probability that keeps it, on average.
        bits = exact.view(torch.int32)
        bits += torch.empty_like(bits).random_(spacing, generator=generator)
        bits &= -spacing
        merged.copy_(exact)
