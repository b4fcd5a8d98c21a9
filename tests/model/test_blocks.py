import numpy as np
import pytest
import torch
from plain import forest

from burnish.kernels import sdpa
from burnish.kernels.attention import Scoring, Window
from burnish.kernels.sdpa import BlockAttention, SuffixAttention
from burnish.kernels.selection import disagreement
from burnish.kernels.tree import build_tree


@pytest.mark.device
@pytest.mark.parametrize("most_keys", [sdpa.MOST_KEYS, 0], ids=["tiles", "sdpa"])
@pytest.mark.parametrize("window", [Window(), Window(70), Window(90, chunked=True)], ids=str)
@pytest.mark.parametrize("seed", range(3))
def test_blocks_give_the_values_and_gradients_of_one_dense_mask(most_keys, window, seed, device, monkeypatch):
    monkeypatch.setattr(sdpa, "MOST_KEYS", most_keys)
    torch.manual_seed(seed)
    tree = build_tree([sequence.tokens for sequence in forest(seed, longest=160)])
    inputs = [
        torch.randn(1, heads, len(tree), size, device=device, requires_grad=True)
        for heads, size in ((6, 8), (2, 8), (2, 4))
    ]
    found = BlockAttention(tree, torch.device(device), window)(None, *inputs, Scoring(0.3))

    keys = np.arange(len(tree))
    visible = (
        (keys <= keys[:, None]) & (keys[:, None] < tree.end) & (tree.positions >= window.first(tree.positions)[:, None])
    )
    mask = torch.tensor(visible, device=device)
    expected = torch.nn.functional.scaled_dot_product_attention(*inputs, mask, scale=0.3, enable_gqa=True).transpose(
        1, 2
    )
    torch.testing.assert_close(found, expected)
    gradients = [torch.autograd.grad(output.sin().sum(), inputs) for output in (found, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.device
@pytest.mark.parametrize("window", [Window(), Window(70), Window(90, chunked=True)], ids=str)
@pytest.mark.parametrize("extra", ["nothing", "softcap", "sinks"])
@pytest.mark.parametrize("suffix", [None, 50], ids=["tree", "suffix"])
def test_bands_of_queries_give_what_whole_blocks_give(suffix, extra, window, device, monkeypatch):
    monkeypatch.setattr(sdpa, "MOST_KEYS", 0)
    torch.manual_seed(0)
    tree, device = build_tree([sequence.tokens for sequence in forest(0, longest=160)]), torch.device(device)
    shapes = (6, suffix or len(tree)), (2, len(tree)), (2, len(tree))
    inputs = [torch.randn(1, *shape, 8, device=device, requires_grad=True) for shape in shapes]
    sinks = [torch.randn(6, device=device, requires_grad=True)] if extra == "sinks" else []
    scoring = Scoring(0.3, 0.0, 2.0 if extra == "softcap" else None, *sinks)

    def run(band):
        monkeypatch.setattr(sdpa, "_BAND", band)
        monkeypatch.setattr(sdpa, "_BAND_WITH_WEIGHTS", band)
        attend = SuffixAttention(len(tree), suffix, device, window) if suffix else BlockAttention(tree, device, window)
        output = attend(None, *inputs, scoring)
        return output, *torch.autograd.grad(output.sin().sum(), inputs + sinks)

    torch.testing.assert_close(run(7), run(len(tree)), atol=1e-4, rtol=1e-4)


def test_a_band_drops_the_same_weights_when_it_is_computed_again(monkeypatch):
    monkeypatch.setattr(sdpa, "_BAND", 7)
    query, key, value = (torch.randn(1, 2, length, 8, requires_grad=True) for length in (20, 60, 60))
    output = SuffixAttention(60, 20, torch.device("cpu"), Window())(None, query, key, value, Scoring(0.3, dropout=0.5))
    # The output is linear in the values, so this holds only if both passes drop the same.
    torch.testing.assert_close((torch.autograd.grad(output.sum(), value)[0] * value).sum(), output.sum())


@pytest.mark.parametrize("spread", [1, 6], ids=["soft", "sharp"])
def test_tiles_in_bf16_are_about_as_exact_as_sdpa(spread, monkeypatch):
    """Sharp attention has large logits, which bf16 could not hold."""
    torch.manual_seed(0)
    tree = build_tree([sequence.tokens for sequence in forest(0, longest=160)])
    given = [(torch.randn(1, n, len(tree), 16) * scale).bfloat16() for n, scale in ((4, spread), (2, spread), (2, 1))]
    pull = torch.randn(1, len(tree), 4, 16).bfloat16()

    def run(most_keys, dtype):
        monkeypatch.setattr(sdpa, "MOST_KEYS", most_keys)
        inputs = [tensor.to(dtype, copy=True).requires_grad_() for tensor in given]
        output = BlockAttention(tree, torch.device("cpu"), Window())(None, *inputs, Scoring(0.3))
        assert output.dtype == dtype
        return output.detach(), *torch.autograd.grad(output, inputs, pull.to(dtype))

    results = run(sdpa.MOST_KEYS, torch.bfloat16), run(0, torch.bfloat16), run(0, torch.float32)
    for tiled, plain, exact in zip(*results, strict=True):
        assert disagreement(tiled, exact) < 2 * disagreement(plain, exact)
