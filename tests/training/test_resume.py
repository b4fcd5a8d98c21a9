"""A run that is resumed in a new trainer ends with the unbroken run's weights and history.

Most of these resume from one step. `make test-resume` takes every step of every case.
"""

import gc
import json
import math
import random
import time
from datetime import datetime
from functools import cache, partial
from pathlib import Path

import agents
import numpy as np
import pictured
import pytest
import torch
import transformers
from algorithms.test_every_method import ANSWERED, ASKED, CASES, PAIRED, coarse_reward, reward
from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model
from resuming import OPTIONS, Runs, assert_same, check_resumes, checkpoint, trained, weights
from tiny import letter_tokenizer, save_lettered
from transformers import AutoModelForCausalLM, TrainerCallback, TrainerState

from burnish import Chat, responder
from burnish.learner.storage import LearnerStorage
from burnish.model.memory.machine import Machine
from burnish.runtime.serialization import load_state
from burnish.training.checkpoint import resuming

SYNCED = {"sync_ref_model": True, "ref_model_sync_steps": 2, "ref_model_mixup_alpha": 0.5}
STEERED = {"beta": 0.1, "use_kl_in_reward": True, "kl_ctrl_type": "adaptive", "kl_horizon": 10}
STEERED |= {"use_adaptive_entropy": True, "entropy_target": 10.0, "advantage_estimator": "gae"}
FILTERED = {"dynamic_sampling_type": "filter", "num_generations": 2}


def noisy_reward(completions, **_):
    return [random.random() + np.random.rand() + float(torch.rand(1)) for _ in completions]


def lora(**options):
    return LoraConfig(r=4, init_lora_weights=False, **options)


# A case, its options, and a function that gives its further arguments.
VARIED = {
    "lora with dropout": ("sft", {}, lambda: {"peft_config": lora(lora_dropout=0.3)}),
    "two epochs of four rows": (
        "sft",
        {"max_steps": -1, "num_train_epochs": 2, "per_device_train_batch_size": 2, "logging_strategy": "epoch"},
        lambda: {"train_dataset": ANSWERED[:4]},
    ),
    "packing": ("sft", {"packing": True, "max_length": 96, "per_device_train_batch_size": 2}, dict),
    "stream": ("sft", {}, lambda: {"train_dataset": Dataset.from_list(ANSWERED * 2).to_iterable_dataset()}),
    "bf16 with a synced reference": ("dpo", {"bf16": True} | SYNCED, dict),
    "precomputed reference": ("dpo", {"precompute_ref_log_probs": True}, dict),
    "between iterations": ("grpo", {"num_iterations": 2}, dict),
    "controllers and a critic": ("grpo", STEERED, dict),
    "dynamic sampling": ("grpo", FILTERED, lambda: {"reward_funcs": coarse_reward, "train_dataset": ASKED}),
    "global generators": ("grpo", {}, lambda: {"reward_funcs": noisy_reward}),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return Runs(tmp_path_factory.mktemp("runs"))


@pytest.fixture(scope="module")
def unbroken(runs):
    return cache(lambda name: trained(varied(runs, name)))


def varied(runs, name):
    case, options, arguments = VARIED[name]
    return lambda: runs(case, options, **arguments())


@pytest.mark.parametrize("case", [case for case in CASES if "," not in case])
def test_every_method(runs, case):
    check_resumes(partial(runs, case), steps=[3])


@pytest.mark.parametrize("name", VARIED)
def test_whatever_a_run_keeps(runs, unbroken, name):
    steps = None if name in ("two epochs of four rows", "between iterations") else [2]
    check_resumes(varied(runs, name), steps, unbroken(name))


@pytest.mark.parametrize(
    ("name", "lost"),
    [
        ("between iterations", "algorithm/batch"),
        ("global generators", "samplers/policy"),
        ("controllers and a critic", "algorithm/kl_coefficient"),
        ("controllers and a critic", "algorithm/entropy"),
        ("dynamic sampling", "algorithm/num_spares"),
        ("global generators", "random/python"),
        ("lora with dropout", "random/torch"),
        ("packing", "loop/meter/values"),
    ],
)
def test_the_check_fails_when_a_piece_is_lost(runs, unbroken, monkeypatch, name, lost):
    def load(path):
        *parents, key = lost.split("/")
        holder = state = load_state(path)
        for parent in parents:
            holder = holder[parent]
        del holder[key]
        stand_ins = {"batch": [], "values": {}, "python": random.getstate(), "torch": torch.get_rng_state()}
        holder |= {key: stand_ins[key]} if key in stand_ins else {}
        return state

    monkeypatch.setattr(resuming, "load_state", load)
    with pytest.raises(AssertionError, match=r"other weights|another history"):
        check_resumes(varied(runs, name), [1 if name == "between iterations" else 2], unbroken(name))


def test_a_trained_adapter_stays_the_reference(runs, tmp_path):
    get_peft_model(AutoModelForCausalLM.from_pretrained(runs.model), lora()).save_pretrained(tmp_path)

    def build(learning_rate=1e-2):
        model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(runs.model), tmp_path, is_trainable=True)
        options = {"loss_type": ["sigmoid"], "ld_alpha": None, "logging_steps": 1, "learning_rate": learning_rate}
        return runs("dpo", options, model=model)

    assert check_resumes(build, steps=[2]).state.log_history[0]["loss"] == pytest.approx(math.log(2))
    (still := build(0.0)).train()
    (resumed := build(0.0)).train(resume_from_checkpoint=checkpoint(still, 1))
    assert resumed.state.log_history[1]["loss"] == pytest.approx(math.log(2))


def test_the_checkpoint_may_be_given_as_the_model_too(runs):
    (unbroken := runs("dpo")).train()
    resumed = runs("dpo", model=checkpoint(unbroken, 2))
    resumed.train(resume_from_checkpoint=checkpoint(unbroken, 2))
    assert_same(resumed, unbroken)


def test_a_reference_model_that_follows(runs, tmp_path):
    other = save_lettered(tmp_path, num_hidden_layers=1, seed=2)
    check_resumes(partial(runs, "dpo", SYNCED | {"ref_model_sync_steps": 1}, ref_model=other), steps=[2])


@pytest.mark.parametrize("kind", ["milestones", "chained", "one cycle"])
def test_the_users_own_optimizer_and_scheduler(runs, kind):
    schedules = torch.optim.lr_scheduler

    def build():
        model = AutoModelForCausalLM.from_pretrained(runs.model)
        optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
        if kind == "milestones":
            scheduler = schedules.MultiStepLR(optimizer, [1, 3])
        elif kind == "chained":
            parts = [schedules.LinearLR(optimizer, total_iters=2), schedules.CosineAnnealingLR(optimizer, 3)]
            scheduler = schedules.SequentialLR(optimizer, parts, [2])
        else:
            scheduler = schedules.OneCycleLR(optimizer, 0.1, total_steps=5)
        return runs("sft", model=model, optimizers=(optimizer, scheduler))

    unbroken = check_resumes(build, steps=[2])
    expected = weights(unbroken)
    unbroken.train(resume_from_checkpoint=checkpoint(unbroken, 1))
    assert torch.equal(weights(unbroken), expected)


def test_the_same_trainer_can_go_back(runs):
    (trainer := runs("ppo")).train()
    expected = weights(trainer)
    trainer.train(resume_from_checkpoint=checkpoint(trainer, 1))
    assert torch.equal(weights(trainer), expected)


def test_callbacks_that_draw_when_a_run_begins_or_saves(runs):
    class Drawing(TrainerCallback):
        def on_save(self, *_, **__):
            random.random()

        on_train_begin = on_epoch_begin = on_epoch_end = on_save

    check_resumes(partial(runs, "grpo", reward_funcs=noisy_reward, callbacks=[Drawing]), steps=[2, 3])


def test_less_free_memory_changes_no_bit(runs, monkeypatch):
    long = [{"prompt": str(row) + "p" * 60} for row in range(8)]
    build = partial(runs, "grpo", {"per_device_train_batch_size": 32, "max_steps": 2}, train_dataset=long)
    (unbroken := build()).train()
    monkeypatch.setattr(Machine, "present", lambda *_: Machine("cpu", 400_000, reclaimable=2**40))
    (resumed := build()).train(resume_from_checkpoint=checkpoint(unbroken, 1))
    assert_same(resumed, unbroken)
    monkeypatch.setattr(LearnerStorage, "follow", lambda *_: None)
    (replanned := build()).train(resume_from_checkpoint=checkpoint(unbroken, 1))
    assert not torch.equal(weights(replanned), weights(unbroken))


def test_a_template_keeps_the_date_of_its_run(runs, caplog):
    def build(day):
        tokenizer = letter_tokenizer()
        tokenizer.chat_template = "{{ strftime_now('%d %B') }}" + tokenizer.chat_template
        chat = Chat(tokenizer)
        chat.set_template_date(datetime(2020, 3, day))
        options = {"eval_strategy": "steps", "eval_steps": 4}
        return runs("sft", options, processing_class=chat, eval_dataset=ANSWERED[10:])

    (unbroken := build(1)).train()
    resumed = build(2)
    assert resumed.chat.decode(resumed._splits.train.examples[0][0].tokens).startswith("02 March")
    resumed.train(resume_from_checkpoint=checkpoint(unbroken, 2))
    assert_same(resumed, unbroken)
    assert "Changed" not in caplog.text


class Riddle:
    def reset(self, seed):
        time.sleep(random.SystemRandom().random() / 100)
        self._number = seed % 10
        return f" {self._number}"

    @responder
    def answer(self, messages):
        time.sleep(random.SystemRandom().random() / 100)
        return "More"

    def get_reward(self):
        return self._number / 10


def agent(folders, method, **options):
    """It often stops, so that episodes have turns of several lengths."""
    tokenizer = agents.agent_tokenizer()
    model = agents.model_for(tokenizer, num_hidden_layers=1)
    model.lm_head.bias = torch.nn.Parameter(5.0 * (torch.arange(len(tokenizer)) == tokenizer.eos_token_id))
    options = (
        OPTIONS | {"save_strategy": "steps", "max_completion_length": 60, "max_turns": 2, "max_steps": 2} | options
    )
    given = {"model": model, "tools": [agents.add], "environment_factory": Riddle, "reward_funcs": reward}
    return agents.build(folders.mktemp("run"), method, options, tokenizer=tokenizer, **given)


def test_tools_and_environments(tmp_path_factory):
    (unbroken := agent(tmp_path_factory, "GRPO")).train()
    (resumed := agent(tmp_path_factory, "GRPO")).train(resume_from_checkpoint=checkpoint(unbroken, 1))
    assert unbroken.state.log_history[0]["episodes/mean_turns"] > 1
    assert torch.equal(weights(resumed), weights(unbroken))


def test_under_full_determinism_the_speed_of_an_environment_changes_no_logprob(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(transformers, "enable_full_determinism", transformers.set_seed)  # the rest is for good
    check_resumes(partial(agent, tmp_path_factory, "DPPO", full_determinism=True))


def test_images_in_a_partly_used_batch(tmp_path_factory):
    model = pictured.save_seeing(tmp_path_factory.mktemp("model"), pictured.small_processor())
    prompts = [pictured.says(pictured.noise(seed), "What?") for seed in range(2)]
    options = {"save_strategy": "steps", "save_steps": 1, "max_steps": 2, "num_iterations": 2}
    check_resumes(lambda: pictured.build("GRPO", model, prompts, tmp_path_factory.mktemp("run"), options=options))


def test_a_checkpoint_holds_no_pickle_and_transformers_reads_its_state(runs):
    (trainer := runs("dpo", {"max_steps": 1, "logging_steps": 1}, train_dataset=PAIRED)).train()
    folder = checkpoint(trainer, 1)
    assert {path.suffix for path in folder.rglob("*")} == {".json", ".jinja", ".safetensors"}
    state = TrainerState.load_from_json(folder / "trainer_state.json")
    assert (state.global_step, state.log_history) == (1, trainer.state.log_history[:1])
    trainer.save_state()
    trainer.save_metrics("train", {"train_loss": 1.0})
    assert TrainerState.load_from_json(folder.parent / "trainer_state.json") == trainer.state
    assert json.loads((folder.parent / "all_results.json").read_text()) == {"train_loss": 1.0}


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
def test_a_resumed_run_lets_go_of_its_checkpoint(runs, unbroken, request):
    folder = checkpoint(unbroken("between iterations"), 3)
    gc.disable()  # or a lucky collection would hide a reference cycle
    request.addfinalizer(gc.enable)
    (trainer := varied(runs, "between iterations")()).train(resume_from_checkpoint=folder)
    assert trainer.optimizer.state
    assert str(folder) not in Path("/proc/self/maps").read_text()
