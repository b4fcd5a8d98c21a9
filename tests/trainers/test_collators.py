"""A `data_collator` decides what is trained, as it does under TRL, and keeps the fast path where that is exact."""

import itertools
import random
from functools import partial

import pytest
import torch
import transformers
from collators import ACCUMULATED, ANSWERED, RAW, TEXTS, compare, mask_prompts, pad, padding_tokenizer, tokenize_raw
from datasets import Dataset, IterableDataset
from paired import assert_same, build, run, train
from plain import flat_weights
from tiny import letter_tokenizer

import burnish
from burnish import InputError

PLAIN = [{"text": row["text"]} for row in TEXTS]
METRICS = ("entropy", "mean_token_accuracy", "num_tokens")
PADDED = "runs on padded batches"


def flatten(features):
    return transformers.DataCollatorWithFlattening()(
        [row | {"labels": mask_prompts([row])["labels"][0].tolist()} for row in features]
    )


def hide_spaces(features):
    batch = pad(features)
    batch["attention_mask"][batch["input_ids"] == letter_tokenizer().convert_tokens_to_ids(" ")] = 0
    batch["labels"][:, 1:][batch["attention_mask"][:, :-1] == 0] = -100
    return batch


def skip_positions(features):
    batch = pad(features)
    return {**batch, "position_ids": 3 * torch.arange(batch["labels"].shape[1]).expand_as(batch["labels"])}


@pytest.mark.parametrize(
    ("collator", "options"),
    [(mask_prompts, ACCUMULATED), (partial(mask_prompts, side="left"), {}), (flatten, {}), (tokenize_raw, RAW)],
)
def test_a_collator_gives_trls_update_on_the_prefix_tree(collator, options, tmp_path, caplog):
    logs = compare(PLAIN, options, tmp_path, metrics=() if options is ACCUMULATED else METRICS, data_collator=collator)
    assert logs[0]["tokens_saved_by_sharing"] > 0.3
    assert PADDED not in caplog.text and "data_collator masks" not in caplog.text


@pytest.mark.parametrize(("collator", "reason"), [(hide_spaces, "middle of a row"), (skip_positions, "count up")])
def test_a_batch_that_the_tree_cannot_hold_is_run_padded_and_that_is_said_once(collator, reason, tmp_path, caplog):
    compare(PLAIN, ACCUMULATED, tmp_path, data_collator=collator)
    [notice] = [message for message in caplog.messages if PADDED in message]
    assert reason in notice


def test_a_mask_with_four_dimensions_reaches_the_model(tmp_path):
    def see_three(features):
        batch = pad(features)
        distance = (places := torch.arange(batch["labels"].shape[1]))[:, None] - places
        return {**batch, "attention_mask": ((distance >= 0) & (distance < 3)).expand(len(features), 1, -1, -1)}

    trainer = build(burnish, "SFT", PLAIN, {"per_device_train_batch_size": 9}, tmp_path, data_collator=see_three)
    rows = [
        {"input_ids": (ids := letter_tokenizer()(r["text"] + "<|im_end|>").input_ids), "labels": ids} for r in PLAIN
    ]
    gradient = torch.autograd.grad(trainer.model(**see_three(rows)).loss, list(trainer.model.parameters()))
    expected = -0.02 * torch.cat([part.flatten() for part in gradient])
    torch.testing.assert_close(train(trainer)[0], expected, rtol=1e-3, atol=1e-6)


def test_a_collator_that_is_assigned_later_is_used(tmp_path):
    compare(PLAIN, {}, tmp_path, prepare=lambda trainer: setattr(trainer, "data_collator", mask_prompts))


def test_no_token_is_trained_from_padding_on_the_left(tmp_path):
    sides = (run(burnish, "SFT", PLAIN, {}, tmp_path, data_collator=partial(pad, side=s)) for s in ("left", "right"))
    assert_same(*sides, METRICS)


def test_packed_rows_reach_a_collator_one_by_one(tmp_path):
    options = {"packing": True, "max_length": 60, "per_device_train_batch_size": 2}
    assert_same(*(run(burnish, "SFT", ANSWERED, options, tmp_path, data_collator=c) for c in (pad, None)), METRICS)


@pytest.mark.parametrize("streamed", [False, True])
def test_other_columns_are_passed_on_request_and_cut_with_the_tokens(streamed, tmp_path, caplog):
    seen = []
    rows = [{"input_ids": [5, 6, 7, 8, 9], "scale": [0.5, 0.6, 0.7, 0.8, 0.9], "weight": 2.0}]
    dataset = Dataset.from_list(rows).to_iterable_dataset() if streamed else rows
    options = {"remove_unused_columns": False, "max_length": 3, "truncation_mode": "keep_end", "max_steps": 1}
    run(burnish, "SFT", dataset, options, tmp_path, data_collator=lambda rows: seen.extend(rows) or pad(rows))
    assert seen == [{"input_ids": [7, 8, 9], "labels": [7, 8, 9], "scale": [0.7, 0.8, 0.9], "weight": 2.0}]
    assert "nothing reads" not in caplog.text


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("max_length", [None, 24])
def test_padded_rows_keep_their_padding_and_their_format_for_a_collator_that_stacks(side, max_length, tmp_path):
    def stack(rows):
        return {name: torch.stack([row[name] for row in rows]) for name in ("input_ids", "attention_mask", "labels")}

    tokens = padding_tokenizer(side)([row["text"] for row in PLAIN], padding="max_length", max_length=32)
    rows = Dataset.from_dict({**tokens, "spans": [[[1], [2, 3]]] * len(PLAIN)}).with_format("torch")
    options = {"max_length": max_length, "remove_unused_columns": max_length is None}
    assert_same(*(run(burnish, "SFT", rows, options, tmp_path, data_collator=each) for each in (stack, None)), METRICS)


def test_raw_rows_are_collated_when_a_step_needs_them(tmp_path):
    seen = []
    stream = IterableDataset.from_generator(lambda: ({"text": f"row {row}"} for row in itertools.count()))
    for dataset in ([{"text": f"row {row}"} for row in range(5000)], stream):
        collator = {"data_collator": lambda rows: seen.extend(rows) or tokenize_raw(rows)}
        _, logs = run(burnish, "SFT", dataset, RAW | {"max_steps": 2}, tmp_path, **collator)
        assert len(logs) == 2
    assert len(seen) < 60


def test_a_random_collator_draws_anew_at_each_step_and_resumes_exactly(tmp_path):
    def some(rows):
        batch = tokenize_raw(rows)
        batch["labels"][:, : random.randint(1, 12)] = -100
        return batch

    options = RAW | {"num_train_epochs": 2, "save_strategy": "steps", "save_steps": 2}
    whole, resumed = (build(burnish, "SFT", PLAIN, options, tmp_path, data_collator=some) for _ in range(2))
    whole.train()
    resumed.train(str(tmp_path / "out" / "checkpoint-2"))
    assert torch.equal(flat_weights(whole.model), flat_weights(resumed.model))


def test_held_out_rows_go_through_the_collator(tmp_path):
    options = {"per_device_eval_batch_size": 2}
    collated = build(burnish, "SFT", PLAIN, options, tmp_path, data_collator=mask_prompts).evaluate(PLAIN)
    rows = [{"prompt": row["prompt"][:-1], "completion": " " + row["completion"]} for row in ANSWERED]
    expected = build(burnish, "SFT", rows, options, tmp_path).evaluate(rows)
    assert collated["eval_loss"] == pytest.approx(expected["eval_loss"], rel=1e-5)


@pytest.mark.parametrize("collator", [mask_prompts, skip_positions])
def test_predictions_are_made_on_the_collators_batch(collator, tmp_path):
    trainer = build(burnish, "SFT", PLAIN, {}, tmp_path, data_collator=collator)
    batch, found = next(iter(trainer.get_test_dataloader(PLAIN))), trainer.predict(PLAIN)
    trained = batch["labels"] != -100
    assert (found.label_ids[:, 1:] == batch["labels"][:, 1:].numpy()).all()
    torch.testing.assert_close(torch.tensor(found.predictions)[trained], trainer.model(**batch).logits[trained])


@pytest.mark.parametrize("name", ["data_collator", "compute_loss", "compute_loss_func"])
def test_neither_the_collator_nor_the_loss_can_change_during_a_run(name, tmp_path):
    class Swap(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            setattr(trainer, name, pad)

    (trainer := build(burnish, "SFT", PLAIN, {}, tmp_path)).add_callback(Swap())
    with pytest.raises(InputError, match=f"{name} cannot be assigned.*between two calls"):
        trainer.train()


def test_a_collator_that_masks_the_stop_as_padding_is_reported(tmp_path, caplog):
    tokenizer = letter_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    run(burnish, "SFT", PLAIN, {}, tmp_path, data_collator=lambda rows: collator([r["input_ids"] for r in rows]))
    assert caplog.text.count("will not learn to stop") == 1


def test_a_collator_that_leaves_a_row_nothing_is_reported(tmp_path, caplog):
    run(burnish, "SFT", [*PLAIN, {"text": "no colon"}], {}, tmp_path, data_collator=mask_prompts)
    assert caplog.text.count("without a token to train") == 1


@pytest.mark.parametrize(
    ("collator", "options", "message"),
    [
        ("pad", {}, "cannot be called"),
        (lambda rows: rows, RAW, "returned a list"),
        (lambda rows: rows[0]["absent"], RAW, "In row 0 or one of the 2 with it: data_collator raised KeyError"),
        (lambda rows: {"input_ids": [[3, 4]]}, RAW, "as a tensor of integers"),
        (lambda rows: padding_tokenizer()(["ab"], return_tensors="pt"), RAW, "needs 'labels'"),
        (lambda rows: tokenize_raw(rows) | {"labels": tokenize_raw(rows)["labels"][:, 1:]}, RAW, "not shifted"),
        (lambda rows: dict.fromkeys(("input_ids", "labels"), torch.tensor([[3, 999]])), RAW, "999"),
    ],
)
def test_a_faulty_collator_is_refused(collator, options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        run(burnish, "SFT", PLAIN, options, tmp_path, data_collator=collator)


def test_keys_that_trl_does_not_read_are_accepted_and_named(tmp_path, caplog):
    options = {"dataset_kwargs": {"add_special_tokens": False, "append_concat_token": False}}
    assert_same(*(run(burnish, "SFT", PLAIN, each, tmp_path) for each in (options, {})))
    assert "append_concat_token has no effect" in caplog.text
