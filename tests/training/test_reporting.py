import math
from dataclasses import replace

import pytest

from burnish.training.monitoring.metrics import Meter, Outcome
from burnish.training.monitoring.progress import TrainingProgress

STEP = Outcome(
    loss=1.0,
    grad_norm=3.0,
    learning_rate=0.1,
    epoch=0.5,
    num_tokens=100,
    tokens_unshared=100,
    tokens_computed=40,
    seconds=2.0,
    seconds_sampling=1.0,
    seconds_rewards=0.5,
    metrics={"reward": 0.25},
)


def test_an_entry_averages_the_steps_since_the_last():
    meter = Meter()
    meter.add(replace(STEP, loss=8.0))
    meter.flush()
    meter.add(STEP)
    meter.add(replace(STEP, loss=3.0, grad_norm=5.0, seconds=6.0, metrics={"reward": math.nan, "kl": 0.5}))
    assert meter.flush() == pytest.approx(
        {
            "loss": 2.0,
            "grad_norm": 5.0,
            "learning_rate": 0.1,
            "reward": 0.25,
            "kl": 0.5,
            "step_time": 4.0,
            "num_tokens": 300,
            "tokens_per_second": 25.0,
            "time/sampling": 0.25,
            "time/rewards": 0.125,
            "time/training": 0.625,
            "tokens_saved_by_sharing": 0.6,
        }
    )
    summary = meter.summary(num_samples=3)
    assert summary["train_loss"] == 4.0
    assert "reward" not in summary


def show(show_bar):
    with TrainingProgress(3, "reward", show_bar=show_bar) as progress:
        for metrics in ({"reward": 0.25}, {"reward": 0.5}, {}):
            progress.advance(replace(STEP, metrics=metrics))
        progress.show_log(3, {"rewards/[bold]/mean": 0.123456, "num_tokens": 300})


def test_without_a_terminal_the_bar_is_a_few_plain_lines(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "0")
    show(show_bar=True)
    assert capsys.readouterr().err.splitlines() == [
        "1/3  reward 0.25  50 tokens/s  0:00:04 left",
        "3/3  reward 0.5  50 tokens/s  0:00:00 left",
    ]


def test_a_terminal_gets_a_live_bar_and_a_piped_stdout_keeps_the_logs(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    show(show_bar=True)
    out, err = capsys.readouterr()
    assert "━" in err
    assert "3/3  reward 0.5  50 tokens/s" in err
    assert out.startswith("step 3:")


def test_without_the_bar_a_log_is_one_plain_line(capsys):
    show(show_bar=False)
    assert capsys.readouterr() == ("step 3: rewards/[bold]/mean=0.1235 num_tokens=300\n", "")
