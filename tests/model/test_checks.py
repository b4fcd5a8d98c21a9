"""Models that would give wrong numbers under a tree are found out, and fall back by themselves."""

import pytest
import torch
import transformers
from plain import distance, forest, plain_gradient, plain_logprobs, take_gradient
from tiny import tiny_model

from burnish import InputError, Learner, Sampler, SamplingParams, Sequence
from burnish.model import checks
from burnish.model.checks import miniature
from burnish.objectives import CrossEntropy

SCALES_BY_INDEX = {"attention_chunk_size": 6, "no_rope_layers": [1, 0], "intermediate_size_mlp": 32}
SIDE_BY_SIDE = {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8}


def assert_plain_gradient(learner):
    learner.forward_backward(forest(0), CrossEntropy())
    assert distance(take_gradient(learner.model), plain_gradient(learner.model, forest(0))) < 1e-4


@pytest.mark.parametrize(
    ("architecture", "options", "reason"),
    [
        ("lfm2", {}, "1 of its 2 layers mix tokens by other means"),
        ("qwen3_next", {}, "1 of its 2 layers mix tokens by other means"),
        ("falcon_h1", SIDE_BY_SIDE, "tokens reach each other outside attention"),
        ("llama4_text", SCALES_BY_INDEX, "with a sequence's place in the row"),
        ("bloom", {}, "rejects our attention"),
    ],
)
def test_a_model_that_fails_a_check_falls_back_and_says_why(architecture, options, reason, caplog):
    learner = Learner(tiny_model(architecture, **options), bf16=False)
    assert learner.policy.layout == "rows"
    assert caplog.text.count(reason) == 1
    assert_plain_gradient(learner)
    with pytest.raises(InputError, match=reason):
        Learner(learner.model, layout="tree")


def crash(*_):
    raise IndexError("crashed")


@pytest.mark.parametrize("layout", [None, "rows"])
@pytest.mark.parametrize("check", ["BlockAttention", "_check_values"])
def test_a_model_whose_checks_crash_still_trains_and_samples(check, layout, monkeypatch):
    """The first crashes in the middle of a forward pass of the model itself, and the second after that has passed."""
    monkeypatch.setattr(checks, check, (lambda *_: crash) if check == "BlockAttention" else crash)
    learner = Learner(tiny_model(), bf16=False, layout=layout)
    assert learner.policy.layout == "rows" and "crashed" in learner.policy.capabilities.obstacles["tree"]
    assert_plain_gradient(learner)
    [[completion]] = Sampler(learner.policy).generate([[1, 2, 3]], SamplingParams(4))
    expected = plain_logprobs(learner.model, Sequence.from_completion([1, 2, 3], completion.tokens))
    assert completion.logprobs.tolist() == pytest.approx(expected.tolist(), abs=3e-4)


def test_a_sharded_model_whose_small_copy_crashes_gets_rows(monkeypatch):
    monkeypatch.setattr(checks, "backbone_of", crash)
    assert checks.check_miniature(tiny_model()).fastest_layout == "rows"


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("llama4_text", SCALES_BY_INDEX | {"attn_temperature_tuning": False}),
        ("mistral", {"sliding_window": 6}),
        ("granite", {"logits_scaling": 4.0}),
        ("cohere", {"logit_scale": 0.3}),
    ],
)
def test_chunks_windows_and_logit_scales_stay_on_the_fast_path(architecture, options):
    learner = Learner(tiny_model(architecture, **options), bf16=False)
    assert (learner.policy.layout, learner.policy.backbone.splits) == ("tree", True)
    assert_plain_gradient(learner)


def test_an_unknown_change_to_the_logits_is_left_to_the_model(caplog):
    def squash(module, args, output):
        output.logits = output.logits.asinh()

    model = tiny_model()
    model.register_forward_hook(squash)
    assert_plain_gradient(Learner(model, bf16=False))
    assert "the full logits are built" in caplog.text


@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe", "gemma3_text", "gpt_oss", "deepseek_v3", "gpt2"])
def test_a_full_size_model_has_a_small_copy(architecture):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(architecture))
    state = torch.get_rng_state()
    assert miniature(model).num_parameters() < 10_000_000 < model.num_parameters()
    assert torch.equal(state, torch.get_rng_state())
