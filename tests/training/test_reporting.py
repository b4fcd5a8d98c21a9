import math
import re
from dataclasses import replace

import pytest

from burnish.training.monitoring.log_table import LogTable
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
    progress.show_log(3, {"train_runtime": 6.2, "train_loss": 1.0, "tokens_per_second": 50.0, "epoch": 0.5})


CLOSING = """\
step   reward     loss  grad_norm       lr  epoch
   3   0.3750   1.0000     3.0000  1.0e-01   0.50
Trained 3 steps in 0:00:06, at 50 tokens/s.
"""


def test_without_a_terminal_the_bar_is_a_plain_line_now_and_then(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "0")
    show(show_bar=True)
    assert capsys.readouterr() == (CLOSING, "1/3  0:00:04 left  reward 0.2500  50 tokens/s\n")


def test_a_terminal_gets_a_live_bar_and_a_piped_stdout_keeps_the_logs(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("burnish.runtime.progress._REDRAW_SECONDS", 1e-9)
    show(show_bar=True)
    out, err = capsys.readouterr()
    assert "━━━━━━━━━━━━  3/3  0:00:00 left  reward 0.5000  50 tokens/s  training" in err
    assert out == CLOSING


def test_without_the_bar_only_the_table_is_printed(capsys):
    show(show_bar=False)
    assert capsys.readouterr() == (CLOSING, "")


UPDATE = {"loss": 0.5, "grad_norm": 2.0, "learning_rate": 1e-5, "epoch": 1.0, "step_time": 1.0, "num_tokens": 9}
PAIRS = {"rewards/accuracies": 0.75, "rewards/margins": 0.25, "rewards/chosen": -0.125, "logps/chosen": -9.0}
SAMPLED = {"reward": 1.5, "completions/mean_length": 1234.56, "completions/clipped_ratio": 0.25, "entropy": 1.0}


@pytest.mark.parametrize(
    ("headline", "metrics", "expected"),
    [
        ("loss", {"mean_token_accuracy": 0.5}, {"loss": "0.5000", "token_acc": "50.0%"}),
        (
            "loss",
            PAIRS | {"nll_loss": 2.0, "log_odds_ratio": 0.1},
            {"loss": "0.5000", "accuracy": "75.0%", "margin": "0.2500", "nll_loss": "2.0000", "chosen": "-0.1250"},
        ),
        (
            "reward",
            SAMPLED | {"kl": 3e-7, "rewards/only/mean": 1.5, "clip_ratio/low_mean": 0.0},
            {"reward": "1.5000", "loss": "0.5000", "length": "1234.6", "cut_off": "25%", "kl": "3.0e-07"},
        ),
    ],
)
def test_the_columns_are_the_methods_most_telling(headline, metrics, expected):
    header, row = LogTable(headline, 100).lines(10, UPDATE | metrics)
    update = {"grad_norm": "2.0000", "lr": "1.0e-05", "epoch": "1.00"}
    assert dict(zip(header.split(), row.split(), strict=True)) == {"step": "10"} | expected | update


@pytest.mark.parametrize("value", [0.0, -3e-9, -12.34567, 98765.4, -1.5e30, math.nan, -math.inf])
def test_any_figure_keeps_the_columns_aligned_and_can_be_read_back(value):
    header, row = LogTable("reward", 10**6).lines(10**6, UPDATE | dict.fromkeys([*SAMPLED, *PAIRS, "loss"], value))
    assert [found.end() for found in re.finditer(r"\S+", header)] == [found.end() for found in re.finditer(r"\S+", row)]
    assert len(row) < 80
    assert float(row.split()[1]) == pytest.approx(value, rel=0.35, abs=0, nan_ok=True)


def test_the_header_comes_again_only_for_a_new_column_or_a_new_screen():
    table = LogTable("reward", 100)
    entries = [UPDATE, UPDATE | SAMPLED, *[UPDATE] * 25]
    lines = [line for step, entry in enumerate(entries, 1) for line in table.lines(step, entry)]
    assert [number for number, line in enumerate(lines) if line.startswith("step")] == [0, 2, 22]
    assert lines[4].split()[:3] == ["3", "-", "0.5000"]


def test_the_users_rewards_and_metrics_are_text_under_the_row():
    rewards = {"rewards/[bold]/mean": 0.123456, "rewards/[bold]/std": 1.0, "rewards/b/mean": 1.0}
    own = {"accuracy": 87.5, "note": "fine", "x" * 40: 2}
    lines = LogTable("reward", 9).lines(1, UPDATE | SAMPLED | rewards | own)
    assert lines[2:] == ["      [bold]=0.1235  b=1  accuracy=87.5  note=fine", f"      {'x' * 40}=2"]


def test_each_held_out_set_gets_a_row_under_the_same_header(capsys):
    progress = TrainingProgress(9, "loss", show_bar=False)
    progress.show_log(2, UPDATE)
    sets = {"eval_a": 0.25, "eval_a_b": 0.75}
    entry = {f"{name}_{key}": loss for name, loss in sets.items() for key in ("loss", "runtime", "steps_per_second")}
    progress.show_log(2, entry | {"eval_a_f1": 0.5, "epoch": 1.0})
    assert capsys.readouterr().out.splitlines()[2:] == [
        "   2   0.2500  eval_a",
        "      f1=0.5",
        "   2   0.7500  eval_a_b",
    ]
