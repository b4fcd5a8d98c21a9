"""What follows `metric_for_best_model`: the best checkpoint, early stopping, and a plateau schedule."""

import math
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from algorithms.test_every_method import ANSWERED
from plain import flat_weights
from resuming import Runs, assert_same, check_resumes, checkpoint, weights
from transformers import AutoModelForCausalLM, EarlyStoppingCallback

from burnish import InputError

SCORES = [None, math.nan, 0.7, 0.4, 0.5, 0.1, 0.1]  # by step
JUDGED = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "score", "logging_steps": 1}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return Runs(tmp_path_factory.mktemp("runs"))


def judged(runs, options, **arguments):
    def score(_):
        return {"score": SCORES[trainer.state.global_step]}

    trainer = runs("sft", JUDGED | options, eval_dataset=ANSWERED[10:], compute_metrics=score, **arguments)
    return trainer


def kept(trainer):
    return sorted(int(path.name.partition("-")[2]) for path in Path(trainer.args.output_dir).glob("checkpoint-*"))


@pytest.mark.parametrize(
    ("options", "best", "left"),
    [
        ({"save_total_limit": 2}, 2, [2, 4]),
        ({"save_total_limit": 1, "save_only_model": True}, 2, [2]),
        ({"save_strategy": "best", "greater_is_better": False}, 3, [2, 3]),
        ({"save_steps": 4}, 2, [2, 4]),
    ],
)
def test_the_best_weights_are_kept_and_loaded(runs, options, best, left):
    (trainer := judged(runs, options | {"load_best_model_at_end": True})).train()
    assert kept(trainer) == left
    assert (trainer.state.best_metric, trainer.state.best_global_step) == (SCORES[best], best)
    assert trainer.state.best_model_checkpoint == str(checkpoint(trainer, best))
    assert torch.equal(weights(trainer), flat_weights(AutoModelForCausalLM.from_pretrained(checkpoint(trainer, best))))


def test_the_best_is_found_in_a_run_that_has_moved(runs, tmp_path):
    (unbroken := judged(runs, {"load_best_model_at_end": True})).train()
    shutil.move(unbroken.args.output_dir, tmp_path / "moved")
    resumed = judged(runs, {"load_best_model_at_end": True, "output_dir": str(tmp_path / "moved")})
    resumed.train(checkpoint(resumed, 3))
    assert_same(resumed, unbroken)


def test_early_stopping_goes_on_counting_if_asked_to(runs):
    def build(restore):
        options = {"max_steps": 6, "restore_callback_states_from_checkpoint": restore}
        return judged(runs, options, callbacks=[EarlyStoppingCallback(2)])

    unbroken = check_resumes(partial(build, True), steps=[3, 4])  # the second is where it stopped
    assert unbroken.state.global_step == 4
    assert build(False).train(checkpoint(unbroken, 3)).global_step == 5


def test_a_plateau_lowers_the_rate_also_in_a_resumed_run(runs):
    plateau = {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"mode": "max", "patience": 1}}
    unbroken = check_resumes(partial(judged, runs, plateau | {"max_steps": 5}), steps=[3, 4])
    rates = [entry["learning_rate"] for entry in unbroken.state.log_history if "learning_rate" in entry]
    assert rates == pytest.approx([0.01] * 4 + [0.001])


def test_the_end_of_an_epoch_is_evaluated_once_although_its_last_step_was_saved_before(runs):
    options = {"eval_strategy": "epoch", "eval_on_start": True}
    unbroken = check_resumes(partial(runs, "sft", options, eval_dataset=ANSWERED[10:]), steps=[3, 4])
    assert [entry["step"] for entry in unbroken.state.log_history if "eval_loss" in entry] == [0, 3, 4]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"metric_for_best_model": "bleu"}, "eval_bleu, .* Choose one of: eval_loss"),
        ({"metric_for_best_model": None, "save_strategy": "best"}, "needs metric_for_best_model"),
        ({"eval_strategy": "no", "save_strategy": "best"}, "Set eval_strategy"),
    ],
)
def test_a_score_that_never_comes_is_refused(runs, options, reason):
    with pytest.raises(InputError, match=reason):
        judged(runs, options).train()


def test_a_best_in_another_runs_folder_does_not_cost_this_run_its_only_checkpoint(runs):
    (first := judged(runs, {})).train()
    (second := judged(runs, {"save_total_limit": 1})).train(checkpoint(first, 3))
    assert Path(second.state.best_model_checkpoint) == checkpoint(first, 2)
    assert kept(second) == [4]
