"""One rank's error in user code: all ranks save the finished steps together, and all raise."""

import os
import time
from pathlib import Path

import pytest
import torch
from algorithms.test_every_method import reward
from ranks import on_ranks
from spread import LAYOUTS, build, save_models
from transformers import TrainerCallback

from burnish.distributed import watchdog
from burnish.runtime.records import read_record


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = save_models(tmp_path_factory.mktemp("ranks"))
    build(root, "grpo").train()  # so that no rank has to import anything
    return root


def weights(trainer):
    return torch.cat([weight.flatten() for _, weight in trainer.learner.policy.export()])


def broken(root, folder, place, culprit, **options):
    """It fails in `place` on one rank, once two steps are done."""

    def strike(where, state):
        if (where, state.global_step, int(os.environ["RANK"])) == (place, 2, culprit):
            raise ConnectionError("the judge is away")

    def judge(completion_ids, trainer_state):
        strike("reward", trainer_state)
        return reward(completion_ids)

    class Watch(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            strike("callback", state)

    given = {"reward_funcs": judge, "callbacks": [Watch]}
    return build(root, "grpo", given=given, output_dir=str(folder), max_steps=3, **options)


@pytest.mark.parametrize(("layout", "place", "culprit"), [("replicated", "callback", 0), ("fsdp", "reward", 1)])
def test_all_ranks_save_and_resume_to_the_unbroken_runs_weights(root, tmp_path, layout, place, culprit):
    def work():
        (unbroken := broken(root, tmp_path / "unbroken", None, None, **LAYOUTS[layout])).train()
        with pytest.raises(Exception, match=r"(?s)the judge is away.*Stopped after step 2, and saved"):
            broken(root, tmp_path / "out", place, culprit, **LAYOUTS[layout]).train()
        torch.distributed.barrier()
        status = read_record(tmp_path / "out").run["status"]
        (resumed := broken(root, tmp_path / "out", None, None, **LAYOUTS[layout])).train(resume_from_checkpoint=True)
        return status, torch.equal(weights(resumed), weights(unbroken))

    assert on_ranks(2, work) == [("failed", True)] * 2


def test_a_rank_that_fails_alone_elsewhere_does_not_wait_to_save(root, tmp_path, monkeypatch):
    monkeypatch.setattr(watchdog, "_UNWIND_SECONDS", 0.2)

    def work():
        trainer = build(root, "sft", output_dir=str(tmp_path), max_steps=3)
        forward_backward = trainer.learner.forward_backward

        def failing(*arguments):
            if trainer.state.global_step < 2:
                return forward_backward(*arguments)
            if os.environ["RANK"] == "0":  # as if it were computing, until the other has given up
                while not Path(tmp_path, "given up").exists():
                    time.sleep(0.01)
            raise ZeroDivisionError

        trainer.learner.forward_backward = failing
        with pytest.raises(ZeroDivisionError, match="Step 2 is not saved, since the other ranks"):
            trainer.train()
        Path(tmp_path, "given up").touch()

    on_ranks(2, work)
    assert not list(tmp_path.glob("checkpoint-*"))
