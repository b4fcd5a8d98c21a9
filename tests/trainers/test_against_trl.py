"""What the loop does around each step, compared with TRL's trainers on the same run."""

import pytest
import transformers
import trl

import burnish

SPEED = {"tokens_per_second", "time/sampling", "time/rewards", "time/training", "tokens_saved_by_sharing"}


class Recorder(transformers.TrainerCallback):
    def __init__(self):
        self.events = []

    def __getattribute__(self, name):
        if not name.startswith("on_"):
            return super().__getattribute__(name)

        def record(args, state, control, **kwargs):
            self.events.append((name, state.global_step, round(state.epoch, 6), state.max_steps, sorted(kwargs)))

        return record


def run(build, library, **options):
    recorder = Recorder()
    trainer = build({"callbacks": [recorder]}, library, **options)
    return trainer.train(), trainer.state.log_history, recorder.events


@pytest.mark.parametrize(
    "options",
    [
        {
            "per_device_train_batch_size": 1,
            "gradient_accumulation_steps": 2,
            "num_train_epochs": 1.5,
            "logging_steps": 2,
            "logging_first_step": True,
            "save_strategy": "steps",
            "save_steps": 0.5,
            "warmup_steps": 0.3,
            "weight_decay": 5.0,
            "lr_scheduler_type": "cosine_with_min_lr",
            "lr_scheduler_kwargs": {"min_lr_rate": 0.2},
        },
        {
            "per_device_train_batch_size": 4,
            "max_steps": 3,
            "logging_strategy": "epoch",
            "save_strategy": "epoch",
            "optim": "sgd",
            "optim_args": "momentum=0.9",
            "learning_rate": 0.1,
            "max_grad_norm": 0.0,
            "data_seed": 5,
            "shuffle_dataset": True,
        },
    ],
)
def test_sft_has_trls_events_schedule_and_logs(sft, options):
    (output, history, events), (trl_output, trl_history, trl_events) = (
        run(sft, library, **options) for library in (burnish, trl)
    )
    assert events == trl_events
    assert output.global_step == trl_output.global_step
    assert output.training_loss == pytest.approx(trl_output.training_loss, rel=1e-4)
    for entry, trl_entry in zip(history, trl_history, strict=True):
        assert set(entry) - {"step_time"} == set(trl_entry) | SPEED
        repeatable = {name: value for name, value in trl_entry.items() if not name.startswith(("train_", "total_"))}
        assert {name: entry[name] for name in repeatable} == pytest.approx(repeatable, rel=1e-3)


def test_grpo_has_trls_events_epochs_and_metric_names(grpo):
    options = {"max_steps": -1, "num_train_epochs": 1, "steps_per_generation": 2, "beta": 0.1, "logging_steps": 2}
    (_, history, events), (_, trl_history, trl_events) = (run(grpo, library, **options) for library in (burnish, trl))
    assert events == trl_events
    for entry, trl_entry in zip(history, trl_history, strict=True):
        assert set(entry) >= set(trl_entry) | SPEED
        assert entry.get("learning_rate") == trl_entry.get("learning_rate")
    assert history[0]["time/sampling"] > 0
    assert history[0]["tokens_saved_by_sharing"] >= 0
