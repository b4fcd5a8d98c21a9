"""A run that cannot do its job ends with an error, and one with a passing fault does not."""

import math
from pathlib import Path

import agents
import pytest
import torch
from algorithms.test_every_method import reward
from resuming import Runs, checkpoint
from transformers import TrainerCallback

from burnish import InputError
from burnish.runtime.records import read_record
from burnish.training.monitoring import health

UNSAVED = {"save_strategy": "no", "max_steps": 40}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return Runs(tmp_path_factory.mktemp("runs"))


class Spoil(TrainerCallback):
    def __init__(self, *steps):
        self.steps = steps

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        if state.global_step + 1 in self.steps:
            next(model.parameters()).grad.fill_(torch.nan)


def rewarding(applies):
    def sometimes(completion_ids, trainer_state):
        return reward(completion_ids) if applies(trainer_state.global_step) else [None] * len(completion_ids)

    return sometimes


def failed(trainer, message, **arguments):
    """The step at which it ended."""
    with pytest.raises(InputError, match=message):
        trainer.train(**arguments)
    run = read_record(Path(trainer.args.output_dir)).run
    assert run["status"] == "failed"
    assert message in run["error"]
    return trainer.state.global_step


@pytest.mark.parametrize(("max_steps", "last"), [(30, 6), (2, 2), (1, 1)])
def test_a_learning_rate_that_ruins_the_model_is_an_error(runs, max_steps, last):
    options = UNSAVED | {"learning_rate": 1e20, "max_steps": max_steps}
    assert failed(runs("sft", options), "Training has diverged") == last


@pytest.mark.parametrize(("steps", "last"), [((2, 4, 6, 8, 10), 10), ((11, 12), 12)])
def test_gradients_that_are_often_not_finite_or_stay_so_are_an_error(runs, steps, last):
    assert failed(runs("sft", UNSAVED | {"max_steps": 12}, callbacks=[Spoil(*steps)]), "not finite") == last


def test_a_few_skipped_steps_are_not(runs):
    assert runs("sft", UNSAVED | {"max_steps": 12}, callbacks=[Spoil(1, 2, 3, 12)]).train().global_step == 12


def test_a_diverging_critic_is_an_error(runs):
    assert failed(runs("ppo", UNSAVED | {"critic_learning_rate": 1e20}), "diverged") < 10


def test_a_diverging_run_keeps_its_last_sound_checkpoint(runs):
    trainer = runs("sft", {"max_steps": 20, "save_steps": 2, "save_total_limit": 1}, callbacks=[Spoil(*range(3, 20))])
    assert failed(trainer, "diverged") == 7
    assert [checkpoint(trainer, step).is_dir() for step in (2, 7)] == [True, True]


@pytest.mark.parametrize("case", ["grpo", "online_dpo", "ppo"])
def test_rewards_that_are_always_none_are_an_error(runs, case):
    options = UNSAVED | ({"num_ppo_epochs": 1} if case == "ppo" else {})
    assert failed(runs(case, options, reward_funcs=rewarding(lambda _: False)), "Every reward was None") == 16


def test_a_short_run_without_any_reward_fails_however_often_it_is_resumed(runs):
    options, never = UNSAVED | {"max_steps": 2}, rewarding(lambda _: False)
    assert failed(first := runs("grpo", options, reward_funcs=never), "Every reward was None") == 2
    again = runs("grpo", options, reward_funcs=never)
    assert failed(again, "Every reward was None", resume_from_checkpoint=checkpoint(first, 2)) == 2


def test_a_reward_that_stops_answering_is_an_error_and_one_for_few_rows_is_not(runs):
    assert failed(runs("grpo", UNSAVED, reward_funcs=rewarding(lambda step: step < 2)), "reward was None") == 18
    rare = runs("grpo", UNSAVED | {"max_steps": 26}, reward_funcs=rewarding(lambda step: step in (5, 24)))
    assert rare.train().global_step == 26


def test_a_whole_run_without_a_gradient_is_an_error_unless_it_is_a_trial(runs):
    def build(max_steps):
        options = UNSAVED | {"max_steps": max_steps, "beta": 0, "entropy_coef": 0}
        return runs("grpo", options, reward_funcs=lambda prompts, **_: [0.0] * len(prompts))

    assert failed(build(20), "Nothing was learned") == 20
    assert build(3).train().global_step == 3


def test_a_long_run_without_a_gradient_does_not_wait_for_its_end(runs, monkeypatch):
    monkeypatch.setattr(health, "_MOST_IDLE", 4)
    options = UNSAVED | {"beta": 0, "entropy_coef": 0}
    trainer = runs("grpo", options, reward_funcs=lambda prompts, **_: [0.0] * len(prompts))
    assert failed(trainer, "Nothing was learned") == 4


@pytest.mark.parametrize(("answers_at", "last"), [(None, 16), (2, 18)])
def test_tools_that_stay_broken_are_an_error(tmp_path, answers_at, last):
    def act():
        if trainer.state.global_step + 1 != answers_at:
            raise ConnectionError("the search is away")
        return "found"

    trainer = agents.build(tmp_path, options={"max_steps": 19}, tools=[agents.tool(act)])
    with agents.scripted(trainer.chat, agents.call("act"), "Yes."):
        assert failed(trainer, "Every call that reached a tool") == last


def test_a_step_whose_logits_are_nan_logs_no_entropy(runs):
    trainer = runs("sft", UNSAVED | {"learning_rate": 1e20, "logging_steps": 1})
    failed(trainer, "diverged")
    assert all(math.isnan(trainer.state.log_history[-1][name]) for name in ("loss", "entropy"))
