"""Offloaded inputs and tiled MLPs give the plain values and gradients, and keep less."""

import sys
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from peft import LoraConfig
from plain import distance, forest, take_gradient
from savings import force_savings
from tiny import tiny_model
from torch import nn
from transformers.models.llama import modeling_llama

from burnish import Learner, Sequence, Teacher
from burnish.learner.batch_losses import BatchLoss
from burnish.model.memory import layer_inputs
from burnish.model.memory.tiling import TiledForward
from burnish.model.memory.tokenwise import tokenwise_modules
from burnish.model.padded import PaddedBatch
from burnish.objectives import CrossEntropy, PreferenceLoss
from burnish.objectives.distillation import DistillationLoss, Divergence

pytestmark = pytest.mark.device


def lora(**options):
    return LoraConfig(**{"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | options)


def outcome(learner, **savings):
    """The loss and the gradient of one pass."""
    torch.manual_seed(0)
    result = force_savings(learner, **savings).forward_backward(forest(0), CrossEntropy())
    return result.metrics["loss"], take_gradient(learner.model)


def watch_tokens(module):
    """List how many tokens each call of a module gets. A hook would keep the MLP around it whole."""
    seen, plain = [], module.forward
    module.forward = lambda rows: seen.append(rows.shape[:-1].numel()) or plain(rows)
    return seen


@pytest.mark.parametrize(
    ("architecture", "adapter", "tile"),
    [("qwen3", lora(lora_dropout=0.3), 0), ("gemma2", lora(lora_dropout=0.3), 32), ("gpt2", None, 0)],
)
def test_offloading_changes_no_bit(architecture, adapter, tile, device, monkeypatch):
    monkeypatch.setattr(layer_inputs, "PIECE_BYTES", 1000)
    learner = Learner(tiny_model(architecture, num_hidden_layers=3), device=device, bf16=True, peft_config=adapter)
    plain_loss, plain = outcome(learner, mlp_tile=tile)
    loss, gradient = outcome(learner, recomputed=3, offloaded=True, mlp_tile=tile)
    assert loss == plain_loss
    assert distance(gradient, plain) <= (0 if device == "cpu" else 0.02)  # a GPU's sums vary from run to run


def test_a_layer_that_changes_its_input_while_it_is_copied_is_refused():
    with pytest.raises(RuntimeError, match="in place"):
        layer_inputs.OffloadedInputs().run(torch.relu_, torch.ones(2))


@pytest.mark.parametrize("offloaded", [False, True])
def test_offloaded_inputs_are_let_go_until_the_backward_pass(offloaded, device):
    learner, inputs, alive = Learner(tiny_model(num_hidden_layers=3), device=device), [], []
    for layer in learner.policy.layers:
        layer.register_forward_pre_hook(lambda _, args: inputs.append(weakref.ref(args[0].untyped_storage())))

    class Watching(CrossEntropy):
        def __call__(self, scores, batch):
            alive.extend(storage() is not None for storage in inputs)
            return super().__call__(scores, batch)

    force_savings(learner, recomputed=3, offloaded=offloaded).forward_backward(forest(0), Watching())
    assert alive == [not offloaded] * 3


@pytest.mark.parametrize(
    ("architecture", "options", "savings"),
    [
        ("qwen3", {}, {}),
        ("qwen3", {"peft_config": lora()}, {"recomputed": 2, "offloaded": True}),
        ("llama", {"peft_config": lora(target_modules=["down_proj"]), "layout": "rows"}, {"recomputed": 1}),
        ("gemma3_text", {}, {"recomputed": 2}),
        ("gpt2", {}, {"recomputed": 2}),
    ],
)
def test_tiles_give_the_plain_gradient(architecture, options, savings, device):
    learner = Learner(tiny_model(architecture), device=device, bf16=False, **options)
    plain_loss, plain = outcome(learner)
    seen = watch_tokens(next(learner.policy.mlps[0].children()))
    loss, gradient = outcome(learner, mlp_tile=16, **savings)
    assert loss == pytest.approx(plain_loss, rel=1e-5)
    assert distance(gradient, plain) < 1e-5
    assert 8 <= min(seen) <= max(seen) <= 16


def test_tiles_give_the_plain_gradient_on_4_bit_weights(tmp_path, device, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "kernels", None)  # with it, the import fetches a kernel from the hub
        pytest.importorskip("bitsandbytes")
    tiny_model(hidden_size=64, intermediate_size=128).save_pretrained(tmp_path)
    options = {"quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True)}
    learner = Learner(str(tmp_path), device=device, bf16=False, peft_config=lora(), model_init_kwargs=options)
    (_, plain), seen = outcome(learner), watch_tokens(learner.policy.mlps[0].up_proj)
    assert distance(outcome(learner, recomputed=2, offloaded=True, mlp_tile=16)[1], plain) < 1e-5
    assert max(seen) <= 16


@pytest.mark.parametrize("through_proxy", [False, True])
def test_a_loss_that_calls_the_model_gets_the_plain_gradient(through_proxy, device):
    tokens = np.random.default_rng(0).integers(64, size=(2, 20))
    inputs = {"input_ids": torch.tensor(tokens), "labels": torch.tensor(tokens)}

    def gradient(**savings):
        loss = BatchLoss(
            [PaddedBatch(inputs)], [lambda model, x: (model if through_proxy else learner.model)(**x).loss]
        )
        force_savings(learner, **savings).forward_backward(
            [[Sequence(row, np.arange(20), row) for row in tokens]], loss
        )
        return take_gradient(learner.model)

    learner = Learner(tiny_model(), device=device, bf16=False)
    plain, seen = gradient(), watch_tokens(learner.policy.mlps[0].up_proj)
    assert distance(gradient(recomputed=2, offloaded=True, mlp_tile=16), plain) < 1e-5
    assert max(seen) <= 16


def test_a_recomputed_layer_runs_its_tiles_only_twice(device):
    learner = Learner(tiny_model(), device=device)
    seen = watch_tokens(learner.policy.mlps[0].up_proj)
    result = force_savings(learner, recomputed=2, mlp_tile=16).forward_backward(forest(0), CrossEntropy())
    assert sum(seen) == 2 * result.metrics["tokens/computed"]


def test_tiles_draw_the_same_dropout_in_both_passes(device):
    module = nn.Sequential(nn.Dropout(0.5), nn.Linear(8, 8, bias=False)).to(device)
    whole = torch.rand(2, 10, 8, device=device, requires_grad=True)
    output = TiledForward(module, 24, compiled=False)(whole)
    later = torch.get_rng_state()
    output.sum().backward()
    # The output is linear in the input and in the weights, but only under one mask.
    torch.testing.assert_close((whole * whole.grad).sum(-1), output.sum(-1))
    torch.testing.assert_close((module[1].weight * module[1].weight.grad).sum(), output.sum())
    assert torch.equal(torch.get_rng_state(), later)


def test_the_gradients_of_many_tiles_are_summed_in_fp32(device):
    module = nn.Linear(4, 4).to(device, torch.bfloat16)
    TiledForward(module, 4, compiled=False)(torch.ones(1, 320, 4).to(module.weight)).sum().backward()
    assert (module.weight.grad == 320).all()  # bf16 would stop at 256


def test_a_reference_and_a_teacher_run_in_tiles(device):
    learner = Learner(tiny_model(), device=device, bf16=False)
    watched = []
    for seed, name in enumerate(["reference", "teacher"], 1):
        learner.attach(name, tiny_model(seed=seed))
        watched.append(watch_tokens(learner.attached[name].mlps[0].up_proj))
    taught = [replace(sequence, teacher=Teacher("teacher")) for sequence in forest(0)]
    pair = tuple(sequence.with_columns(weights=1) for sequence in forest(0)[:2])
    work = [([pair], PreferenceLoss()), (taught, DistillationLoss(Divergence(0.5)))]
    plain = [learner.measure(*each).metrics["loss"] for each in work]
    for seen in watched:
        seen.clear()
    force_savings(learner, mlp_tile=8)
    assert [learner.measure(*each).metrics["loss"] for each in work] == pytest.approx(plain, rel=1e-5)
    assert max(watched[0]) <= 8


def test_an_mlp_with_a_hook_inside_stays_whole(device):
    learner, seen = Learner(tiny_model(), device=device), []
    learner.policy.mlps[0].up_proj.register_forward_hook(lambda _, args, output: seen.append(output.shape[1]))
    result = force_savings(learner, mlp_tile=8).forward_backward(forest(0), CrossEntropy())
    assert seen == [result.metrics["tokens/computed"]]


@pytest.mark.parametrize(
    ("architecture", "options", "names"),
    [
        ("lfm2", {}, ["layers.0.feed_forward", "layers.1.feed_forward"]),
        ("qwen3_moe", {}, []),
        ("qwen3_moe", {"mlp_only_layers": [1]}, ["layers.1.mlp"]),
        ("gpt_oss", {}, []),
    ],
)
def test_mlps_are_found_by_what_they_do(architecture, options, names):
    model = tiny_model(architecture, **options).to("meta")
    assert tokenwise_modules(model).mlps == [model.model.get_submodule(name) for name in names]


def test_an_mlp_that_mixes_tokens_is_not_tiled(monkeypatch):
    plain = modeling_llama.LlamaMLP.forward
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", lambda self, x: plain(self, x + 0.01 * x.cumsum(1)))
    found = tokenwise_modules(tiny_model())
    assert (len(found.mlps), len(found.norms)) == (0, 5)
