import datasets
import pytest
import transformers
import trl
from tiny import INST, tiny_model

from burnish.data import Order
from burnish.errors import InputError

QUIET = {
    "use_cpu": True,
    "bf16": False,
    "report_to": "none",
    "save_strategy": "no",
    "gradient_checkpointing": False,
    "disable_tqdm": True,
    "logging_steps": 1,
    "seed": 7,
}


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(INST)


def logged_epochs(trainer):
    return [entry["epoch"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({}, {"seed": 7}),
        ({"dataloader_drop_last": True}, {"seed": 7, "drop_last": True}),
        ({"shuffle_dataset": True, "data_seed": 3}, {"seed": 3, "dataset_seed": 7}),
    ],
)
def test_batches_and_epochs_are_those_of_trl_sft(tmp_path, tokenizer, theirs, ours):
    model, steps = tiny_model(), {}
    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 2}
    dataset = datasets.Dataset.from_list([{"input_ids": [10 + row, 3, 4]} for row in range(11)])
    args = trl.SFTConfig(tmp_path, **QUIET, **sizes, **theirs)
    trainer = trl.SFTTrainer(model, args, train_dataset=dataset, processing_class=tokenizer)
    model.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: steps.setdefault(trainer.state.global_step, []).extend((inputs[0][:, 0] - 10).tolist())
    )
    trainer.train()

    order = Order(11, 4, micro_batch_size=2, **ours)
    numbers = range(2 * order.batches_per_epoch)
    assert [order.batch(number) for number in numbers] == list(steps.values())
    assert [order.epoch(number) for number in numbers] == logged_epochs(trainer)


def test_batches_and_epochs_are_those_of_trl_grpo(tmp_path, tokenizer):
    seen = []

    def reward(row, **_):
        seen.append(row[::2])
        return [0.0] * len(row)

    sizes = {"per_device_train_batch_size": 8, "num_generations": 2, "num_train_epochs": 3, "max_completion_length": 1}
    dataset = datasets.Dataset.from_list([{"prompt": "a", "row": row} for row in range(11)])
    model, args = tiny_model(vocab_size=len(tokenizer)), trl.GRPOConfig(tmp_path, **QUIET, **sizes)
    trainer = trl.GRPOTrainer(model, reward, args, train_dataset=dataset, processing_class=tokenizer)
    trainer.train()

    order = Order(11, 4, seed=7, drop_last=True, reseed=False)
    assert [order.batch(number) for number in range(6)] == seen
    assert [order.epoch(number) for number in range(6)] == logged_epochs(trainer)


@pytest.mark.parametrize("reseed", [True, False])
def test_a_batch_does_not_depend_on_those_asked_for_before(reseed):
    order = Order(10, 4, seed=1, reseed=reseed)
    for number in [7, 0, 11, 4, 4, 3]:
        assert order.batch(number) == Order(10, 4, seed=1, reseed=reseed).batch(number)


def test_without_shuffling_rows_come_in_order():
    order = Order(5, 2, seed=0, shuffle=False)
    assert [order.batch(number) for number in range(4)] == [[0, 1], [2, 3], [4], [0, 1]]


def test_fewer_rows_than_one_batch_are_trained_or_refused():
    assert sorted(Order(3, 8, seed=0).batch(0)) == [0, 1, 2]
    with pytest.raises(InputError, match="needs 8 rows and the dataset has 3"):
        Order(3, 8, seed=0, drop_last=True)
