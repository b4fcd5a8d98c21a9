import contextlib
import copy
import itertools

import numpy as np
import pytest
import torch
import transformers
from peft import AutoPeftModelForCausalLM, LoraConfig, PromptTuningConfig
from plain import distance, flat_weights, forest, plain_gradient, plain_logprobs, take_gradient
from tiny import tiny_model

from burnish import Head, InputError, Learner, Sequence
from burnish.objectives import CrossEntropy

pytestmark = pytest.mark.device


def train(learner, steps=1, learning_rate=1e-2):
    for _ in range(steps):
        learner.forward_backward(forest(0), CrossEntropy())
        metrics = learner.optim_step(learning_rate=learning_rate)
    return metrics


def logprobs(learner, **options):
    return torch.cat([scores.logprobs for scores in learner.forward(forest(1), **options)])


@pytest.mark.parametrize("bf16", [True, False])
def test_small_updates_to_a_bf16_model_are_not_lost(bf16, device):
    model = tiny_model(tie_word_embeddings=True).bfloat16()
    before = flat_weights(model).float()
    train(Learner(model, device=device, bf16=bf16), steps=10, learning_rate=1e-6)
    moved = (flat_weights(model) - before).abs()
    assert (moved > 0).float().mean() > 0.99
    assert moved.median() == pytest.approx(1e-5, rel=0.05)


def test_bf16_follows_the_masters_and_gives_nearly_their_gradient(device):
    learner = Learner(tiny_model(initializer_range=0.05), device=device, bf16=True, micro_batch_tokens=40)
    train(learner, steps=3)
    learner.forward_backward(forest(2), CrossEntropy())
    assert 1e-4 < distance(take_gradient(learner.model), plain_gradient(learner.model, forest(2))) < 0.05


def test_clipping_scales_the_update_and_reports_the_norm_before(device):
    learner = Learner(tiny_model(), device=device, bf16=False)
    learner.optimizer = torch.optim.SGD(learner.model.parameters())
    gradient, before = plain_gradient(learner.model, forest(0)), flat_weights(learner.model)
    learner.forward_backward(forest(0), CrossEntropy())
    norm = learner.optim_step(learning_rate=1.0, max_grad_norm=0.5)["grad_norm"]
    assert norm == pytest.approx(gradient.norm().item(), rel=1e-4)
    assert distance(before - flat_weights(learner.model), gradient * 0.5 / norm) < 1e-4


def test_a_non_finite_gradient_never_reaches_the_weights(device, caplog):
    learner = Learner(tiny_model(), device=device)
    before = flat_weights(learner.model)
    learner.forward_backward([forest(0)[0].with_columns(weights=np.inf)], CrossEntropy())
    assert not np.isfinite(learner.optim_step()["grad_norm"])
    assert torch.equal(flat_weights(learner.model), before)
    assert "this step is skipped" in caplog.text
    assert np.isfinite(train(learner)["grad_norm"])


@pytest.mark.parametrize("bf16", [True, False])
@pytest.mark.parametrize("adapter", [None, LoraConfig(r=2, init_lora_weights=False)], ids=["full", "trained LoRA"])
def test_a_snapshot_keeps_the_weights_that_it_saw(adapter, bf16, device):
    learner = Learner(tiny_model(), peft_config=copy.deepcopy(adapter), device=device, bf16=bf16)
    before = logprobs(learner)
    learner.snapshot("reference")
    train(learner)
    assert (logprobs(learner) - before).abs().max() > 0.01
    assert torch.equal(logprobs(learner, weights="reference"), before)
    assert torch.equal(torch.cat([s.reference for s in learner.forward(forest(1), Head(reference=True))]), before)


def test_the_model_is_handed_back_as_it_came(device):
    model = tiny_model()
    parameters, attributes = list(model.parameters()), [set(vars(module)) for module in model.modules()]
    train(Learner(model, device=device, bf16=True, activation_checkpointing=True))
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert [set(vars(module)) for module in model.modules()] == attributes
    assert (model.config._attn_implementation, model.training) == ("sdpa", False)


@pytest.mark.parametrize("adapter", [None, LoraConfig(r=2)], ids=["full", "LoRA"])
def test_what_is_saved_reloads_and_trains_on(adapter, tmp_path):
    tiny_model().save_pretrained(tmp_path / "base")
    learner = Learner(tmp_path / "base", peft_config=adapter, bf16=False, device="cpu")
    train(learner)
    learner.save(tmp_path / "out")
    auto = AutoPeftModelForCausalLM if adapter else transformers.AutoModelForCausalLM
    plain = auto.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(torch.cat([plain_logprobs(plain, s) for s in forest(1)]), logprobs(learner))
    again = Learner(tmp_path / "out", bf16=False, device="cpu")
    torch.testing.assert_close(logprobs(again), logprobs(learner))
    assert len(again.policy.weights.masters) == len(learner.policy.weights.masters)


def test_refresh_picks_up_new_values_and_refuses_new_parameters():
    learner = Learner(tiny_model(), bf16=True)
    learner.model.load_state_dict(tiny_model(seed=1).state_dict())
    learner.refresh()
    assert torch.equal(logprobs(learner), logprobs(Learner(tiny_model(seed=1), bf16=True)))
    learner.model.resize_token_embeddings(70)
    with pytest.raises(InputError, match="before building the trainer"):
        learner.refresh()


def test_an_adapter_that_does_not_fit_its_base_is_not_replaced_by_a_fresh_one(tmp_path):
    tiny_model().save_pretrained(tmp_path / "base")
    Learner(tmp_path / "base", peft_config=LoraConfig(r=2)).save(tmp_path / "adapter")
    tiny_model(num_hidden_layers=3).save_pretrained(tmp_path / "base")
    with pytest.raises(InputError, match="does not fit LlamaForCausalLM"):
        Learner(tmp_path / "adapter")


def run_out_of_memory_above(model, tokens):
    """Fail late in the backward pass, when most of the micro-batch's gradient exists already."""

    def fail(gradient):
        if gradient.shape[:2].numel() > tokens:
            raise torch.OutOfMemoryError

    def watch(module, args, output):
        output.register_hook(fail)

    return model.get_input_embeddings().register_forward_hook(watch)


def test_running_out_of_memory_retries_with_the_same_result(device, caplog):
    learner = Learner(tiny_model(), device=device, bf16=False, compile=False)
    sequences = forest(0, count=20, longest=12)
    expected = learner.forward_backward(sequences, CrossEntropy()).metrics
    gradient = take_gradient(learner.model)
    with run_out_of_memory_above(learner.model, max(len(sequence.tokens) for sequence in sequences)):
        assert learner.forward_backward(sequences, CrossEntropy()).metrics["loss"] == pytest.approx(
            expected["loss"], 1e-4
        )
    assert distance(take_gradient(learner.model), gradient) < 1e-4
    assert caplog.text.count("Memory ran out") == 1
    with run_out_of_memory_above(learner.model, 1), pytest.raises(InputError, match="single example"):
        learner.forward_backward(sequences, CrossEntropy())


def fail_once_in_backward_pass(model, number, error):
    passes = itertools.count(1)

    def fail(_):
        if next(passes) == number:
            raise error

    def watch(module, args, output):
        output.register_hook(fail)

    return model.get_input_embeddings().register_forward_hook(watch)


@pytest.mark.parametrize("spare_memory", [2**40, 0])
def test_a_call_that_fails_late_is_repeated_whole_or_leaves_the_earlier_gradient(device, spare_memory):
    def two_calls(error=None):
        model = tiny_model(attention_dropout=0.5)
        learner = Learner(model, device=device, bf16=False, compile=False, micro_batch_tokens=32)
        learner.policy.spare_memory, learner.memory.shrink = spare_memory, lambda *_, **__: True
        torch.manual_seed(0)
        learner.forward_backward(forest(0), CrossEntropy())
        first = [parameter.grad.clone() for parameter in model.parameters()]
        with fail_once_in_backward_pass(model, 2 if error else 0, error), contextlib.suppress(KeyError):
            learner.forward_backward(forest(1), CrossEntropy())
        return torch.cat([part.flatten() for part in first]).cpu(), take_gradient(model)

    first, both = two_calls()
    assert distance(both, first) > 0.1
    assert distance(two_calls(torch.OutOfMemoryError)[1], both) < 1e-6
    assert torch.equal(*two_calls(KeyError))


@pytest.mark.parametrize(
    ("sequence", "message"),
    [
        (Sequence.from_completion([1], [64]), "Sequence 1 holds the token id 64"),
        (Sequence.from_completion([1] * 20, [2]), "Sequence 1 has 20 tokens, but the model has 16 positions"),
        (Sequence.from_completion([1], [2]), "column 'weights'"),
    ],
)
def test_bad_sequences_are_named(sequence, message):
    learner = Learner(tiny_model("gpt2", n_positions=16))
    with pytest.raises(InputError, match=message):
        learner.forward_backward([Sequence.from_completion([1], [2]).with_columns(weights=1), sequence], CrossEntropy())


def test_models_that_cannot_be_trained_are_refused(tmp_path):
    with pytest.raises(InputError, match="not a causal language model"):
        Learner(tiny_model().model)
    with pytest.raises(InputError, match="virtual tokens"):
        Learner(tiny_model(), peft_config=PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(InputError, match="No parameter"):
        Learner(tiny_model().requires_grad_(False))
    with pytest.raises(InputError, match="Cannot load"):
        Learner(tmp_path)
