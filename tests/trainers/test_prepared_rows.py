"""SFT's datasets show their tokens as TRL's do, and rows that a program makes from them are trained as they are."""

import pytest
import torch
import trl
from datasets import Dataset
from plain import distance
from steered import ROWS, TEXTS, Builder, check_prepared_rows, keep_every_other, shaped, update
from transformers import DataCollatorForSeq2Seq

import burnish
from burnish.trainers import splits


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    return Builder(tmp_path_factory.mktemp("steered"))


@pytest.mark.parametrize("shape", ["named field", "wrapped"])
def test_rows_show_trls_tokens_and_new_labels_give_its_update(build, shape):
    check_prepared_rows(build, shape)


def test_responses_only_as_unsloth_sets_it_up(build):
    def run(library):
        trainer = shaped(build, library, "formatted", eval_dataset={"own": Dataset.from_dict({"n": [7, 8]})})
        trainer.train_dataset = trainer.train_dataset.map(keep_every_other, batched=True)
        trainer.train_dataset = trainer.train_dataset.filter(lambda row: row["n"] != 2)
        assert type(trainer.eval_dataset) is dict
        for key, rows in trainer.eval_dataset.items():
            trainer.eval_dataset[key] = rows.map(keep_every_other, batched=True)
        trainer.data_collator = DataCollatorForSeq2Seq(trainer.processing_class)
        trainer.processing_class.pad_token = trainer.processing_class.eos_token
        return update(trainer), trainer.evaluate()["eval_own_loss"]

    (ours, loss), (theirs, expected) = run(burnish), run(trl)
    assert distance(ours, theirs) < 1e-4 and loss == pytest.approx(expected, rel=1e-5)


def test_a_transform_that_is_set_in_place_is_trained(build):
    transformed, mapped = build(), build()
    transformed.train_dataset.set_transform(lambda batch: {"input_ids": batch["input_ids"]} | keep_every_other(batch))
    mapped.train_dataset = mapped.train_dataset.map(keep_every_other, batched=True)
    assert distance(found := update(transformed), update(mapped)) == 0 < distance(found, build.unsteered)


def test_a_transform_that_is_set_in_place_is_evaluated(build):
    trainer = build(given={"eval_dataset": TEXTS})
    plain, mapped = trainer.evaluate(), trainer.evaluate(trainer.eval_dataset.map(keep_every_other, batched=True))
    trainer.eval_dataset.set_transform(lambda batch: {"input_ids": batch["input_ids"]} | keep_every_other(batch))
    assert trainer.evaluate()["eval_loss"] == mapped["eval_loss"] != plain["eval_loss"]


def test_tokens_are_copied_only_when_read_and_only_once(build, monkeypatch):
    made, make = [], splits.tokenized_dataset
    monkeypatch.setattr(splits, "tokenized_dataset", lambda *given: made.append(given) or make(*given))
    rows = [*TEXTS[:2], {"text": "", "note": 9}, *TEXTS[2:]]
    trainer = build(given={"train_dataset": rows, "eval_dataset": TEXTS}, eval_strategy="epoch")
    trainer.train()
    assert not made
    assert trainer.train_dataset is trainer.train_dataset and trainer.eval_dataset is trainer.eval_dataset
    assert len(made) == 2 and list(trainer.train_dataset["note"]) == list(range(6))


def test_columns_that_no_dataset_can_hold_are_left_out_with_a_warning(build, caplog):
    trainer = build(given={"train_dataset": [{"text": "abc", "thing": object()}]})
    assert trainer.train_dataset.column_names == ["input_ids", "labels"] and "shows only tokens" in caplog.text


def test_raw_rows_and_streams_stay_the_users_own(build):
    ids = Dataset.from_dict({"input_ids": [[3, 4, 5]]})
    assert build(given={"train_dataset": ids}, dataset_kwargs={"skip_prepare_dataset": True}).train_dataset is ids
    stream = Dataset.from_list(ROWS).to_iterable_dataset()
    trainer = build(given={"train_dataset": stream, "eval_dataset": stream})
    assert trainer.train_dataset is trainer.eval_dataset is stream


def test_the_dataloaders_give_trls_batches(build):
    def batches(library):
        trainer = build(library, given={"eval_dataset": Dataset.from_list(ROWS)}, per_device_eval_batch_size=4)
        loaders = trainer.get_train_dataloader(), trainer.get_eval_dataloader()
        return [len(loader) for loader in loaders], [dict(batch) for loader in loaders for batch in loader]

    torch.testing.assert_close(batches(burnish), batches(trl))
