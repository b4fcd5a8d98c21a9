"""The compiled path. On a CPU the graphs are traced as on a GPU, but run without generating code for them."""

import functools
from dataclasses import replace

import pytest
import torch
from plain import distance, forest, plain_gradient, plain_logprobs, take_gradient
from tiny import tiny_model
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.utils import is_kernels_available

from burnish import Head, Learner
from burnish.kernels import flex
from burnish.kernels.sdpa import BlockAttention
from burnish.kernels.selection import PLAIN, Kernels
from burnish.learner import compiling
from burnish.objectives import ClippedPolicyLoss, CrossEntropy, PreferenceLoss

pytestmark = pytest.mark.device
SHAPE = {"hidden_size": 96, "head_dim": 64, "num_hidden_layers": 2, "initializer_range": 0.05}


@pytest.fixture(autouse=True)
def _fresh_compiler(device, monkeypatch):
    torch.compiler.reset()
    flex._kernel.cache_clear()
    if device == "cpu":
        monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))


@pytest.mark.parametrize("recompute", [False, True])
def test_compiled_layers_and_head_give_the_plain_gradient(recompute, device):
    learner = Learner(
        tiny_model("qwen3", **SHAPE), device=device, bf16=False, compile=True, activation_checkpointing=recompute
    )
    assert learner.policy.kernels is not PLAIN
    learner.policy.chunk_rows = 100
    sequences = forest(0, longest=150)
    learner.forward_backward(sequences, CrossEntropy())
    assert distance(take_gradient(learner.model), plain_gradient(learner.model, sequences)) < 1e-4


def test_a_compiled_mixture_of_experts_keeps_its_router_loss(device):
    found = []
    for compile in (True, False):
        model = tiny_model("qwen3_moe", **SHAPE, router_aux_loss_coef=1.0)
        learner = Learner(model, device=device, bf16=False, compile=compile)
        assert (learner.policy.kernels is not PLAIN) == compile
        found.append((learner.forward_backward(forest(0), CrossEntropy()).metrics["aux_loss"], take_gradient(model)))
    assert found[0][0] == pytest.approx(found[1][0], rel=1e-4)
    assert distance(found[0][1], found[1][1]) < 1e-4


@pytest.mark.parametrize("architecture", ["qwen3", "gemma2"])
def test_layers_with_flex_attention_compile_whole_and_once_for_all_lengths(architecture, device):
    learner = Learner(tiny_model(architecture, **SHAPE | {"num_hidden_layers": 8}), device=device, bf16=False)
    kernels = compiling.compiled_kernels(learner.policy.layers, learner.policy.device)
    learner.policy.kernels = replace(kernels, attention=flex.FlexAttention, length=flex.padded_length)
    counters.clear()
    num_graphs, lengths = [], set()
    for seed, longest in enumerate([100, 20, 200, 60]):
        sequences = forest(seed, longest=longest)
        found = torch.cat([scores.logprobs for scores in learner.forward(sequences, Head())])
        expected = torch.cat([plain_logprobs(learner.model, sequence) for sequence in sequences])
        torch.testing.assert_close(found, expected.cpu(), atol=1e-3, rtol=0)
        num_graphs.append(counters["stats"]["unique_graphs"])
        lengths.add(flex.padded_length(sum(len(sequence.tokens) for sequence in sequences)))
    kinds_of_layer = 2 if architecture == "gemma2" else 1
    assert len(lengths) > 2
    assert num_graphs == num_graphs[:1] * 4
    # One more for the head, and another if the `kernels` package is installed: its first call changes a global.
    assert num_graphs[0] == kinds_of_layer + 1 + is_kernels_available()
    assert not counters["graph_break"]


def skewed(*args):
    scores = PLAIN.scorer(*args)
    return replace(scores, logprobs=2 * scores.logprobs - scores.logprobs.detach())


def broken(*args, **options):
    raise RuntimeError("no compiler found\nand a long log")


@pytest.mark.parametrize(
    ("scorer", "reason"), [(skewed, "the gradients are 100.0% off"), (broken, "no compiler found")]
)
def test_a_fast_path_that_is_wrong_or_cannot_compile_is_dropped_with_one_message(
    scorer, reason, device, monkeypatch, caplog
):
    monkeypatch.setattr(compiling, "compiled_kernels", lambda *_: replace(PLAIN, scorer=scorer))
    learner = Learner(tiny_model(), device=device, bf16=False, compile=True)
    assert learner.policy.kernels is PLAIN
    assert [r.message for r in caplog.records if r.levelname == "WARNING"] == [
        f"The model's head will run uncompiled, so training is slower: {reason}"
    ]
    learner.forward_backward(forest(0), CrossEntropy())
    assert distance(take_gradient(learner.model), plain_gradient(learner.model, forest(0))) < 1e-4


class Fast(BlockAttention):
    """Stands for FlexAttention, which has no backward pass on a CPU."""


def test_attention_is_tried_again_with_small_blocks(device, monkeypatch, caplog):
    monkeypatch.setattr(compiling, "compiled_kernels", lambda *_: Kernels(attention=broken))
    monkeypatch.setattr(flex, "SmallBlockFlexAttention", Fast)
    assert Learner(tiny_model(), device=device, bf16=False, compile=True).policy.kernels.attention is Fast
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize("part", ["attention", "layers", "head"])
def test_a_part_that_fails_leaves_the_others_compiled(part, device, monkeypatch, caplog):
    def compiled(layers, _):
        return Kernels(
            attention=broken if part == "attention" else Fast,
            forwards={layer: broken if part == "layers" else layer.forward for layer in layers},
            scorer=broken if part == "head" else functools.partial(PLAIN.scorer),
        )

    monkeypatch.setattr(compiling, "compiled_kernels", compiled)
    monkeypatch.setattr(flex, "SmallBlockFlexAttention", broken)
    learner = Learner(tiny_model(), device=device, bf16=False, compile=True)
    kept = learner.policy.kernels
    is_fast = {"attention": kept.attention is Fast, "layers": kept.forwards, "head": kept.scorer is not PLAIN.scorer}
    assert [name for name, fast in is_fast.items() if not fast] == [part]
    assert [r.message for r in caplog.records if r.levelname == "WARNING"] == [
        f"The model's {part} will run uncompiled, so training is slower: no compiler found"
    ]
    learner.forward_backward(forest(0), CrossEntropy())
    assert distance(take_gradient(learner.model), plain_gradient(learner.model, forest(0))) < 1e-4


class HostReads(TorchDispatchMode):
    """Records the operations whose result, or its shape, the host has to wait for."""

    def __init__(self):
        super().__init__()
        self.found = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        masked = "index" in str(function) and any(getattr(i, "dtype", 0) == torch.bool for i in _indices(args))
        if masked or torch.Tag.data_dependent_output in function.tags or function is torch.ops.aten.nonzero.default:
            self.found.add(function)
        return function(*args, **kwargs or {})


def _indices(args):
    return args[1] if isinstance(args[1], list | tuple) else ()


@pytest.mark.parametrize("loss", [CrossEntropy(), PreferenceLoss(), ClippedPolicyLoss(beta=0.1)], ids=str)
def test_nothing_waits_for_the_device_until_the_metrics_are_read(loss, device):
    learner = Learner(tiny_model(), device=device, micro_batch_tokens=60, compile=False)
    learner.snapshot("reference")
    sequences = [sequence.with_columns(weights=1, advantages=1) for sequence in forest(0, count=8)]
    with HostReads() as reads:
        result = learner.forward_backward(zip(sequences[::2], sequences[1::2], strict=True), loss)
        assert not reads.found
        assert result.metrics["loss"]
        assert reads.found
