"""Padding, packing, sharing, splitting and recomputing do not change the update."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig
from plain import distance, forest, plain_gradient, plain_logprobs, seeds, take_gradient
from tiny import ARCHITECTURES, tiny_model

from burnish import Head, Learner, Sequence
from burnish.objectives import CrossEntropy

pytestmark = pytest.mark.device
HYBRIDS = ("lfm2", "qwen3_next")
CASES = [(a, layout) for a in ARCHITECTURES for layout in ("tree", "packed", "rows") if a not in HYBRIDS]
CASES += [(architecture, None) for architecture in HYBRIDS]


@functools.cache
def make_learner(architecture, device, **options):
    options = {"router_aux_loss_coef": 0.0} | options
    return Learner(tiny_model(architecture), device=device, bf16=False, **options)


@pytest.mark.parametrize(("architecture", "layout"), CASES)
@settings(max_examples=6)
@given(seed=seeds, budget=st.sampled_from([1, 60, 4096]), calls=st.integers(1, 3), recompute=st.booleans())
def test_any_layout_and_split_gives_the_plain_gradient(architecture, layout, device, seed, budget, calls, recompute):
    learner = make_learner(
        architecture, device, layout=layout, micro_batch_tokens=budget, activation_checkpointing=recompute
    )
    sequences = forest(seed)
    for call in range(calls):
        learner.forward_backward(sequences[call::calls], CrossEntropy())
    assert distance(take_gradient(learner.model), plain_gradient(learner.model, sequences)) < 1e-4


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_long_branches_score_as_they_do_alone(architecture, device):
    learner = make_learner(architecture, device)
    sequences = forest(1, longest=200)
    for sequence, scores in zip(sequences, learner.forward(sequences, Head(temperature=0.7)), strict=True):
        expected = plain_logprobs(learner.model, sequence, 0.7).detach().cpu()
        torch.testing.assert_close(scores.logprobs, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("layout", ["tree", "rows"])
def test_lora_on_every_layer_and_the_head(layout, device):
    adapter = LoraConfig(r=2, target_modules=["q_proj", "v_proj", "down_proj", "lm_head"], init_lora_weights=False)
    learner = Learner(
        tiny_model(), peft_config=adapter, layout=layout, device=device, bf16=False, micro_batch_tokens=50
    )
    learner.forward_backward(forest(0), CrossEntropy())
    assert distance(take_gradient(learner.model), plain_gradient(learner.model, forest(0))) < 1e-4


def test_rows_of_one_and_nine_targets_weigh_each_token_alike(device):
    learner = make_learner("llama", device)
    rows = [Sequence.from_completion([1, 2], completion).with_columns(weights=0.1) for completion in ([3], range(9))]
    together = learner.forward_backward(rows, CrossEntropy()).metrics["loss"]
    gradient = take_gradient(learner.model)
    apart = sum(learner.forward_backward([row], CrossEntropy()).metrics["loss"] for row in rows)
    assert distance(take_gradient(learner.model), gradient) < 1e-5
    mean = -torch.cat([plain_logprobs(learner.model, row) for row in rows]).mean().item()
    assert (together, apart) == pytest.approx((mean, mean), rel=1e-5)


@pytest.mark.parametrize("layout", ["tree", "packed", "rows"])
def test_the_router_loss_counts_a_shared_token_once_for_each_sequence(layout, device):
    learner = make_learner("qwen3_moe", device, layout=layout, router_aux_loss_coef=0.5, micro_batch_tokens=2**16)
    sequences = [sequence.with_columns(weights=0) for sequence in forest(3)]
    metrics = learner.forward_backward(sequences, CrossEntropy()).metrics
    gradient = take_gradient(learner.model)

    rows = torch.nn.utils.rnn.pad_sequence([torch.tensor(s.tokens) for s in sequences], True, -1).to(device)
    expected = learner.model(input_ids=rows.clamp(min=0), attention_mask=rows >= 0, output_router_logits=True).aux_loss
    (0.5 * expected).backward()
    assert metrics["aux_loss"] == pytest.approx(expected.item(), rel=1e-5)
    assert distance(gradient, take_gradient(learner.model)) < 1e-4


@pytest.mark.parametrize(("layout", "computed"), [("tree", 40 + 8 * 5), ("packed", 8 * 45), ("rows", 8 * 45)])
def test_only_a_tree_computes_a_shared_prompt_once(layout, computed):
    group = [Sequence.from_completion(range(40), [40 + i] * 6).with_columns(weights=1) for i in range(8)]
    metrics = make_learner("llama", "cpu", layout=layout).forward_backward(group, CrossEntropy()).metrics
    assert (metrics["tokens/total"], metrics["tokens/computed"]) == (8 * 45, computed)


def test_idle_units_are_measured_but_not_differentiated(device):
    learner = make_learner("llama", device)
    sequences = forest(5)
    expected = learner.forward_backward(sequences, CrossEntropy()).metrics
    learner.model.zero_grad()
    marked = [sequence.with_columns(idle=index < 3) for index, sequence in enumerate(sequences)]
    assert learner.forward_backward(marked, CrossEntropy()).metrics["entropy"] == pytest.approx(expected["entropy"])
    assert distance(take_gradient(learner.model), plain_gradient(learner.model, sequences[3:])) < 1e-4
