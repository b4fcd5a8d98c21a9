"""A program may read a trainer's members on one rank alone."""

import os

import pytest
from algorithms.test_every_method import ANSWERED
from ranks import on_ranks
from spread import assert_same, build, save_models, trained

from burnish import InputError


def read_everything(trainer):
    for name in dir(trainer):
        if not name.startswith("_"):
            getattr(trainer, name)
    assert "input_ids" in trainer.eval_dataset["a"][0]
    for loader in (trainer.get_train_dataloader(), trainer.get_eval_dataloader("b")):
        assert "input_ids" in next(iter(loader))


def test_reading_on_one_rank_changes_nothing(tmp_path):
    root, sets = save_models(tmp_path), {"a": ANSWERED[:3], "b": ANSWERED[3:5]}

    def run(reader=None):
        trainer = build(root, "sft", given={"eval_dataset": sets}, eval_strategy="epoch", per_device_eval_batch_size=1)
        if os.environ.get("RANK") == reader:
            read_everything(trainer)
        losses = [trainer.evaluate(sets["a"])["eval_loss"] for _ in range(2)]
        update, logged = trained(trainer)
        trainer.args.completion_only_loss, trainer.data_collator = False, None  # which has the sets prepared again
        return update, [*losses, *logged, trainer.evaluate()["eval_a_loss"]]

    def work():
        other = build(root, "sft", given={"eval_dataset": ANSWERED[: 2 + int(os.environ["RANK"])]})
        assert len(other.eval_dataset) == 2 + int(os.environ["RANK"])
        with pytest.raises(InputError, match="eval_dataset: Rank 1 has other data"):
            other.evaluate()
        return [run("0"), run("1")]

    expected = run("none")
    for found in on_ranks(2, work, seconds=90)[0]:
        assert_same(found, expected)
