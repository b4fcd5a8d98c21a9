"""The numbers of the kernels that Inductor generates for FlexAttention, forward and backward."""

import numpy as np
import pytest
import torch
import triton.language as tl
from cuda_paths.shapes import CUDA
from torch._inductor.runtime.triton_helpers import libdevice
from torch.nn.attention.flex_attention import BlockMask

from burnish.kernels import flex
from burnish.kernels.attention import Scoring, Window
from burnish.kernels.sdpa import BlockAttention
from burnish.kernels.selection import disagreement
from burnish.kernels.tree import build_tree

pytestmark = pytest.mark.interpreted


@pytest.fixture(autouse=True)
def _interpretable(monkeypatch):
    monkeypatch.setattr(libdevice, "tanh", lambda x: 1 - 2 / (tl.exp(2 * x) + 1))  # the interpreter has no libdevice
    # The mask's lists are transposed by torch's own kernels, which compute only on the host.
    from_blocks = BlockMask.from_kv_blocks

    def on_host(*lists, **options):
        return from_blocks(*(values.cpu() for values in lists), **options).to(CUDA)

    monkeypatch.setattr(BlockMask, "from_kv_blocks", on_host)
    monkeypatch.setattr(torch._dynamo.config, "specialize_float", True)
    monkeypatch.setattr(torch._inductor.config.triton, "autotune_pointwise", False)


@pytest.mark.parametrize(
    ("kind", "window", "softcap"),
    [
        (flex.FlexAttention, Window(), None),
        pytest.param(flex.FlexAttention, Window(150), 2.0, marks=pytest.mark.slow),
        pytest.param(flex.SmallBlockFlexAttention, Window(150), 2.0, marks=pytest.mark.slow),
    ],
    ids=["plain", "window and cap", "small blocks"],
)
def test_outputs_and_gradients_match_plain_attention(kind, window, softcap):
    """The tree has blocks that are wholly visible, partly visible and hidden."""
    rng = np.random.default_rng(0)
    stem = rng.integers(1, 99, 140)
    tree = build_tree([*(np.concatenate([stem, rng.integers(1, 99, n)]) for n in (130, 60)), np.arange(100, 140)])
    tree = tree.padded(flex.padded_length(len(tree)))
    torch.manual_seed(0)
    inputs = [torch.randn(1, heads, len(tree), 16) for heads in (2, 1, 1)]
    upstream = torch.randn(1, 2, len(tree), 16).transpose(1, 2)

    def run(kind, device):
        leaves = [values.to(device, copy=True).requires_grad_() for values in inputs]
        output = kind(tree, device, window)(None, *leaves, Scoring(0.2, softcap=softcap))
        return [x.detach().cpu() for x in (output, *torch.autograd.grad(output, leaves, upstream.to(device)))]

    for found, plain in zip(run(kind, CUDA), run(BlockAttention, torch.device("cpu")), strict=True):
        assert disagreement(found, plain) < 1e-5
