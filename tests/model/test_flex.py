"""FlexAttention against its twin. A CPU has only its forward pass, so gradients are compared on a GPU alone."""

import pytest
import torch
from plain import forest
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from burnish.kernels import flex
from burnish.kernels.attention import Scoring, Window
from burnish.kernels.sdpa import BlockAttention
from burnish.kernels.tree import build_tree

pytestmark = [pytest.mark.device, pytest.mark.filterwarnings("ignore:flex_attention called without")]
WINDOWS = [Window(), Window(150), Window(200, chunked=True)]


def padded_tree(seed, **options):
    tree = build_tree([sequence.tokens for sequence in forest(seed, **options)])
    return tree.padded(flex.padded_length(len(tree)))


def dense(counts, indices):
    listed = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    return torch.zeros_like(listed).scatter(-1, indices.long(), listed)


@pytest.mark.parametrize("window", WINDOWS, ids=str)
@pytest.mark.parametrize("seed", range(4))
def test_blocks_found_on_the_host_cover_torchs_own(window, seed, device):
    tree = padded_tree(seed, longest=500)
    ours = flex.block_mask(tree, torch.device(device), window)
    exact = create_block_mask(ours.mask_mod, None, None, len(tree), len(tree), device)
    (some, full), (exact_some, exact_full) = (
        (dense(mask.kv_num_blocks, mask.kv_indices), dense(mask.full_kv_num_blocks, mask.full_kv_indices))
        for mask in (ours, exact)
    )
    assert torch.equal(full, exact_full)
    assert not (some & full).any()
    assert (some >= exact_some).all()
    assert torch.equal(some, exact_some) or window.size


@pytest.mark.parametrize("window", WINDOWS, ids=str)
@pytest.mark.parametrize("extra", ["nothing", "softcap", "sinks"])
@torch._dynamo.config.patch(specialize_float=True)
def test_flex_gives_what_the_blocks_give(window, extra, device, monkeypatch):
    on_gpu = device != "cpu"
    if not on_gpu:
        monkeypatch.setattr(flex, "_kernel", lambda: flex_attention)
    torch.compiler.reset()
    torch.manual_seed(0)
    tree = padded_tree(1, count=4, longest=300)
    inputs = [torch.randn(1, heads, len(tree), 64, device=device, requires_grad=on_gpu) for heads in (4, 2, 2)]
    sinks = torch.randn(4, device=device) if extra == "sinks" else None
    scoring = Scoring(0.2, softcap=2.0 if extra == "softcap" else None, sinks=sinks)
    found, expected = (
        kind(tree, torch.device(device), window)(None, *inputs, scoring)
        for kind in (flex.FlexAttention, BlockAttention)
    )
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    if on_gpu:
        gradients = [torch.autograd.grad(output.sin().sum(), inputs) for output in (found, expected)]
        torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)
