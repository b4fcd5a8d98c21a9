"""Collators that call a processor themselves, as the model makers' examples do."""

import pytest
import trl
from collators import RAW, with_loss
from datasets import Dataset
from paired import OPTIONS, assert_same, train
from pictured import answer, noise, save_seeing, says, small_processor
from plain import distance

import burnish
from burnish import InputError

PADDED = "runs on padded batches"
SIZES = [(16, 12), (16, 4), (8, 8), (6, 16)]
ROWS = [{"image": noise(row, size), "caption": "It is " + "very " * row + "dark."} for row, size in enumerate(SIZES)]


@pytest.fixture(scope="module")
def processor():
    return small_processor()


@pytest.fixture(scope="module")
def folder(tmp_path_factory, processor):
    return save_seeing(tmp_path_factory.mktemp("seeing"), processor)


def conversation(row):
    return says(row["image"], "What is it?") + answer(row["caption"])


def captions(processor, change=lambda batch: None):
    def collate(rows):
        texts = [processor.apply_chat_template(conversation(row), tokenize=False) for row in rows]
        batch = processor(text=texts, images=[[row["image"]] for row in rows], return_tensors="pt", padding=True)
        unseen = (batch["attention_mask"] == 0) | (batch["input_ids"] == processor.image_token_id)
        batch["labels"] = batch["input_ids"].masked_fill(unseen, -100)
        change(batch)
        return batch

    return collate


def run(library, folder, processor, rows, tmp_path, options=RAW, **given):
    args = library.SFTConfig(str(tmp_path), **OPTIONS | options | {"max_length": None})
    return train(library.SFTTrainer(folder, args, train_dataset=rows, processing_class=processor, **given))


def dim_by_batch(batch):
    batch["pixel_values"] /= len(batch["pixel_values"])


@pytest.mark.parametrize(("change", "is_padded"), [(lambda batch: None, False), (dim_by_batch, True)])
def test_images_give_trls_update_and_are_padded_only_if_rows_depend_on_each_other(
    change, is_padded, folder, processor, tmp_path, caplog
):
    rows, collator = Dataset.from_list(ROWS), captions(processor, change)
    ours, theirs = (run(each, folder, processor, rows, tmp_path, data_collator=collator) for each in (burnish, trl))
    assert_same(ours, theirs, ["entropy"])
    assert distance(ours[0], theirs[0]) < 1e-4
    assert (PADDED in caplog.text) == is_padded
    assert is_padded or ours[1][0]["tokens_saved_by_sharing"] > 0


def test_a_column_of_images_is_enough_to_get_the_rows_as_they_are_even_from_a_stream(folder, processor, tmp_path):
    rows, options = Dataset.from_list(ROWS), {"train_sampling_strategy": "sequential"}
    given = {"data_collator": captions(processor)}
    expected = run(burnish, folder, processor, rows, tmp_path, options | RAW, **given)
    assert_same(run(burnish, folder, processor, rows.to_iterable_dataset(), tmp_path, options, **given), expected)


def test_a_loss_of_ones_own_sees_the_images_of_prepared_rows(folder, processor, tmp_path):
    passing = with_loss(burnish, lambda model, inputs, count, _: model(**inputs, num_items_in_batch=count).loss)
    rows = [{"messages": conversation(row)} for row in ROWS]
    assert_same(*(run(library, folder, processor, rows, tmp_path, {}) for library in (passing, burnish)))


def test_images_that_a_collator_would_lose_are_refused(folder, processor, tmp_path):
    rows = [{"messages": conversation(row)} for row in ROWS]
    with pytest.raises(InputError, match="skip_prepare_dataset"):
        run(burnish, folder, processor, rows, tmp_path, {}, data_collator=captions(processor))
