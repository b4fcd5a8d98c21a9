"""Ctrl-C, SIGTERM and SIGHUP, sent by this process to itself in the middle of a step."""

import multiprocessing
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from algorithms.test_every_method import ANSWERED
from resuming import SIGNALS, Runs, assert_same, checkpoint, weights
from transformers import TrainerCallback

from burnish.distributed.world import ALONE
from burnish.runtime.records import read_record
from burnish.training.interruptions import Signals

UNSAVED = {"save_strategy": "no", "save_only_model": True, "eval_strategy": "steps", "eval_steps": 2}


class Send(TrainerCallback):
    def __init__(self, *numbers):
        self.numbers = numbers

    def on_pre_optimizer_step(self, args, state, control, **_):
        for number in self.numbers if state.global_step == 1 else ():
            signal.raise_signal(number)


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    runs = Runs(tmp_path_factory.mktemp("runs"))
    return lambda *sent, **more: runs("sft", UNSAVED | more, eval_dataset=ANSWERED[10:], callbacks=[Send(*sent)])


@pytest.fixture(scope="module")
def unbroken(build):
    """Trained off the main thread, where no handler can be set."""
    with ThreadPoolExecutor() as pool:
        pool.submit((trainer := build()).train).result()
    return trainer


@pytest.mark.parametrize(("number", "ending"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_signal_saves_after_the_step_and_leaves_its_evaluation_for_later(build, unbroken, caplog, number, ending):
    with pytest.raises(ending) as raised:
        (trainer := build(number)).train()
    assert number == signal.SIGINT or raised.value.code == 143
    assert {number: signal.getsignal(number) for number in SIGNALS} == SIGNALS
    assert f"saved {checkpoint(trainer, 2)}. To go on" in caplog.text
    assert not trainer.state.log_history
    assert read_record(checkpoint(trainer, 2).parent).run["status"] == "stopped"
    (resumed := build(output_dir=trainer.args.output_dir)).train(resume_from_checkpoint=True)
    assert_same(resumed, unbroken)


def test_a_second_ctrl_c_gives_the_step_up_and_saves_the_one_before(build, unbroken):
    with pytest.raises(KeyboardInterrupt):
        (trainer := build(signal.SIGTERM, signal.SIGINT)).train()
    assert trainer.state.global_step == 1
    assert not checkpoint(trainer, 2).exists()
    (resumed := build()).train(checkpoint(trainer, 1))
    assert_same(resumed, unbroken)


@pytest.mark.parametrize("echo", [signal.SIGHUP, signal.SIGTERM])
def test_a_signal_that_is_passed_on_is_no_second_one(build, echo):
    with pytest.raises(SystemExit, match="129"):
        (trainer := build(signal.SIGHUP, echo, signal.SIGHUP)).train()
    assert checkpoint(trainer, 2).exists()


def test_a_signal_after_the_last_step_saves_it(build, unbroken):
    class Late(TrainerCallback):
        def on_train_end(self, *_, **__):
            signal.raise_signal(signal.SIGTERM)

    (trainer := build()).add_callback(Late)
    with pytest.raises(SystemExit):
        trainer.train()
    (resumed := build()).train(checkpoint(trainer, 4))
    assert torch.equal(weights(resumed), weights(unbroken))


def test_a_signal_waits_for_save_model(unbroken, tmp_path, monkeypatch):
    save = unbroken.chat.save

    def interrupted(*arguments, **options):
        signal.raise_signal(signal.SIGHUP)
        save(*arguments, **options)

    monkeypatch.setattr(unbroken.chat, "save", interrupted)
    with pytest.raises(SystemExit, match="129"):
        unbroken.save_model(tmp_path)
    assert (tmp_path / "model.safetensors").exists()


def test_the_programs_own_handler_decides_once_the_run_is_saved(build, unbroken):
    def own(number, frame):
        saved.append(checkpoint(trainer, 2).is_dir())

    saved = []
    signal.signal(signal.SIGTERM, own)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    (trainer := build(signal.SIGINT, signal.SIGTERM)).train()
    assert saved == [True]
    assert (signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)) == (own, signal.SIG_IGN)
    assert_same(trainer, unbroken)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_still_dies_of_sigterm():
    context = multiprocessing.get_context("fork")
    started = context.Event()
    with Signals(ALONE):
        (worker := context.Process(target=lambda: (started.set(), time.sleep(5)))).start()
        started.wait()
        worker.terminate()
        worker.join()
    assert worker.exitcode == -signal.SIGTERM
