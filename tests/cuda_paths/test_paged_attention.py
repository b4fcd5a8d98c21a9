"""The Triton attention kernel: its numbers under the interpreter, and that it builds for each card."""

import numpy as np
import pytest
import torch
from cuda_paths.counters import counting
from cuda_paths.shapes import CUDA

from burnish import SamplingParams
from burnish.kernels.attention import Scoring, Window
from burnish.kernels.selection import disagreement
from burnish.model.checks import AttentionSpec
from burnish.model.hardware import choose_dtype
from burnish.model.layers import attached
from burnish.sampling.engine.attention import PlainBackend
from burnish.sampling.engine.kv_cache import ATTRIBUTE, KVCache
from burnish.sampling.engine.scheduler import Prefill, ScheduledRequest
from burnish.sampling.request import Request
from burnish.sequence import Prompt

CPU = torch.device("cpu")
# The first two share two pages, which the second reads in the very pass that writes them.
PAGES = [[9, 2, 7, 4, 11, 1, 13], [9, 2, 5], [3], [8, 6, 12]]
PASSES = [[(0, 0, 70), (1, 32, 37), (2, 0, 3), (3, 0, 32)], [(0, 70, 100)], [(2, 3, 4)]]
CACHED = [100, 37, 4, 32]


def triton_backend(device):
    from burnish.sampling.engine.attention import TritonBackend

    return TritonBackend(device)


def attend(backend, device, dtype, heads, kv_heads, key_size, value_size, window, scoring, *, unwritten=0.0):
    """The outputs of three prefills, and of two decoding steps in the second of which one row is idle."""
    module, generator = torch.nn.Identity(), torch.Generator().manual_seed(0)
    cache = KVCache([AttentionSpec(module, kv_heads, key_size, value_size, dtype)], device)
    cache.grow(13)
    for stored in (cache.layers[module].keys, cache.layers[module].values):
        stored.fill_(unwritten)

    def run(attention, count, padded):
        shapes = (heads, key_size), (kv_heads, key_size), (kv_heads, value_size)
        new = [torch.randn(1, count, *shape, generator=generator) for shape in shapes]
        new = [torch.nn.functional.pad(x, (0, 0, 0, 0, 0, padded - count)).transpose(1, 2) for x in new]
        return attention(module, *(x.to(dtype).to(device) for x in new), scoring)[0, :count]

    texts, outputs = [Prompt.of(range(length + 1)) for length in CACHED], []
    with attached(ATTRIBUTE, cache.layers):
        for spans in PASSES:
            count = sum(stop - start for _, start, stop in spans)
            factory = backend.prefill([Prefill(texts[row], PAGES[row], start, stop) for row, start, stop in spans])
            outputs.append(run(factory(window), count, backend.padded(count)))
        requests = [Request(text, SamplingParams(), 2, np.random.default_rng(0)) for text in texts]
        step = backend.decode(list(map(ScheduledRequest, requests, PAGES, CACHED)))
        outputs.append(run(step(torch.tensor(CACHED).to(device), window), 4, 4))
        outputs.append(run(step(torch.tensor([101, 38, 5, -1]).to(device), window), 4, 4)[:3])
    return outputs


@pytest.mark.interpreted
@pytest.mark.parametrize(
    ("shape", "window", "scoring", "dtype", "programs"),
    [
        ((4, 2, 16, 16), Window(), Scoring(0.3), torch.float32, 1),
        ((4, 2, 16, 16), Window(), Scoring(0.3), torch.float16, 16),
        ((3, 1, 24, 8), Window(21), Scoring(0.3, softcap=2.0), torch.float32, 16),
        ((2, 2, 256, 256), Window(24, chunked=True), Scoring(0.1, sinks=torch.tensor([1.0, -2.0])), torch.float32, 32),
        ((18, 1, 8, 8), Window(), Scoring(0.3, sinks=torch.linspace(-3, 3, 18)), torch.float32, 1),
    ],
    ids=["plain", "half, split", "odd sizes, window, cap", "wide, chunks, sinks", "many sharers"],
)
def test_the_kernel_equals_plain_attention(shape, window, scoring, dtype, programs, monkeypatch):
    """Slots that nobody wrote hold NaN for the kernel, which must not read them."""
    monkeypatch.setattr("burnish.kernels.paged_attention._ENOUGH_PROGRAMS", programs)
    found = attend(triton_backend(CPU), CPU, dtype, *shape, window, scoring, unwritten=torch.nan)
    expected = attend(PlainBackend(CPU), CPU, dtype, *shape, window, scoring)
    errors = list(map(disagreement, found, expected))
    print(*(f"{error:.0e}" for error in errors))
    assert all(error < (1e-5 if dtype == torch.float32 else 3e-3) for error in errors)


@pytest.mark.card("T4", "4090", "H100")
@pytest.mark.parametrize(
    "shape",
    [
        (16, 8, 128, 128),
        pytest.param((9, 3, 64, 64), marks=pytest.mark.slow),
        pytest.param((4, 1, 256, 256), marks=pytest.mark.slow),
        pytest.param((16, 16, 192, 128), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_the_kernel_builds_and_fits_the_cards_shared_memory(shape, card):
    scoring = Scoring(0.1, softcap=50.0, sinks=torch.empty(shape[0], device=CUDA))
    with counting() as counts:
        attend(triton_backend(CUDA), CUDA, choose_dtype(CUDA, None), *shape, Window(512), scoring)
    assert counts.triton_launches == 5 * 3
