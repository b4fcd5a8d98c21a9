"""Linear layers for a handful of rows on a CPU."""

from functools import partial

import torch
from torch import Tensor, nn

from burnish.model.layers import Forwards


def skinny_linears(model: nn.Module) -> Forwards:
    """Forwards that compute (W x')' rather than x W'. BLAS repacks its second operand on every call, and at
    decoding sizes repacking the weights takes longer than multiplying by them."""
    plain = [m for m in model.modules() if type(m) is nn.Linear and "forward" not in vars(m)]
    return {module: partial(_linear, module.weight, module.bias) for module in plain}


def _linear(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    outputs = torch.mm(weight, inputs.reshape(-1, weight.shape[1]).t()).t().contiguous()
    if bias is not None:
        outputs += bias
    return outputs.view(*inputs.shape[:-1], len(weight))
