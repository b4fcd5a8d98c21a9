"""Sampling and rewards that run ahead of training. Overlap is shown by waits that would otherwise never end."""

import itertools
import json
import logging
import random
import signal
import threading
import time

import agents
import math_verify
import numpy as np
import pytest
import torch
from algorithms.test_every_method import ASKED, CASES, coarse_reward, reward
from ranks import on_ranks
from resuming import Runs, checkpoint, trained, weights
from tiny import letter_tokenizer, tiny_model
from transformers import AutoModelForSequenceClassification, TrainerCallback

from burnish import InputError, Sampler
from burnish.algorithms.online import GenerationSchedule, GenerationSettings
from burnish.errors import SamplerLostError
from burnish.rewards import accuracy_reward
from burnish.runtime.serialization import load_state

AHEAD = {"max_staleness": 2, "max_steps": 5, "logging_steps": 1, "save_steps": 0}
NUMBERED = [row | {"number": number} for number, row in enumerate(ASKED)]
PATIENCE = 60  # seconds


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return Runs(tmp_path_factory.mktemp("staleness"))


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry and "loss" in entry]


def watched(trainer):
    """Gains `.steps`: the sequences that each step trained on."""
    forward_backward, trainer.steps = trainer.learner.forward_backward, []

    def watch(units, loss):
        trainer.steps.append([sequence for unit in units for sequence in unit])
        return forward_backward(units, loss)

    trainer.learner.forward_backward = watch
    return trainer


def prompts(trainer):
    return [[sequence.prompt.tokens.tolist() for sequence in step] for step in trainer.steps]


def at_step_end(act):
    class Callback(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            act(state.global_step, control)

    return Callback()


@pytest.mark.parametrize("case", ["rloo", "gfpo", "online_dpo", "distillation", "sdft", "sdpo"])
def test_a_method_trains_on_the_same_prompts_with_samples_up_to_two_steps_old(runs, case):
    prefetcher, plain = (trained(lambda k=k: watched(runs(case, AHEAD | {"max_staleness": k}))) for k in (2, 0))
    assert prompts(prefetcher) == prompts(plain)
    assert logged(prefetcher, "staleness/max") == [0, 1, 2, 2, 2]
    assert not logged(plain, "staleness/max")


def test_every_config_that_samples_has_the_option(runs):
    for case, (name, *_) in CASES.items():
        assert hasattr(runs(case).args, "max_staleness") == (
            name not in ("SFT", "DPO", "ORPO", "CPO", "KTO", "Reward")
        ), case


def test_only_the_steps_of_gkd_that_sample_are_stale(runs):
    trainer = trained(lambda: watched(runs("gkd", AHEAD | {"max_steps": 8})))
    sampled = [number for number, step in enumerate(trainer.steps) if "sampler_logprobs" in step[0].columns]
    assert 0 < len(sampled) < 8
    assert logged(trainer, "staleness/max") == [min(number, 2) for number in sampled]


@pytest.mark.parametrize(
    ("options", "ages"),
    [
        ({}, [0, 1, 2, 2, 2, 2]),
        ({"num_iterations": 2}, [0, 1, 1, 2, 1, 2]),
        ({"gradient_accumulation_steps": 2, "steps_per_generation": 1}, [0, 1, 2, 2, 2, 2]),
    ],
)
def test_the_weights_that_wrote_a_sample_are_as_old_as_the_log_says(runs, options, ages):
    trainer = watched(runs("grpo", AHEAD | {"max_steps": 6} | options))
    trainer.learner.snapshot("0")
    trainer.add_callback(at_step_end(lambda step, _: trainer.learner.snapshot(str(step))))
    trainer.train()

    def wrote(version, sequences):
        scores = trainer.learner.forward(sequences, weights=str(version))
        pairs = zip(scores, sequences, strict=True)
        return all(np.allclose(found.logprobs, s.columns["sampler_logprobs"], atol=1e-4) for found, s in pairs)

    found = [[step - v for v in range(step + 1) if wrote(v, sequences)] for step, sequences in enumerate(trainer.steps)]
    assert found == [[age] for age in ages]
    assert logged(trainer, "staleness/max") == logged(trainer, "staleness/mean") == ages


def test_reuse_that_leaves_no_room_is_named(runs, caplog):
    trainer = trained(lambda: runs("grpo", AHEAD | {"num_iterations": 3}))
    assert "leaves no room to sample ahead. Raise it to 3" in caplog.text
    assert logged(trainer, "staleness/max") == [0, 1, 2, 0, 1]


def test_a_plan_names_the_steps_that_use_each_batch():
    for rows, parts, iterations, accumulation in itertools.product((2, 5, 7), (1, 2, 3), (1, 2), (1, 2, 4)):
        settings = GenerationSettings(
            num_generations=parts,  # so that a batch has two prompts
            batch_size=2,
            accumulation_steps=accumulation,
            steps_per_generation=parts,
            num_iterations=iterations,
            shuffle=False,
            seed=0,
        )
        schedule = GenerationSchedule(rows, settings)
        used = [{batch for batch, _ in schedule.uses(step)} for step in range(30)]
        for batch in range(4):
            assert list(schedule.steps_of(batch)) == [step for step, batches in enumerate(used) if batch in batches]
        for step in range(1, 30):
            assert schedule.first_batch(step) == max(used[step - 1]) + 1


def test_batches_are_scored_together_and_while_a_step_trains(runs):
    together, stepped, seen = threading.Barrier(3), threading.Event(), []

    def slow(completion_ids, trainer_state, **_):
        if trainer_state.global_step < 3:
            together.wait(PATIENCE)
        if trainer_state.global_step == 2:
            assert stepped.wait(PATIENCE)
        seen.append(trainer_state.global_step)
        return reward(completion_ids)

    runs("grpo", AHEAD, reward_funcs=slow, callbacks=[at_step_end(lambda step, _: step == 2 and stepped.set())]).train()
    assert sorted(seen) == [0, 1, 2, 3, 4], "nothing is sampled beyond the last step"


def test_the_weights_do_not_depend_on_how_long_rewards_take(runs):
    def dawdling(completion_ids, **_):
        time.sleep(random.random() / 10)
        return coarse_reward(completion_ids)

    options = AHEAD | {"dynamic_sampling_type": "filter", "num_generations": 2}
    first, second = (trained(lambda f=f: runs("grpo", options, reward_funcs=f)) for f in (coarse_reward, dawdling))
    assert any(logged(first, "dynamic_sampling/extra_prompts"))
    assert torch.equal(weights(first), weights(second))


def test_tools_run_while_a_step_trains_and_no_environment_serves_two_batches(tmp_path):
    stepped, busy, made = threading.Event(), set(), []

    class Place:
        def __init__(self):
            made.append(self)

        def reset(self, number, **_):
            assert self not in busy
            busy.add(self)
            self.number = number

        def act(self) -> str:
            """Acts."""
            return f"done {self.number < 2 or stepped.wait(PATIENCE)}"

    def judge(environments, number, completions, **_):
        assert [place.number for place in environments] == number
        assert all(messages[1]["content"] == "done True" for messages in completions)
        busy.difference_update(environments)
        return [0.0, 1.0]

    rows = [{"prompt": agents.user("Go"), "number": number} for number in range(8)]
    options = {"max_staleness": 2, "max_steps": 8, "shuffle_dataset": False}
    given = {"train_dataset": rows, "reward_funcs": judge, "environment_factory": Place}
    callbacks = [at_step_end(lambda step, _: step == 2 and stepped.set())]
    agents.play(tmp_path, agents.call("act"), "Done.", options=options, callbacks=callbacks, **given)
    assert 4 <= len(made) <= 6 and not busy


def test_episodes_are_decoded_on_the_training_thread_between_updates(tmp_path):
    class Partner:
        def reset(self, **_):
            return None

        @agents.burnish.responder
        def reply(self, messages):
            time.sleep(0.02)
            return "More."

    options = {"max_staleness": 2, "max_steps": 5, "max_turns": 3, "max_completion_length": 200}
    trainer = agents.build(tmp_path, options=options, environment_factory=Partner)
    with torch.no_grad():  # so that turns end soon
        trainer.model.lm_head.bias = torch.nn.Parameter(torch.zeros(len(trainer.processing_class)), False)
        trainer.model.lm_head.bias[trainer.processing_class.eos_token_id] = 5
    threads = set()
    trainer.model.get_input_embeddings().register_forward_hook(lambda *_: threads.add(threading.current_thread()))
    trainer.train()
    assert threads == {threading.current_thread()}
    assert logged(trainer, "episodes/mean_turns") == [3] * 5
    assert 1 <= max(logged(trainer, "staleness/max")) <= 2


def test_rewards_that_need_the_training_thread_are_moved_there(runs):
    threads = set()

    def timed(completion_ids, log_extra, **_):
        log_extra("note", ["seen"] * len(completion_ids))
        try:
            return [float(math_verify.verify(math_verify.parse("1/2"), math_verify.parse("0.5")))] * len(completion_ids)
        except Exception:
            return [0.0] * len(completion_ids)

    def accurate(**given):
        rewards = accuracy_reward(given["completions"], ["1"] * len(given["completions"]))
        threads.add(threading.current_thread())
        return rewards

    config = tiny_model("llama", vocab_size=len(letter_tokenizer()), num_labels=1).config
    judge, plain = AutoModelForSequenceClassification.from_config(config), signal.signal
    given = {"reward_funcs": [timed, accurate, judge], "reward_processing_classes": [None, None, letter_tokenizer()]}
    trainer = runs("grpo", AHEAD | {"log_completions": True, "max_steps": 3}, **given)
    judge.get_input_embeddings().register_forward_hook(lambda *_: threads.add(threading.current_thread()))
    trainer.train()
    assert logged(trainer, "rewards/timed/mean") == [1] * 3
    assert threads == {threading.current_thread()} and signal.signal is plain
    assert {json.dumps(line["extra"]) for line in journal(trainer)} == {'{"note": "seen"}'}


def journal(trainer):
    return list(map(json.loads, checkpoint(trainer, 0).with_name("completions.jsonl").read_text().splitlines()))


def test_a_reward_that_fails_ahead_ends_the_run_at_its_own_step(runs):
    def failing(completion_ids, trainer_state, **_):
        return reward(completion_ids) if trainer_state.global_step != 3 else 1 / 0

    trainer = runs("grpo", AHEAD, reward_funcs=failing)
    with pytest.raises(InputError, match="Reward function failing raised ZeroDivisionError"):
        trainer.train()
    assert trainer.state.global_step == 3


def test_a_resumed_run_neither_skips_nor_repeats_the_prompts_in_flight(runs, caplog):
    options = AHEAD | {"max_steps": 7, "save_steps": 2, "log_completions": True}
    options |= {"eval_strategy": "steps", "eval_steps": 1}
    given = {"train_dataset": NUMBERED, "eval_dataset": NUMBERED[:1]}
    unbroken = trained(lambda: watched(runs("grpo", options, **given)))
    stop = at_step_end(lambda step, control: setattr(control, "should_training_stop", step == 3))
    broken = watched(runs("grpo", options, callbacks=[stop], **given))
    with caplog.at_level(logging.INFO, "burnish"):
        broken.train()
    assert "in flight for 2 prompts are discarded" in caplog.text
    resumed = watched(runs("grpo", options | {"output_dir": broken.args.output_dir}, **given))
    resumed.train(resume_from_checkpoint=checkpoint(broken, 2))
    assert prompts(broken)[:2] + prompts(resumed) == prompts(unbroken)
    assert logged(resumed, "staleness/max") == [0, 1, 0, 1, 2, 2, 2]
    lines = [[(line["step"], line["prompt"], "evaluation" in line) for line in journal(t)] for t in (resumed, unbroken)]
    assert lines[0] == lines[1]
    assert [step for step, _, evaluation in lines[0] if not evaluation] == sorted(list(range(7)) * 4)


def losing(monkeypatch, after):
    """The sampler's batches fail from this one on, as they do without a server."""
    submit, count = Sampler.submit, itertools.count()

    def lost(*arguments):
        future = submit(*arguments)
        if next(count) >= after:
            (future := type(future)()).set_exception(SamplerLostError("No server is left."))
        return future

    monkeypatch.setattr(Sampler, "submit", lost)


@pytest.mark.parametrize("staleness", [0, 2])
def test_a_run_that_loses_its_sampler_halfway_through_a_step_saves_the_last_whole_one(runs, monkeypatch, staleness):
    options = AHEAD | {"max_staleness": staleness, "gradient_accumulation_steps": 2, "steps_per_generation": 1}
    options |= {"save_only_model": True}
    unbroken = trained(lambda: watched(runs("grpo", options, train_dataset=NUMBERED)))
    broken = watched(runs("grpo", options, train_dataset=NUMBERED))
    with monkeypatch.context() as patch, pytest.raises(InputError, match=r"left\. Stopped after step 2.*To go on"):
        losing(patch, after=5)
        broken.train()
    assert load_state(checkpoint(broken, 2) / "run.safetensors")["algorithm"]["num_groups"] == 4
    resumed = watched(runs("grpo", options | {"output_dir": broken.args.output_dir}, train_dataset=NUMBERED))
    resumed.train(resume_from_checkpoint=True)
    assert prompts(broken) + prompts(resumed) == prompts(unbroken)


def test_two_ranks_run_ahead_as_one_does_and_stop_together(runs, monkeypatch, tmp_path):
    options = AHEAD | {"optim": "sgd", "num_generations": 2, "learning_rate": 0.1}
    expected = weights(trained(lambda: runs("grpo", options)))

    def work():
        halved = options | {"per_device_train_batch_size": 2, "output_dir": str(tmp_path)}
        found, broken = weights(trained(lambda: runs("grpo", halved))), runs("grpo", halved)
        if not broken.is_world_process_zero():
            losing(monkeypatch, after=3)
        with pytest.raises(InputError, match="Stopped after step 3"):
            broken.train()
        return found

    for found in on_ranks(2, work):
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
