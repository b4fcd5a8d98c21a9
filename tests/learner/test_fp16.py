"""Computing in fp16: the loss scale, and models whose activations it cannot hold."""

import math
from dataclasses import dataclass

import pytest
import torch
from peft import LoraConfig
from plain import distance, flat_weights, forest, plain_gradient, take_gradient
from ranks import on_ranks
from tiny import tiny_model

from burnish import Head, InputError, Learner, Parallel, Sampler, SamplingParams
from burnish.learner import placement
from burnish.learner.adapters import SharedBase
from burnish.model.overflow import LossScale
from burnish.objectives import CrossEntropy


def weighed(factor, sequences=None):
    return [s.with_columns(weights=factor * s.columns["weights"]) for s in sequences or forest(0)]


def too_wide(model):
    """Give the first layer outputs of about a million, as Gemma's have. The norms that follow undo it."""
    model.model.layers[0].mlp.up_proj.weight.data *= 1e3
    model.model.layers[0].mlp.down_proj.weight.data *= 1e3
    return model


@pytest.fixture
def without_bf16(monkeypatch):
    """Choose the precision as for a T4."""
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)
    choose = placement.choose_dtype
    monkeypatch.setattr(placement, "choose_dtype", lambda _, *asked: choose(torch.device("cuda"), *asked))


@pytest.mark.parametrize(
    ("options", "dtype"), [({}, torch.float16), ({"bf16": False}, torch.float32), ({"fp16": False}, torch.float32)]
)
def test_a_card_without_bf16_gets_fp16_unless_either_is_turned_off(without_bf16, options, dtype):
    assert Learner(tiny_model(), **options).policy.dtype == dtype


def test_both_precisions_and_megatron_are_refused():
    with pytest.raises(InputError, match="both True"):
        Learner(tiny_model(), bf16=True, fp16=True)
    with pytest.raises(InputError, match="does not support fp16"):
        Learner(tiny_model(), fp16=True, parallel=Parallel(engine="megatron"))


@pytest.mark.parametrize("factor", [1e-9, 1e6], ids=["would vanish", "needs a scale below 1"])
def test_hooks_and_masters_get_the_plain_gradient_of_a_loss_of_any_size(factor):
    learner, seen = Learner(tiny_model(), fp16=True, micro_batch_tokens=64), []
    expected = plain_gradient(tiny_model(), sequences := weighed(factor))
    learner.model.lm_head.weight.register_hook(lambda gradient: seen.append(gradient.clone()))
    loss = learner.forward_backward(sequences, CrossEntropy()).metrics["loss"]
    assert [torch.equal(each, learner.model.lm_head.weight.grad) for each in seen] == [True]
    assert distance(take_gradient(learner.model), expected) < 0.02
    assert loss == pytest.approx(learner.measure(sequences, CrossEntropy()).metrics["loss"], rel=1e-3)
    assert (learner.policy.weights.loss_scale.value < 1) == (factor > 1)


def test_an_overflow_repeats_the_call_with_the_same_dropout_and_keeps_earlier_calls():
    def two_calls(scale=None):
        learner = Learner(tiny_model(attention_dropout=0.5), fp16=True)
        torch.manual_seed(0)
        learner.forward_backward(weighed(1e-3), CrossEntropy())
        learner.policy.weights.loss_scale.value = before = scale or learner.policy.weights.loss_scale.value
        learner.forward_backward(weighed(1, forest(1)), CrossEntropy())
        return take_gradient(learner.model), before, learner.policy.weights.loss_scale.value

    repeated, before, after = two_calls()
    direct, *scales = two_calls(after)
    assert before > after and scales == [after, after] and torch.equal(repeated, direct)


@pytest.mark.parametrize("fp16", [True, False])
def test_a_parameter_outside_the_model_gets_each_steps_own_gradient(fp16):
    class Offset(CrossEntropy):
        def __call__(self, scores, batch):
            value, metrics = super().__call__(scores, batch)
            return value + 3 * offset, metrics

    learner, offset = Learner(tiny_model(), bf16=False, fp16=fp16), torch.nn.Parameter(torch.zeros(()))
    learner.optimizer = torch.optim.SGD([*learner.model.parameters(), offset], lr=1e-3)
    for _ in range(2):
        learner.forward_backward(weighed(1), Offset())  # which overflows at the first scale
        learner.optim_step()
    assert offset.item() == pytest.approx(-6e-3)


def test_the_scale_grows_again_and_is_saved(tmp_path):
    learner = Learner(tiny_model(), fp16=True)
    learner.policy.weights.loss_scale = scale = LossScale(4.0, since=3)
    for learner.policy.version in (102, 103, 103, 104):
        learner.forward_backward(forest(0), CrossEntropy())
        assert scale.value == (8 if learner.policy.version >= 103 else 4)
    learner.save(tmp_path, optimizer=True)
    (other := Learner(tiny_model(), fp16=True)).load(tmp_path)
    assert other.policy.weights.loss_scale == LossScale(8.0, since=103)


@dataclass
class Counted:
    function: object
    calls: int = 0
    head = Head()

    def __call__(self, scores, batch):
        self.calls += 1
        return self.function(scores.logprobs.sum()), {}


@pytest.mark.parametrize(
    ("function", "calls"), [(lambda x: x * math.nan, 1), (lambda x: (x - x.detach()).sqrt(), 17)], ids=["loss", "slope"]
)
def test_what_no_scale_mends_is_skipped_aloud_and_leaves_the_scale(function, calls, caplog):
    learner, loss = Learner(tiny_model(), fp16=True), Counted(function)
    learner.forward_backward(forest(0, count=1), loss)
    learner.optim_step()
    assert "skipped" in caplog.text and torch.equal(flat_weights(learner.model), flat_weights(tiny_model()))
    assert (loss.calls, learner.policy.weights.loss_scale) == (calls, LossScale())


@pytest.mark.parametrize("adapter", [None, LoraConfig(init_lora_weights=False)], ids=["full", "lora"])
@pytest.mark.parametrize("named", [True, False])
def test_a_model_that_overflows_gets_fp32_and_was_never_rounded(without_bf16, adapter, named, tmp_path, caplog):
    too_wide(tiny_model()).save_pretrained(tmp_path)

    def learner(**options):
        model = tmp_path if named else too_wide(tiny_model())
        torch.manual_seed(0)
        return Learner(model, peft_config=adapter, **options)

    assert (chosen := learner()).policy.dtype == torch.float32
    assert torch.equal(flat_weights(chosen.model), flat_weights(learner(fp16=False).model))
    assert caplog.text.count("beyond the range of fp16") == 1
    with pytest.raises(InputError, match=r"beyond the range of fp16.*Set fp16=False"):
        learner(fp16=True)


def test_a_shared_base_that_overflows_gets_fp32(without_bf16, tmp_path):
    too_wide(tiny_model()).save_pretrained(tmp_path)
    assert SharedBase(str(tmp_path)).new_learner(LoraConfig(), 0).policy.dtype == torch.float32


def test_a_frozen_base_in_bf16_is_held_once_and_what_transformers_keeps_wide_stays_so():
    model = tiny_model().bfloat16()
    model._keep_in_fp32_modules, frozen = {"input_layernorm"}, model.lm_head.weight
    model.model.layers[0].input_layernorm.register_forward_hook(lambda _, args, output: output.to(args[0].dtype))
    model.model.layers[1].input_layernorm.register_forward_hook(lambda _, args, output: output.to(args[0].dtype))
    with Learner(model, peft_config=LoraConfig(), fp16=True).policy.running():
        assert model.lm_head.weight is frozen and frozen.dtype == torch.float16
        assert model.model.layers[0].input_layernorm.weight.dtype == torch.float32


def test_activations_that_overflow_later_end_with_the_remedy():
    learner = Learner(tiny_model(), fp16=True)
    too_wide(learner.model)
    learner.refresh()
    for call in (
        lambda: learner.forward_backward(forest(0), CrossEntropy()),
        lambda: learner.forward(forest(0)),
        lambda: Sampler(learner.policy).generate([[1, 2, 3]], SamplingParams(max_tokens=2)),
    ):
        with pytest.raises(InputError, match="fp16=False"):
            call()


def test_all_ranks_lower_the_scale_when_one_overflows():
    small, large = weighed(1e-3, forest(0, count=1)), weighed(1e3, forest(1, count=1))
    expected = pytest.approx(float(plain_gradient(tiny_model(), small + large).norm()), rel=0.01)

    def work():
        found = []
        for shard in (False, True):
            learner = Learner(tiny_model(), fp16=True, parallel=Parallel(shard=shard))
            learner.forward_backward(small + large, CrossEntropy())
            found.append((learner.optim_step()["grad_norm"], learner.policy.weights.loss_scale.value))
        return found

    first, second = on_ranks(2, work)
    assert first == second and all(norm == expected and scale < 64 for norm, scale in first)
