"""TRL's callbacks give TRL's results, and leave the run as it would be without them."""

import sys
from unittest.mock import MagicMock

import paired
import pytest
import torch
import transformers
import trl
from datasets import Dataset
from peft import AutoPeftModelForCausalLM, LoraConfig
from plain import distance, flat_weights
from tiny import save_lettered, tiny_model
from transformers import AutoModelForCausalLM, GenerationConfig

import burnish
from burnish import InputError

ROWS = [{"prompt": f"{n} is", "completion": " odd"} for n in range(1, 19, 2)]
PAIRS = [{"prompt": row["prompt"], "chosen": " odd", "rejected": " even"} for row in ROWS]
CHATS = [
    {
        "prompt": [{"role": "user", "content": row["prompt"]}],
        "completion": [{"role": "assistant", "content": "odd"}],
    }
    for row in ROWS
]


def trained(library, make_callback, folder, options=None, rows=ROWS, method="SFT", **given):
    trainer = paired.build(library, method, rows, options or {}, folder, **given)
    if make_callback:
        trainer.add_callback(callback := make_callback(trainer))
    return trainer, make_callback and callback, paired.train(trainer)[0]


@pytest.mark.parametrize(
    "settings",
    [
        {"update_freq": 2},
        {
            "update_freq": 1,
            "update_after": 2,
            "lag": 2,
            "multiplier": 3.0,
            "bias_power": 0.5,
            "min_ema_multiplier": 0.3,
        },
    ],
)
def test_bema_saves_trls_weights(settings, tmp_path):
    start, moved = flat_weights(paired.lettered()), []
    for library in (burnish, trl):
        folder = tmp_path / library.__name__
        *_, update = trained(library, lambda _, it=library: it.BEMACallback(**settings), folder, {"max_steps": 5})
        moved.append(flat_weights(AutoModelForCausalLM.from_pretrained(folder / "out/bema")) - start)
    assert distance(*moved) < 1e-4 < 0.05 < distance(moved[0], update)


def test_bema_saves_an_adapter_and_says_if_it_made_no_update(tmp_path, caplog):
    given = {"model": save_lettered(tmp_path / "base"), "peft_config": LoraConfig()}
    trainer, *_ = trained(burnish, lambda _: burnish.BEMACallback(), tmp_path, **given)
    assert "made no update" in caplog.text
    assert torch.equal(
        flat_weights(AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out/bema")), flat_weights(trainer.model)
    )


def test_a_resumed_bema_says_that_it_starts_again(tmp_path, caplog):
    trained(burnish, None, tmp_path, {"save_strategy": "steps", "save_steps": 2, "max_steps": 2})
    trainer = paired.build(burnish, "SFT", ROWS, {"max_steps": 3}, tmp_path, callbacks=[burnish.BEMACallback(1)])
    trainer.train(resume_from_checkpoint=True)
    assert "starts again from the resumed weights" in caplog.text


@pytest.mark.parametrize("rows", [ROWS, CHATS])
def test_logged_completions_are_trls(rows, tmp_path):
    def table(library):
        config = GenerationConfig(max_new_tokens=6, repetition_penalty=1.5, pad_token_id=0)
        held_out = Dataset.from_list(rows[:3])
        return trained(
            library,
            lambda trainer: library.LogCompletionsCallback(trainer, config, num_prompts=2, freq=2),
            tmp_path,
            {"max_steps": 4},
            eval_dataset=held_out,
        )[1].table

    ours = table(burnish)
    assert ours == table(trl)
    assert [step for step, *_ in ours] == ["2", "2", "4", "4"] and any(completion for *_, completion in ours)


def test_completions_reach_the_trackers_at_each_evaluation(tmp_path, monkeypatch):
    wandb, comet = MagicMock(), MagicMock()
    options = {"max_steps": 2, "eval_strategy": "steps", "eval_steps": 2}
    trainer = paired.build(burnish, "DPO", PAIRS, options, tmp_path, eval_dataset=PAIRS[:2])
    trainer.add_callback(callback := burnish.LogCompletionsCallback(trainer))
    trainer.args.report_to = ["wandb", "comet_ml"]  # late, so that transformers' own callbacks stay out of it
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    monkeypatch.setitem(sys.modules, "comet_ml", comet)
    trainer.train()
    rows, columns = list(map(list, callback.table)), ["step", "prompt", "completion"]
    assert [row[:2] for row in rows] == [["2", "1 is"], ["2", "3 is"]]
    wandb.Table.assert_called_once_with(columns=columns, data=rows)
    wandb.log.assert_called_once_with({"completions": wandb.Table.return_value})
    comet.get_running_experiment().log_table.assert_called_once_with(
        "completions.csv", tabular_data=rows, headers=columns
    )


@pytest.mark.parametrize("method", ["SFT", "GRPO"])
def test_no_callback_disturbs_a_run(method, tmp_path):
    """SFT draws its dropout from the global generator, and GRPO its samples from its own."""

    def run(with_callbacks):
        model = tiny_model(vocab_size=103, eos_token_id=0, attention_dropout=0.5)
        options, given = {}, {"model": model, "eval_dataset": ROWS[:3]}
        if method == "GRPO":
            options = {"num_generations": 3, "max_completion_length": 4, "max_steps": 3}
            given["reward_funcs"] = lambda completion_ids, **_: [float(ids[0]) for ids in completion_ids]
        trainer = paired.build(burnish, method, ROWS, options, tmp_path, **given)
        logged = burnish.LogCompletionsCallback(trainer, GenerationConfig(do_sample=True, max_new_tokens=4), freq=1)
        for callback in (logged, burnish.BEMACallback(1), burnish.RichProgressCallback()) if with_callbacks else ():
            trainer.add_callback(callback)
        update, _ = paired.train(trainer)
        assert len(logged.table) == 9 * with_callbacks and update.norm() > 0
        return update, torch.get_rng_state()

    torch.testing.assert_close(run(True), run(False), rtol=0, atol=0)


def test_rich_progress_is_the_one_bar(tmp_path, capfd):
    def count(callbacks, disable_tqdm):
        paired.run(burnish, "SFT", ROWS, {"disable_tqdm": disable_tqdm}, tmp_path, callbacks=callbacks)
        return capfd.readouterr().err.count("1/3 ")

    rich = [burnish.RichProgressCallback]
    assert count(rich, True) == count(rich, False) == count([], False) > count([], True)


def test_a_synced_reference_gives_trls_update(tmp_path):
    def update(library, syncs=True, **given):
        options = {"ref_model_sync_steps": 2, "ref_model_mixup_alpha": 0.8, "beta": 1.0, "max_steps": 4}
        trainer = paired.build(library, "DPO", PAIRS, options, tmp_path, **given)
        if syncs:
            trainer.add_callback(library.SyncRefModelCallback(trainer.ref_model, trainer.accelerator))
        return paired.train(trainer)[0]

    expected = update(trl, ref_model=paired.lettered())
    assert distance(update(burnish, ref_model=paired.lettered()), expected) < 1e-4
    assert distance(update(burnish), expected) < 1e-4 < 0.05 < distance(update(burnish, syncs=False), expected)


@pytest.mark.parametrize("method", ["DPO", "KTO", "RLOO", "GRPO"])
def test_the_options_of_a_sync_warn_only_if_nothing_reads_them(method, tmp_path, caplog):
    def warnings(has_callback=False, **options):
        options |= {"ref_model_sync_steps": 4, "ref_model_mixup_alpha": 0.8, "max_steps": 1}
        rows, given = PAIRS, {}
        if method in ("RLOO", "GRPO"):
            options |= {"beta": 0.1, "num_generations": 3, "max_completion_length": 2}
            rows, given = [{"prompt": "a"}], {"reward_funcs": lambda completions, **_: [1.0] * len(completions)}
        trainer = paired.build(burnish, method, rows, options, tmp_path, **given)
        if has_callback:
            trainer.add_callback(burnish.SyncRefModelCallback(trainer.ref_model, None))
        trainer.train()
        return caplog.text.count("has no effect without sync_ref_model")

    assert [warnings(has_callback=True), warnings(sync_ref_model=True), warnings()] == [0, 0, 2]


@pytest.mark.parametrize(
    ("make_callback", "held_out", "said"),
    [
        (burnish.LogCompletionsCallback, None, "eval_dataset"),
        (burnish.LogCompletionsCallback, [{"chosen": "a b", "rejected": "a c"}], "needs prompts in eval_dataset"),
        (lambda trainer: burnish.LogCompletionsCallback(trainer, freq=0), PAIRS, "freq=0"),
        (lambda trainer: burnish.LogCompletionsCallback(trainer, GenerationConfig(num_beams=2)), PAIRS, "num_beams"),
        (lambda _: burnish.SyncRefModelCallback(paired.lettered(), None), None, "sync_ref_model=True"),
        (lambda _: burnish.BEMACallback(update_freq=0), None, "update_freq"),
    ],
)
def test_a_callback_that_cannot_work_is_refused_before_a_step(make_callback, held_out, said, tmp_path):
    trainer = paired.build(burnish, "DPO", PAIRS, {}, tmp_path, eval_dataset=held_out)
    with pytest.raises(InputError, match=said):
        trainer.add_callback(make_callback(trainer))
        trainer.train()
    assert trainer.state.global_step == 0


def test_another_librarys_trainer_is_refused(tmp_path):
    args = transformers.TrainingArguments(str(tmp_path), use_cpu=True, report_to="none", disable_tqdm=True)
    rows = [{"input_ids": [3, 4], "labels": [3, 4]}]
    with pytest.raises(InputError, match="only with burnish's trainers"):
        transformers.Trainer(paired.lettered(), args, train_dataset=rows, callbacks=[burnish.BEMACallback()]).train()
