"""One run of a method under burnish and under TRL, with plain SGD in fp32, on a model with one token a letter."""

import copy

import pytest
from datasets import Dataset
from plain import distance, flat_weights
from tiny import letter_tokenizer, tiny_model

OPTIONS = {
    "optim": "sgd",
    "learning_rate": 0.02,
    "max_grad_norm": 0.0,
    "bf16": False,
    "use_cpu": True,
    "activation_checkpointing": False,
    "report_to": "none",
    "save_strategy": "no",
    "disable_tqdm": True,
    "logging_steps": 1,
    "per_device_train_batch_size": 3,
    "num_train_epochs": 1,
}


def lettered(seed=0):
    return tiny_model(vocab_size=len(letter_tokenizer()), eos_token_id=0, seed=seed)


def build(library, method, rows, options, folder, **given):
    tokenizer = letter_tokenizer()
    if library.__name__ != "burnish":
        tokenizer.pad_token = "¿"
    args = getattr(library, f"{method}Config")(output_dir=str(folder / "out"), **OPTIONS | options)
    dataset = Dataset.from_list(rows) if isinstance(rows, list) else rows
    given = {"model": lettered(), "train_dataset": dataset, "processing_class": tokenizer} | copy.deepcopy(given)
    return getattr(library, f"{method}Trainer")(args=args, **given)


def train(trainer):
    """The update that training makes, and its logs."""
    before = flat_weights(trainer.model)
    trainer.train()
    return flat_weights(trainer.model) - before, trainer.state.log_history[:-1]


def run(*arguments, **given):
    return train(build(*arguments, **given))


def assert_same(ours, theirs, metrics=()):
    assert theirs[0].norm() > 0
    for found, expected in zip(ours[1], theirs[1], strict=True):
        names = (*metrics, "loss", "grad_norm", "epoch")
        wrong = {n: (found[n], expected[n]) for n in names if found[n] != pytest.approx(expected[n], 1e-3, 1e-4)}
        assert not wrong, wrong
    assert distance(ours[0], theirs[0]) < 2e-4
