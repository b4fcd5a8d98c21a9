import math

import pytest
import torch
import trl
from datasets import IterableDataset
from paired import assert_same, build, lettered, run, train
from peft import LoraConfig, get_peft_model

import burnish
from burnish import DPOConfig, InputError
from burnish.algorithms import preference
from burnish.objectives import PreferenceLoss
from burnish.objectives.pair_losses import F_DIVERGENCES, PAIR_LOSSES, Pairs
from burnish.objectives.preference import LOSS_TYPES

ROWS = [
    {"prompt": prompt, "chosen": "yes sir"[: 2 + row], "rejected": "no madam"[: 7 - row]}
    for row, prompt in enumerate(["a?", "why so?", "2+2=", "the cat ", "b", "well, "])
]
METRICS = [
    *(f"{kind}/{side}" for kind in ("rewards", "logps", "logits") for side in ("chosen", "rejected")),
    *("rewards/margins", "rewards/accuracies", "entropy", "mean_token_accuracy", "num_tokens"),
]
SMOOTHED = ("robust", "udpo", "exo_pair", "aot", "aot_unpaired")


def nearby():
    """A reference that is neither the model nor so far from it that the losses saturate."""
    model, other = lettered(), lettered(1)
    torch._foreach_lerp_([p.data for p in model.parameters()], [p.data for p in other.parameters()], 0.1)
    return model


@pytest.mark.parametrize(
    "options",
    [
        *({"loss_type": [name], "label_smoothing": 0.2 * (name in SMOOTHED)} for name in LOSS_TYPES),
        {"loss_type": ["discopop"], "discopop_tau": 0.7, "f_divergence_type": "js_divergence"},
        {"loss_type": ["udpo", "sigmoid_norm"], "f_divergence_type": "forward_kl"},
        {"loss_type": ["ipo", "hinge"], "f_divergence_type": "alpha_divergence", "f_alpha_divergence_coef": 0.7},
        {"loss_type": ["ipo", "sft", "aot"], "loss_weights": [0.5, 2.0, 3.0], "ld_alpha": 0.3},
        {"loss_type": ["sigmoid", "sft"], "use_weighting": True, "learning_rate": 0.1},
        {"loss_type": ["aot_unpaired"], "per_device_train_batch_size": 2, "gradient_accumulation_steps": 3},
        {"precompute_ref_log_probs": True, "ld_alpha": 0.0},
        {"sync_ref_model": True, "ref_model_sync_steps": 2, "ref_model_mixup_alpha": 0.7, "num_train_epochs": 3},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_values_gradients_and_metrics_are_trls(options, tmp_path):
    options = {"beta": 0.3, "learning_rate": 0.004} | options
    ours, theirs = (run(library, "DPO", ROWS, options, tmp_path, ref_model=nearby()) for library in (burnish, trl))
    assert_same(ours, theirs, METRICS[:2] if "gradient_accumulation_steps" in options else METRICS)


def test_only_aot_depends_on_how_a_step_is_split(tmp_path):
    options = {"loss_type": ["sft", "ipo", "apo_down"], "ld_alpha": 0.5, "learning_rate": 0.004}
    split = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 3, "micro_batch_tokens": 8}
    assert_same(*(run(burnish, "DPO", ROWS, options | more, tmp_path, ref_model=nearby()) for more in ({}, split)))
    options["loss_type"] = ["aot"]
    memory = {"micro_batch_tokens": 8, "layout": "rows"}
    assert_same(*(run(burnish, "DPO", ROWS, options | more, tmp_path, ref_model=nearby()) for more in ({}, memory)))


def test_precomputation_frees_the_reference_and_changes_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(preference, "_CHUNK", 4)
    plain, cached = (
        build(burnish, "DPO", ROWS, {"precompute_ref_log_probs": flag, "num_train_epochs": 2}, tmp_path)
        for flag in (False, True)
    )
    for _ in range(2):  # a second run still has the first reference
        assert_same(train(cached), train(plain), METRICS[:-4])
    with pytest.raises(InputError, match="no weights called 'reference'"):
        cached.learner.forward([burnish.Sequence([1], [0], [2])], weights="reference")


def test_a_stream_cannot_outgrow_its_precomputation(tmp_path):
    stream = IterableDataset.from_generator(lambda: iter(ROWS))
    trainer = build(burnish, "DPO", stream, {"precompute_ref_log_probs": True, "max_steps": 1}, tmp_path)
    trainer.train()
    trainer.args.max_steps = 2
    with pytest.raises(InputError, match="reference has been freed"):
        trainer.train()


@pytest.mark.parametrize("options", [{}, {"precompute_ref_log_probs": True}, {"sync_ref_model": True}], ids=str)
def test_a_trained_adapter_is_its_own_reference_and_the_margin_grows(options, tmp_path):
    model = get_peft_model(lettered(), LoraConfig(r=2, init_lora_weights=False))
    _, logs = run(burnish, "DPO", ROWS, {"num_train_epochs": 3} | options, tmp_path, model=model)
    assert logs[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert logs[-1]["rewards/margins"] > 0.01


@pytest.mark.parametrize("name", PAIR_LOSSES)
def test_a_large_margin_has_a_finite_loss_and_gradient(name):
    logratios = torch.tensor([[300.0, -300.0], [-300.0, 300.0]], requires_grad=True)
    ones = torch.ones(2, 2)
    costs = PAIR_LOSSES[name].cost(Pairs(logratios, -ones, logratios, ones, [2], beta=1, smoothing=0.1, tau=0.05))
    costs.sum().backward()
    assert costs.isfinite().all() and logratios.grad.isfinite().all()


@pytest.mark.parametrize("name", F_DIVERGENCES)
def test_a_rejected_side_that_has_fallen_far_has_a_finite_gradient(name):
    logratios, ones = torch.tensor([[0.5], [-300.0]], requires_grad=True), torch.ones(2, 1)
    PAIR_LOSSES["sigmoid"].cost(Pairs(logratios, -ones, F_DIVERGENCES[name](logratios, 0.5), ones, [1], 0.1)).backward()
    assert logratios.grad.isfinite().all()


def test_a_reference_that_cannot_follow_is_refused_before_training(tmp_path):
    given = {"ref_model": lettered(1), "peft_config": LoraConfig(r=2)}
    with pytest.raises(InputError, match="Leave ref_model out"):
        build(burnish, "DPO", ROWS, {"sync_ref_model": True}, tmp_path, **given)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss_type": "kto_pair"}, "loss_type.*'apo_zero'"),
        ({"loss_type": []}, "loss_type"),
        ({"loss_weights": [1.0, 2.0]}, "loss_weights needs one number"),
        ({"label_smoothing": 0.1}, "used by no loss.*robust"),
        ({"loss_type": "robust", "label_smoothing": 0.5}, "below 0.5"),
        ({"loss_type": "exo_pair"}, "above 0"),
        ({"loss_type": ["sigmoid", "aot"], "f_divergence_type": "forward_kl"}, "the aot loss"),
        ({"loss_type": "sft", "f_divergence_type": "forward_kl"}, "the sft loss"),
        ({"loss_type": "sft", "ld_alpha": 0.5}, "ld_alpha does not apply"),
        ({"ld_alpha": 2}, "from 0 to 1"),
        ({"loss_type": "aot", "per_device_train_batch_size": 1}, "Raise per_device_train_batch_size"),
        ({"sync_ref_model": True, "precompute_ref_log_probs": True}, "Choose one"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(InputError, match=message):
        DPOConfig(**options)


@pytest.mark.parametrize("name", ["discopop_tau", "f_alpha_divergence_coef"])
def test_an_idle_option_says_so(name, caplog):
    DPOConfig(**{name: 0.25})
    assert f"{name} has no effect without" in caplog.text


def test_the_public_loss_checks_its_options():
    assert PreferenceLoss(0.2, loss_type="ipo") == PreferenceLoss(beta=0.2, loss_type=("ipo",))
    with pytest.raises(InputError, match="choose from sigmoid"):
        PreferenceLoss(loss_type="sigmod")
