"""Rows that a label rules out are not taught, and a transform never parts a prompt from its columns."""

import itertools
import random

import pytest
from datasets import Dataset, concatenate_datasets
from resuming import Runs, check_resumes
from tiny import letter_tokenizer

from burnish import Chat, InputError
from burnish.data import as_rows, encode_prompts, encode_rows
from burnish.data.formats.packing import PackedFormat
from burnish.data.formats.supervised import SupervisedFormat

CHAT = Chat(letter_tokenizer())


def completion(answer):
    return {"prompt": "Say ", "completion": answer}


def conversation(answer):
    return {"messages": [{"role": "user", "content": "Say"}, {"role": "assistant", "content": answer}]}


def taught(labels, row=completion, format=None):
    """The digits that are trained, of which each row has its own, and the report."""
    rows = [row(str(number)) | {"label": label} for number, label in enumerate(labels)]
    examples = encode_rows(as_rows(rows), CHAT, format or SupervisedFormat())
    text = "".join(CHAT.decode(sequence.targets) for unit in examples for sequence in unit)
    return "".join(filter(str.isdigit, text)), examples.report


@pytest.mark.parametrize("row", [completion, conversation, lambda answer: {"instruction": "Say", "output": answer}])
@pytest.mark.parametrize("labels", [(True, False, True), (None, "FALSE", "true"), ("true", "false", "")], ids=str)
def test_an_answer_labelled_false_is_dropped_and_counted(row, labels):
    digits, report = taught(labels, row)
    assert digits == "02" and "1 dropped for being labelled false: row 1" in str(report)


@pytest.mark.parametrize("strategy", ["bfd", "wrapped"])
def test_it_is_not_packed_either(strategy):
    assert taught([False, True, True], format=PackedFormat(max_length=64, strategy=strategy))[0] == "12"


def test_a_label_of_zero_is_refused_unless_the_labels_are_plainly_classes():
    with pytest.raises(InputError, match=r"row 1: 'label' is 0.*Write true and false"):
        taught([1, 0, 1])
    assert taught([1, 0, 2])[0] == "012"
    assert taught([0, False], lambda answer: {"text": f"Say {answer}"})[0] == "01"


def test_a_run_whose_transform_draws_random_numbers_can_be_resumed(tmp_path):
    runs, rows = Runs(tmp_path), Dataset.from_dict({"text": ["a", "b", "c", "d"]})
    drawn = rows.with_transform(lambda batch: {"text": [f"{text} {random.random()}" for text in batch["text"]]})

    def build():
        random.seed()  # as in a new process
        return runs("sft", {"max_steps": 2}, train_dataset=drawn)

    check_resumes(build)


def numbering():
    numbers = itertools.count()

    def transform(batch):
        drawn = [next(numbers) for _ in batch["prompt"]]
        return {"prompt": [f"Say {number}" for number in drawn], "solution": drawn}

    return transform


def test_rewards_get_the_columns_of_the_prompt_that_a_varying_transform_made(caplog):
    dataset = Dataset.from_dict({"prompt": ["a", "b"]})
    encode_prompts(as_rows(dataset.with_transform(dict)), CHAT)
    assert "varies its rows" not in caplog.text
    # As the warning advises.
    prompts = encode_prompts(as_rows(concatenate_datasets([dataset] * 3).with_transform(numbering())), CHAT)
    assert "varies its rows, but it runs once" in caplog.text
    for row in [*prompts, *prompts]:
        assert CHAT.decode(row.tokens) == row.prompt == f"Say {row.columns['solution']}"
    assert len({row.prompt for row in prompts}) == 6
