"""Faults in each kind of user code, and signals, at seeded moments. No finished step is lost, and nothing lies."""

import asyncio
import multiprocessing
import os
import random
import signal
import sys
from collections import Counter
from functools import cache, partial
from itertools import count
from pathlib import Path

import agents
import pytest
import torch
from algorithms.test_every_method import ANSWERED, ASKED
from datasets import IterableDataset
from resumed import save_smallest
from resuming import SIGNALS, Runs, assert_same, checkpoint, weights
from safetensors.torch import load_file
from transformers import TrainerCallback
from transformers.trainer_callback import ExportableState

from burnish import InputError
from burnish.cli import main
from burnish.runtime.records import read_record

UNSAVED = {"save_strategy": "no", "eval_strategy": "steps", "eval_steps": 2, "logging_steps": 1, "max_steps": 5}
EVENTS = """on_epoch_begin on_step_begin on_substep_end on_pre_optimizer_step on_optimizer_step on_step_end on_log
    on_prediction_step on_evaluate on_epoch_end"""


class Fault:
    """User code tells it of each call. It strikes at one of them, or with no `place` counts them."""

    def __init__(self, place=None, number=None, act=None):
        self.moment, self.act, self.calls = (place, number), act, Counter()
        self.callback = type("Faulty", (TrainerCallback,), {event: self._hook(event) for event in EVENTS.split()})

    def _hook(self, event):
        return lambda *_, **__: self(event)

    def __call__(self, place):
        self.calls[place] += 1
        if (place, self.calls[place]) == self.moment:
            self.act()


def fail():
    raise ConnectionError("the judge is away")


def grpo(runs, fault, **options):
    """Its reward draws random numbers before it fails, and a step samples twice."""

    def reward(completion_ids, **_):
        values = [sum(ids) % 5 + random.random() for ids in completion_ids]
        fault("reward")
        return values

    options |= UNSAVED | {"gradient_accumulation_steps": 2, "steps_per_generation": 1, "num_iterations": 1}
    sets = {"one": ASKED[:1], "two": ASKED[1:2]}
    return runs("grpo", options, reward_funcs=reward, eval_dataset=sets, callbacks=[fault.callback])


def sft(runs, fault, **options):
    """With dropout, so that an abandoned step has drawn random numbers."""

    def metric(predictions):
        fault("metric")
        return {"size": predictions.label_ids.size}

    options |= UNSAVED | {"model_init_kwargs": {"attention_dropout": 0.2}}
    return runs("sft", options, compute_metrics=metric, eval_dataset=ANSWERED[10:], callbacks=[fault.callback])


def agent(runs, fault, folder=None, **options):
    """Its tasks follow from the seeds that the environment is given."""

    class Game:
        def reset(self, seed):
            fault("reset")
            return f" {seed % 1000}"

        def get_reward(self):
            fault("get_reward")
            return 0.0

    def act():
        fault("tool")
        return "done"

    options |= {"max_steps": 4, "full_determinism": True, "output_dir": options.get("output_dir")}
    trainer = agents.build(
        runs.root / f"agent-{next(_FOLDERS)}",
        options={name: value for name, value in options.items() if name != "output_dir"},
        tools=[agents.tool(act)],
        environment_factory=Game,
        reward_funcs=lambda prompts, **_: [float(index % 2) for index in range(len(prompts))],
    )
    trainer.args.output_dir = options["output_dir"] or trainer.args.output_dir
    train = trainer.train

    def scripted(**arguments):
        with agents.scripted(trainer.chat, agents.call("act"), "Yes."):
            return train(**arguments)

    trainer.train = scripted
    return trainer


_FOLDERS = count()


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return Runs(tmp_path_factory.mktemp("runs"))


@pytest.fixture(scope="module")
def unbroken(runs):
    @cache
    def run(build):
        (trainer := build(runs, fault := Fault())).train()
        return trainer, fault.calls

    return run


def record(trainer):
    return read_record(Path(trainer.args.output_dir))


def strike(runs, unbroken, build, place, act, ending, seed):
    """Break a run at a call in its later two thirds, resume it, and return its record and its error."""
    whole, calls = unbroken(build)
    number = random.Random(f"{place}{seed}").randint(calls[place] // 3 + 2, calls[place])
    broken = build(runs, Fault(place, number, act))
    with pytest.raises(ending) as raised:
        broken.train()
    said = record(broken)
    assert checkpoint(broken, broken.state.global_step).is_dir()
    assert [line["step"] for line in said.steps] == list(range(1, broken.state.global_step + 1))
    (resumed := build(runs, Fault(), output_dir=broken.args.output_dir)).train(resume_from_checkpoint=True)
    assert_same(resumed, whole)
    assert record(resumed).run["status"] == "finished"
    assert not record(resumed).run["error"]
    return said.run, raised.value


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("build", "place", "ending"),
    [
        (grpo, "reward", InputError),
        (agent, "reset", InputError),
        (agent, "get_reward", InputError),
        (sft, "metric", ConnectionError),
        *((grpo if number % 2 == 0 else sft, event, ConnectionError) for number, event in enumerate(EVENTS.split())),
    ],
)
def test_an_error_loses_no_step(runs, unbroken, build, place, ending, seed):
    run, error = strike(runs, unbroken, build, place, fail, ending, seed)
    assert run["status"] == "failed"
    assert "ConnectionError" in run["error"]
    assert "the judge is away" in run["error"]
    assert "resume_from_checkpoint" in " ".join([str(error), *getattr(error, "__notes__", ())])


@pytest.mark.parametrize("number", SIGNALS)
@pytest.mark.parametrize(("build", "place"), [(grpo, "reward"), (agent, "tool"), (sft, "on_pre_optimizer_step")])
def test_a_signal_loses_no_step(runs, unbroken, build, place, number):
    ending = KeyboardInterrupt if number == signal.SIGINT else SystemExit
    run, error = strike(runs, unbroken, build, place, partial(os.kill, os.getpid(), number), ending, number)
    assert run["status"] == "stopped"
    assert number == signal.SIGINT or error.code == 128 + number


def test_a_reward_that_exits_loses_no_step(runs, unbroken):
    run, _ = strike(runs, unbroken, grpo, "reward", partial(sys.exit, 3), SystemExit, 0)
    assert run["status"] == "stopped"


def test_a_cancellation_in_a_reward_is_a_failure(runs, unbroken):
    def cancel():
        raise asyncio.CancelledError

    run, _ = strike(runs, unbroken, grpo, "reward", cancel, asyncio.CancelledError, 0)
    assert (run["status"], run["error"]) == ("failed", "CancelledError: ")


def test_a_callback_that_cannot_give_its_state_costs_no_checkpoint(runs):
    trainer = sft(runs, Fault("on_step_begin", 3, fail))
    trainer.add_callback(type("Stateful", (TrainerCallback, ExportableState), {"state": lambda _: {}["count"]}))
    with pytest.raises(ConnectionError, match="Stopped after step 2, and saved"):
        trainer.train()


def test_a_tool_that_raises_is_answered_and_counted(runs):
    (trainer := agent(runs, Fault("tool", 3, fail))).train()
    assert [entry["tools/exception_frequency"] for entry in trainer.state.log_history[:4]] == [0, 0.5, 0, 0]
    assert any("the judge is away" in line["message"] for line in record(trainer).warnings)


def test_a_stream_that_raises_does_so_before_there_is_a_step_to_lose(runs):
    def rows():
        yield from ANSWERED
        fail()

    with pytest.raises(Exception, match="the judge is away"):
        runs("sft", UNSAVED | {"eval_strategy": "no"}, train_dataset=IterableDataset.from_generator(rows))


@pytest.mark.parametrize("event", ["on_train_end", "on_save"])
def test_a_callback_that_always_raises_loses_no_step(runs, unbroken, event):
    broken = sft(runs, Fault())
    broken.add_callback(
        type("Broken", (TrainerCallback,), dict.fromkeys({event, "on_train_end"}, lambda *_, **__: fail()))
    )
    with pytest.raises(ConnectionError, match="Stopped after step 5, and saved"):
        broken.train()
    assert record(broken).run["status"] == "failed"
    (resumed := sft(runs, Fault())).train(checkpoint(broken, 5))
    assert torch.equal(weights(resumed), weights(unbroken(sft)[0]))


def test_half_an_update_is_not_saved(runs):
    trainer, steps = runs("sft", {"save_steps": 2}), count(1)
    trainer.optimizer = torch.optim.SGD(trainer.model.parameters(), lr=0.1)
    trainer.optimizer.register_step_post_hook(lambda *_: next(steps) == 4 and fail())
    with pytest.raises(ConnectionError, match=r"Step 3 is not saved, .* newest checkpoint is .*checkpoint-2"):
        trainer.train()
    assert not checkpoint(trainer, 3).exists()


REWARD = """
import os

def reward(completion_ids, trainer_state):
    if trainer_state.global_step == 2 and (fault := os.environ.get("FAULT")):
        os.kill(os.getpid(), int(fault)) if fault.isdigit() else 1 / 0
    return [float(sum(ids) % 5) for ids in completion_ids]
"""


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    """Runs `burnish grpo` in a process of its own, and returns the exit status."""
    root = tmp_path_factory.mktemp("command")
    (root / "marks.py").write_text(REWARD)
    (root / "rows.jsonl").write_text('{"prompt": "one"}\n{"prompt": "two"}\n')
    words = ["grpo", "--model_name_or_path", str(save_smallest(root / "model")), "--use_cpu", "--max_steps", "4"]
    words += ["--dataset_name", str(root / "rows.jsonl"), "--reward_funcs", f"{root / 'marks.py'}:reward"]
    words += ["--num_generations", "4", "--max_completion_length", "4", "--learning_rate", "0.01"]

    def run(folder, fault="", *more):
        def child():
            os.environ["FAULT"] = fault
            os._exit(_status(partial(main, [*words, "--output_dir", str(folder), *more])))

        (process := multiprocessing.get_context("fork").Process(target=child)).start()
        process.join()
        return process.exitcode

    assert run(root / "unbroken") == 0
    return run, load_file(root / "unbroken" / "model.safetensors")


def _status(call):
    try:
        return call()
    except SystemExit as error:
        return error.code


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(("fault", "status"), [("raise", 2), *((str(int(number)), 128 + number) for number in SIGNALS)])
def test_the_commands_status_tells_how_it_ended(command, tmp_path, fault, status):
    run, expected = command
    assert run(tmp_path, fault) == status
    assert read_record(tmp_path).run["status"] == ("failed" if status == 2 else "stopped")
    assert not (tmp_path / "model.safetensors").exists()
    assert run(tmp_path, "", "--resume_from_checkpoint") == 0
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), expected, rtol=0, atol=0)
