"""`make test-kills`: a GRPO run that is killed with SIGKILL at 50 seeded moments ends with the unbroken run's weights.

A moment is either a share of a step's time, measured on the unbroken run, or one of the file operations of a save,
which reaches the gaps between two renames that a clock would never hit. Every life is forked from this process, so
that torch is imported once.
"""

import json
import os
import random
import select
import signal
import sys
import time
import traceback
from collections import Counter
from dataclasses import dataclass

import torch
from resumed import grpo, save_smallest
from transformers import TrainerCallback

from burnish.errors import InputError
from burnish.training.checkpoint.marker import verify

STEPS = 100  # a life saves at most two, so the run outlasts its kills
PATIENCE = 120  # seconds
TIMED = ("start", "step")


@dataclass(frozen=True)
class Moment:
    phase: str  # "start", "step", "save" or "export"
    share: float  # of the phase: of its time for the first two, and of its file operations for the others
    skip: int = 0  # how many such phases to let pass


class Life(TrainerCallback):
    """Tells the parent of each phase as it begins, and kills itself if its moment is a file operation."""

    def __init__(self, pipe, moment, usual):
        self.pipe, self.moment, self.usual = pipe, moment, usual
        self.entered, self.phase, self.operations = Counter(), None, 0

    def enter(self, phase):
        os.write(self.pipe, json.dumps([phase, time.monotonic(), self.operations]).encode() + b"\n")
        self.phase, self.operations = phase, 0
        self.entered[phase] += 1

    def audit(self, event, arguments):
        if event not in ("open", "os.rename", "os.remove", "os.rmdir") or ".saving-" not in str(arguments[:2]):
            return
        self.operations += 1
        moment, phase = self.moment, self.phase
        due = moment and moment.phase == phase and phase not in TIMED and self.entered[phase] > moment.skip
        if due and self.operations > 1 + moment.share * (self.usual[phase] - 1):
            os.kill(os.getpid(), signal.SIGKILL)

    def on_step_begin(self, args, state, control, **_):
        self.enter("step")

    def on_step_end(self, args, state, control, **_):
        if self.moment and self.moment.phase != "export" and self.entered["save"] == 2:
            signal.pause()  # the parent is late
        self.enter("save")

    def on_save(self, args, state, control, **_):
        self.enter("saved")


def script(life, model, output_dir):
    """What a job that is requeued runs each time."""
    sys.addaudithook(life.audit)
    trainer = grpo(model, output_dir, callbacks=[life], max_steps=STEPS, save_total_limit=1)
    life.enter("start")
    try:
        trainer.train(resume_from_checkpoint=True)
    except InputError as error:
        if "There is no checkpoint to resume" not in str(error):
            raise
        trainer.train()
    life.enter("export")
    trainer.save_model()
    life.enter("done")


def live(model, output_dir, moment=None, usual=None):
    """Run the script in a child until it ends or its moment comes. Returns the phases that it reached."""
    reader, writer = os.pipe()
    if not (pid := os.fork()):
        try:
            script(Life(writer, moment, usual), model, output_dir)
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    os.close(writer)
    phases = []
    with os.fdopen(reader, "rb", buffering=0) as pipe:
        while (ready := select.select([pipe], [], [], PATIENCE)[0]) and (line := pipe.readline()):
            phases.append(json.loads(line))
            if moment and moment.phase in TIMED and sum(phase == moment.phase for phase, *_ in phases) > moment.skip:
                time.sleep(moment.share * usual[moment.phase])
                os.kill(pid, signal.SIGKILL)
        if not ready:
            os.kill(pid, signal.SIGABRT)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == (-signal.SIGKILL if moment else 0), moment
    return phases


def measure(phases):
    """Seconds from the start to the first step and from one step to the next, and file operations of the saves."""
    times = {name: [at for phase, at, _ in phases if phase == name] for name in TIMED}
    operations = {phase: count for phase, _, count in phases}
    return {
        "start": times["step"][0] - times["start"][0],
        "step": (times["step"][-1] - times["step"][1]) / (STEPS - 2),
        "save": operations["saved"],
        "export": operations["done"],
    }


def moments():
    rng = random.Random(0)
    phases = ["start"] * 5 + ["step"] * 20 + ["save"] * 21
    rng.shuffle(phases)
    drawn = [Moment(phase, rng.random(), 0 if phase == "start" else rng.randrange(2)) for phase in phases]
    return [*drawn, *(Moment("export", (quarter + rng.random()) / 4) for quarter in range(4))]


def history(output_dir):
    state = json.loads((output_dir / f"checkpoint-{STEPS}" / "trainer_state.json").read_text())
    return [(entry["step"], entry["loss"], entry.get("reward")) for entry in state["log_history"]]


def test_a_run_killed_fifty_times_ends_with_the_same_weights(tmp_path, capsys):
    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    model, unbroken, killed = save_smallest(tmp_path / "model"), tmp_path / "unbroken", tmp_path / "killed"
    usual = measure(live(model, unbroken))

    counts, newest = Counter(), 0
    for moment in moments():
        before = set(killed.glob(".saving-*"))
        phases = live(model, killed, moment, usual)
        steps = [verify(folder).step for folder in killed.glob("checkpoint-*")]
        assert max(steps, default=0) >= newest + sum(phase == "saved" for phase, *_ in phases), moment
        newest = max(steps, default=0)
        unfinished = set(killed.glob(".saving-*")) - before
        counts["kills"] += 1
        counts["inside a save"] += bool(unfinished)
        counts["of those, with its renames recorded"] += any((path / "renames.json").exists() for path in unfinished)
        counts["with a partly used batch to resume"] += newest % 2
    live(model, killed)

    with capsys.disabled():
        print("", *(f"{count:3d} {what}" for what, count in counts.items()), sep="\n")
    assert counts["kills"] == 50
    assert counts["inside a save"] >= 25
    weights = [(folder / "model.safetensors").read_bytes() for folder in (unbroken, killed, tmp_path / "model")]
    assert weights[0] == weights[1] != weights[2]
    assert history(killed) == history(unbroken)
    assert {path.name for path in killed.iterdir()} == {path.name for path in unbroken.iterdir()}
