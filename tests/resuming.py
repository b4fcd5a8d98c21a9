"""Runs that save at every step, and the check that each of their checkpoints leads to the same end."""

import random
import signal
from pathlib import Path

import numpy as np
import torch
from algorithms.test_every_method import CASES, TAUGHT
from plain import flat_weights
from tiny import save_lettered

import burnish

SIGNALS = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL, signal.SIGHUP: signal.SIG_DFL}
OPTIONS = {"use_cpu": True, "bf16": False, "disable_tqdm": True, "save_steps": 1, "logging_steps": 3, "max_steps": 4}
OPTIONS |= {
    "learning_rate": 1e-2,
    "warmup_steps": 0,
    "per_device_train_batch_size": 4,
    "gradient_accumulation_steps": 1,
}
TIMINGS = ("time", "per_second")


class Runs:
    """Builds trainers on one tiny model, each with a folder of its own unless it is given `output_dir`."""

    def __init__(self, root, **model_options):
        self.root, self._count = root, 0
        self.model = save_lettered(root / "model", num_hidden_layers=1, **model_options)
        self.teacher = save_lettered(root / "teacher", num_hidden_layers=1, hidden_size=16, seed=1, **model_options)

    def __call__(self, case, options=None, **arguments):
        """Three rows or prompts make an epoch end within the run."""
        name, rows, own, given = CASES[case]
        self._count += 1
        options = {"output_dir": str(self.root / f"out-{self._count}")} | OPTIONS | own | (options or {})
        given = {"teacher_model": self.teacher} if given is TAUGHT else given
        given = {"model": self.model, "train_dataset": rows[: 3 if "num_generations" in own else 10]} | given
        return getattr(burnish, f"{name}Trainer")(
            args=getattr(burnish, f"{name}Config")(**options), **given | arguments
        )


def checkpoint(trainer, step):
    return Path(trainer.args.output_dir, f"checkpoint-{step}")


def weights(trainer):
    return torch.cat([flat_weights(learner.model) for learner in trainer._models.trained.values()])


def history(trainer):
    """As text, since NaN is not equal to itself."""
    timeless = [{k: v for k, v in e.items() if not any(t in k for t in TIMINGS)} for e in trainer.state.log_history]
    return list(map(repr, timeless))


def assert_same(resumed, unbroken):
    assert torch.equal(weights(resumed), weights(unbroken)), "other weights"
    assert history(resumed) == history(unbroken), "another history"
    for name in ("global_step", "epoch", "num_input_tokens_seen", "total_flos", "best_metric", "best_global_step"):
        assert getattr(resumed.state, name) == getattr(unbroken.state, name), name


def trained(build):
    trainer = build()
    before = weights(trainer)
    trainer.train()
    assert not torch.equal(weights(trainer), before), "nothing was learned, so nothing is shown"
    return trainer


def check_resumes(build, steps=None, unbroken=None):
    """Resume from each step but the last, or from `steps`. Returns the unbroken run's trainer."""
    unbroken = unbroken or trained(build)
    for step in steps or range(1, unbroken.state.global_step):
        resumed = build()
        resumed.args.save_steps = 0
        random.random(), np.random.rand(), torch.rand(1)
        resumed.train(resume_from_checkpoint=checkpoint(unbroken, step))
        assert_same(resumed, unbroken)
    return unbroken
