"""ORPO and CPO, against TRL's and by themselves."""

import math
from importlib import import_module

import numpy as np
import pictured
import pytest
import torch
from paired import assert_same, build, run
from plain import distance
from tiny import letter_tokenizer
from trainers.test_dpo import ROWS

import burnish
from burnish import Batch, CPOConfig, InputError, ORPOConfig, ORPOTrainer, Scores, Sequence
from burnish.objectives.preference import OddsRatioLoss

pytestmark = pytest.mark.filterwarnings("ignore:You are importing from 'trl.experimental'")
METRICS = [
    *(f"{kind}/{side}" for kind in ("rewards", "logps") for side in ("chosen", "rejected")),
    *("rewards/margins", "rewards/accuracies", "nll_loss", "log_odds_ratio", "log_odds_chosen"),
]
SLOW = {"learning_rate": 0.004, "beta": 0.3, "remove_unused_columns": False}


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("ORPO", {"beta": 2.0}),
        ("ORPO", {"max_length": 8}),  # which cuts some answers, and leaves one row none
        ("CPO", {"cpo_alpha": 0.5, "label_smoothing": 0.2}),
        ("CPO", {"loss_type": "hinge", "beta": 0.05}),
        ("CPO", {"loss_type": "ipo", "alpha": -0.1}),
        ("CPO", {"loss_type": "simpo", "beta": 2.0, "simpo_gamma": 1.5, "label_smoothing": 0.1}),
        ("CPO", {"loss_type": "alphapo", "alpha": 0.25, "learning_rate": 0.02}),
    ],
    ids=str,
)
def test_values_gradients_and_metrics_are_trls(method, options, tmp_path):
    libraries = (burnish, import_module(f"trl.experimental.{method.lower()}"))
    ours, theirs = (run(library, method, ROWS, SLOW | options, tmp_path) for library in libraries)
    assert set(ours[1][0]) >= set(theirs[1][0])
    shared = [name for name in METRICS if name in theirs[1][0]]
    assert_same(ours, theirs, [name for name in shared if theirs[1][0][name] or name != "nll_loss"])
    assert distance(ours[0], theirs[0]) < 1e-4


@pytest.mark.parametrize("method", ["ORPO", "CPO"])
def test_conversations_differ_from_trls_only_by_what_follows_the_stop(method, tmp_path):
    asked = [[{"role": "user", "content": row["prompt"]}] for row in ROWS]
    chats = [
        {side: [*prompt, {"role": "assistant", "content": row[side]}] for side in ("chosen", "rejected")}
        for prompt, row in zip(asked, ROWS, strict=True)
    ]
    theirs = import_module(f"trl.experimental.{method.lower()}")
    tokenizer = letter_tokenizer()  # without a newline after the stop, where TRL would add another stop
    tokenizer.chat_template, tokenizer.pad_token = tokenizer.chat_template.replace("<|im_end|>\n", "<|im_end|>"), "¿"
    updates = (run(each, method, chats, SLOW, tmp_path, processing_class=tokenizer)[0] for each in (burnish, theirs))
    assert distance(*updates) < 1e-4


def test_orpo_trains_the_prompt_of_the_chosen_side_but_no_image_in_it(tmp_path):
    model = pictured.save_seeing(tmp_path / "model", pictured.small_processor())
    prompt = pictured.says(pictured.noise(0), "What?")
    rows = [{"prompt": prompt, "chosen": pictured.answer("Noise."), "rejected": pictured.answer("A cat.")}]
    args = ORPOConfig(str(tmp_path), use_cpu=True, max_steps=1, save_strategy="no", disable_tqdm=True)
    trainer = ORPOTrainer(model, args, train_dataset=rows)
    chosen, rejected = trainer._splits.train.examples[0]
    [image] = chosen.media
    assert np.flatnonzero(~chosen.trained).tolist() == sorted({0, *range(image.start, image.stop)})
    reply = chosen.targets[int(chosen.columns["prompt_targets"]) :]
    assert [trainer.chat.decode(ids).strip() for ids in (reply, rejected.targets)] == ["Noise.", "A cat."]
    assert math.isfinite(trainer.train().training_loss)


@pytest.mark.parametrize("logprobs", [[0.0, -1.0], [-1.0, 0.0], [0.0, 0.0], [-300.0, -1.0]], ids=str)
def test_certain_and_impossible_answers_have_finite_odds(logprobs):
    side = Sequence.from_completion([1], [2]).with_columns(weights=1, mean_chosen_length=1, prompt_targets=0)
    logprobs = torch.tensor(logprobs, requires_grad=True)
    loss, _ = OddsRatioLoss()(Scores(logprobs, mean_logit=logprobs), Batch([side, side], logprobs.device, [2]))
    loss.backward()
    assert loss.isfinite() and logprobs.grad.isfinite().all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss_type": "kto_pair"}, "loss_type.*'simpo'"),
        ({"loss_type": "alphapo", "cpo_alpha": 0.5}, "Leave cpo_alpha out"),
        ({"is_encoder_decoder": True}, "is_encoder_decoder.*causal"),
        ({"generate_during_eval": True}, "generate_during_eval.*LogCompletionsCallback"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(InputError, match=message):
        CPOConfig(**options)


@pytest.mark.parametrize("given", [{"model": None}, {"model_init": print}, {"data_collator": print}], ids=str)
def test_a_refused_argument_is_named(given, tmp_path):
    with pytest.raises(InputError, match=next(iter(given))):
        build(burnish, "CPO", ROWS, {}, tmp_path, **given)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"simpo_gamma": 1.0}, "simpo_gamma has no effect"),
        ({"loss_type": "ipo", "label_smoothing": 0.1}, "label_smoothing has no effect"),
        ({"max_completion_length": 64}, "max_completion_length=64 has no effect"),
        ({"loss_type": "alphapo"}, "plain SimPO"),
    ],
)
def test_an_idle_option_says_so(options, said, caplog):
    CPOConfig(loss_type="alphapo", alpha=0.1, simpo_gamma=1.0, label_smoothing=0.1, is_encoder_decoder=False)
    assert not caplog.messages
    CPOConfig(**options)
    assert said in caplog.text
