"""Trainers on two ranks: one process's update, one voice, and one decision about what happens between steps."""

import contextlib
import io
import logging
import os
import signal

import pytest
import torch
from algorithms.test_every_method import ANSWERED, ASKED
from ranks import on_ranks
from spread import LAYOUTS, assert_same, build, save_models, trained
from transformers import TrainerCallback

from burnish import GRPOConfig, InputError
from burnish.runtime.records import FOLDER, read_record


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = save_models(tmp_path_factory.mktemp("ranks"))
    build(root, "sft").train()  # so that no rank has to import anything
    return root


def rank():
    return int(os.environ["RANK"])


def test_two_ranks_give_the_update_of_one_with_twice_the_batch(root):
    runs = [("sft", "fsdp", True), ("dpo", "tensor", False), ("grpo", "fsdp", False), ("distillation", "replicated", 1)]
    expected = [trained(build(root, case, lora=lora)) for case, _, lora in runs]
    for found in on_ranks(2, lambda: [trained(build(root, c, lora=lora, **LAYOUTS[to])) for c, to, lora in runs]):
        for run, ours, plain in zip(runs, found, expected, strict=True):
            assert_same(ours, plain, run)


def test_rows_of_one_and_nine_targets_and_a_short_last_step(root):
    rows = [{"input_ids": [5, *range(6 + n, 6 + n + length)]} for n, length in enumerate([1, 9, 4])]
    options = {"given": {"train_dataset": rows}, "batch": 2, "train_sampling_strategy": "sequential"}
    expected = trained(build(root, "sft", **options))
    for found in on_ranks(2, lambda: trained(build(root, "sft", **options))):
        assert_same(found, expected)


def test_only_the_first_rank_speaks_and_records(root, tmp_path):
    def work():
        logging.getLogger().handlers.clear()  # pytest's
        with contextlib.redirect_stdout(said := io.StringIO()), contextlib.redirect_stderr(said):
            trainer = build(root, "sft", output_dir=str(tmp_path), disable_tqdm=False, use_cpu=False)
            trainer.train()
        accelerator, args = trainer.accelerator, trainer.args
        firsts = {trainer.is_world_process_zero(), trainer.state.is_world_process_zero, args.should_save}
        places = accelerator.process_index, args.process_index, accelerator.num_processes, args.world_size
        gathered = accelerator.gather({"rank": torch.tensor(rank())})["rank"].tolist()
        trainer.end()
        return said.getvalue(), firsts, places, gathered

    first, second = on_ranks(2, work)
    assert "Trained 2 steps" in first[0]
    assert "burnish: " in first[0]
    assert first[1:] == ({True}, (0, 0, 2, 2), [0, 1])
    assert second == ("", {False}, (1, 1, 2, 2), [0, 1])
    assert [line["step"] for line in read_record(tmp_path / FOLDER).steps] == [1, 2]
    assert [path.name for path in tmp_path.iterdir() if path.name.startswith(FOLDER)] == [FOLDER]


class Chain(TrainerCallback):
    """On the second rank alone: logs step 2, which asks for an evaluation, that for a save, and that for the end."""

    def on_step_end(self, args, state, control, **_):
        control.should_log = rank() == 1 and state.global_step == 2

    def on_log(self, args, state, control, **_):
        control.should_evaluate |= rank() == 1

    def on_evaluate(self, args, state, control, **_):
        control.should_save = rank() == 1

    def on_save(self, args, state, control, **_):
        control.should_training_stop = rank() == 1


def test_a_request_on_one_rank_is_followed_by_all(root, tmp_path):
    def work():
        given = {"callbacks": [Chain()], "eval_dataset": ANSWERED[:3]}
        trainer = build(root, "sft", given=given, output_dir=str(tmp_path), max_steps=6, logging_strategy="no")
        trainer.train()
        return [(entry["step"], "loss" in entry, "eval_loss" in entry) for entry in trainer.state.log_history]

    assert on_ranks(2, work) == [[(2, True, False), (2, False, True), (2, False, False)]] * 2
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-2"]


class Terminate(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        if rank() == 1 and state.global_step == 1:
            signal.raise_signal(signal.SIGTERM)
            signal.raise_signal(signal.SIGTERM)  # as a launcher passes it on


def test_a_signal_to_one_rank_saves_and_ends_all(root, tmp_path):
    def work():
        trainer = build(root, "sft", given={"callbacks": [Terminate()]}, output_dir=str(tmp_path), max_steps=6)
        with pytest.raises(SystemExit) as exit:
            trainer.train()
        return exit.value.code

    assert on_ranks(2, work) == [128 + signal.SIGTERM] * 2
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-2"]


def test_every_rank_refuses_what_is_wrong_on_one(root):
    def work():
        for rows, complaint in [
            (ANSWERED[rank() :: 2], "Rank 1 has other data than rank 0: other tokens"),
            (ANSWERED[rank() :], "11 rows, not 12"),
            ([*ANSWERED, ASKED[0] if rank() else ANSWERED[0]], "row 12"),
        ]:
            with pytest.raises(InputError, match=complaint):
                build(root, "sft", given={"train_dataset": rows})
        with pytest.raises(InputError, match="per_device_train_batch_size=3 x 2 ranks"):
            GRPOConfig(per_device_train_batch_size=3)
        return GRPOConfig(per_device_train_batch_size=4).generation_batch_size

    assert on_ranks(2, work) == [8, 8]


def test_the_second_rank_reads_what_the_first_has_encoded(root):
    from burnish.data.encoding import encode

    def work():
        fills, fill = [], encode._Encoding.write
        encode._Encoding.write = lambda *given: fills.append(1) or fill(*given)
        build(root, "sft")
        return len(fills)

    assert on_ranks(2, work) == [1, 0]
