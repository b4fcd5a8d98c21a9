"""KTO, compared with TRL on whole runs that start away from the reference."""

import inspect
import logging

import pytest
import torch
import transformers
import trl
from datasets import Dataset
from resuming import Runs
from tiny import GPT2, save_lettered, save_tiny

import burnish
from burnish.errors import InputError

WORDS = ["red", "blue sky", "a green tree", "cold", "very warm indeed", "two", "nine lives", "so"]
ROWS = [
    {"prompt": "Say" + " it" * (n % 3) + f" {n}:", "completion": f" {w}", "label": n % 3 > 0}
    for n, w in enumerate(WORDS)
]
PAIRS = [{"prompt": f"Say {n}:", "chosen": f" {WORDS[n]}", "rejected": f" {WORDS[n + 4]}"} for n in range(4)]
SGD = {"optim": "sgd", "learning_rate": 0.05, "max_grad_norm": 0.0, "num_train_epochs": 1}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Two models without a pad token. The second is worse at any text, which keeps the KL estimate above 0."""
    return [save_lettered(tmp_path_factory.mktemp("kto"), initializer_range=spread) for spread in (0.1, 0.3)]


@pytest.fixture
def kto(models, quiet):
    def build(rows=ROWS, library=burnish, given=None, **options):
        args = library.KTOConfig(**quiet | SGD | {"per_device_train_batch_size": 4} | options)
        return library.KTOTrainer(models[0], args=args, train_dataset=Dataset.from_list(rows), **given or {})

    return build


def run(trainer):
    """The change in the weights, and the log of each step."""
    before = torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach().clone()
    trainer.train()
    return torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach() - before, trainer.state.log_history[
        :-1
    ]


def other(models):
    return {"ref_model": transformers.AutoModelForCausalLM.from_pretrained(models[1])}


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (ROWS, {"desirable_weight": 0.7, "undesirable_weight": 1.3, "num_train_epochs": 2, "beta": 0.3}),
        (PAIRS, {"per_device_train_batch_size": 2, "seed": 3}),
        (ROWS[:7], {"loss_type": "apo_zero_unpaired"}),
        (ROWS, {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}),
    ],
)
def test_updates_and_logs_are_trls(kto, models, rows, options):
    (ours, logs), (theirs, trl_logs) = (run(kto(rows, lib, other(models), **options)) for lib in (burnish, trl))
    assert (ours - theirs).norm() < 1e-3 * theirs.norm()
    assert any(entry["kl"] > 0 for entry in logs) == ("loss_type" not in options)
    for entry, trl_entry in zip(logs, trl_logs, strict=True):
        assert {name for name in entry if "/" in name and "time" not in name} == {n for n in trl_entry if "/" in n}
        # TRL takes a mean of its micro-batches' means.
        names = ["loss", "kl", "grad_norm", "epoch"] if "gradient_accumulation_steps" in options else trl_entry
        assert {name: entry[name] for name in names} == pytest.approx(
            {n: trl_entry[n] for n in names}, rel=2e-3, abs=1e-5
        )


def test_a_synced_reference_follows_as_in_trl(kto):
    options = {"sync_ref_model": True, "ref_model_sync_steps": 1, "num_train_epochs": 2, "learning_rate": 0.5}
    (ours, _), (theirs, _) = (run(kto(library=library, **options)) for library in (burnish, trl))
    fixed, _ = run(kto(**options | {"sync_ref_model": False}))
    assert (ours - theirs).norm() < 1e-3 * theirs.norm() < (fixed - theirs).norm() / 5


@pytest.mark.parametrize("options", [{"precompute_ref_log_probs": True}, {"micro_batch_tokens": 1, "layout": "rows"}])
def test_precomputing_and_splitting_change_no_update(kto, models, options):
    (plain, _), (changed, _) = (run(kto(given=other(models), num_train_epochs=2, **o)) for o in ({}, options))
    assert (plain - changed).norm() < 1e-4 * plain.norm()


def test_it_starts_at_a_half_and_learns_the_labels(kto):
    _, logs = run(kto(optim="adamw_torch", learning_rate=1e-2, per_device_train_batch_size=8, num_train_epochs=5))
    assert (logs[0]["loss"], logs[0]["kl"]) == pytest.approx((0.5, 0), abs=1e-5)
    assert logs[-1]["rewards/chosen"] > 0.1 and logs[-1]["rewards/rejected"] < -0.1


def test_the_reference_computes_each_prompt_once(kto):
    rows = [{"prompt": f"{n}" + "w" * 200, "completion": f" {WORDS[n]}", "label": n < 2} for n in range(4)]
    trainer, seen = kto(rows), []
    trainer.model.get_input_embeddings().register_forward_hook(lambda _, args, out: seen.append(args[0].numel()))
    trainer.train()
    assert len(seen) == 3 and max(seen) < 4 * 230


def test_a_mismatch_is_cut_to_the_models_positions(tmp_path, quiet):
    folder = save_tiny(tmp_path / "short", GPT2, "gpt2", n_positions=16)
    rows = [{"prompt": " a" * n, "completion": " b" * (14 - n), "label": n > 1} for n in (1, 12)]
    trainer = burnish.KTOTrainer(folder, args=burnish.KTOConfig(**quiet | SGD), train_dataset=rows)
    assert trainer.train().training_loss == pytest.approx(0.5, abs=1e-5)


@pytest.mark.parametrize(
    ("rows", "options", "said"),
    [
        (ROWS, {}, "desirable_weight between 0.60 and 0.80, or undesirable_weight between 1.25 and 1.67"),
        (ROWS, {"desirable_weight": 0.6}, None),
        (PAIRS, {"desirable_weight": 3.0}, None),
        (ROWS[1:3], {}, "Every completion is labelled true"),
    ],
)
def test_unbalanced_labels_get_a_warning(kto, caplog, rows, options, said):
    kto(rows, **options)
    warnings = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    assert any(said in message for message in warnings) if said else not warnings


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (ROWS, {"per_device_train_batch_size": 1}, "must be 2 or more"),
        (ROWS, {"loss_type": "sigmoid"}, "apo_zero_unpaired"),
        (ROWS, {"sync_ref_model": True, "precompute_ref_log_probs": True}, "only one"),
        (ROWS, {"desirable_weight": 0, "undesirable_weight": 0}, "both 0"),
        ([{"text": "a"}], {}, "burnish sft"),
        ([{"chosen": "4", "rejected": "5"}], {}, "the prompt is empty"),
    ],
)
def test_refusals(kto, rows, options, message):
    with pytest.raises(InputError, match=message):
        kto(rows, **options)


@pytest.mark.parametrize("name", ["KTOTrainer", "RewardTrainer"])
def test_signatures_are_trls(name):
    ours, theirs = (inspect.signature(getattr(library, name).__init__).parameters for library in (burnish, trl))
    assert list(ours) == list(theirs)


def test_a_set_that_the_reference_cannot_score_does_not_stop_a_run_that_never_evaluates(tmp_path, caplog):
    """Each row fits the reference, but the long prompt with the long completion does not."""
    reference = save_lettered(tmp_path / "short", "gpt2", n_positions=32)
    short = [{"prompt": "a", "completion": "b", "label": label} for label in (True, False)]
    long = [short[0] | {"prompt": "a" * 24}, short[1] | {"completion": "b" * 24}]
    options = {"precompute_ref_log_probs": True, "max_steps": 1}
    trainer = Runs(tmp_path)("kto", options, ref_model=reference, train_dataset=short, eval_dataset=long)
    assert trainer.train().global_step == 1
    assert "eval_dataset cannot be evaluated" in caplog.text
