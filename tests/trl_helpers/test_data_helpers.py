"""The helpers for rows, datasets and tensors give what TRL's give."""

import copy
import random

import paired
import pytest
import torch
import trl
import trl.trainer.utils
from datasets import Dataset, DatasetDict, IterableDataset
from plain import distance

import burnish
import burnish.trainer.utils
from burnish import InputError

ASKS, BLUE, GREEN = ({"role": r, "content": c} for r, c in [("user", "Sky?"), ("assistant", "B"), ("assistant", "G")])
SHARED = [{"from": "human", "value": "Sky?", "weight": 0}, {"from": "gpt", "value": "Blue.", "weight": 1}]
PAIRS = [
    {"chosen": "The sky is blue", "rejected": "The sky is green"},
    {"chosen": "The sky is blue", "rejected": "The sky is black", "id": 1},
    {"chosen": "abc", "rejected": "abcd"},
    {"chosen": "yes", "rejected": "no"},
    {"chosen": [ASKS, BLUE], "rejected": [ASKS, GREEN]},
    {"chosen": [ASKS, BLUE], "rejected": [ASKS, BLUE]},
    {"prompt": [ASKS], "chosen": [BLUE], "rejected": [GREEN]},
    {"prompt": "The sky is", "chosen": " blue", "rejected": " black"},
    {"prompt": "Sky?", "chosen": [ASKS, BLUE], "rejected": [ASKS, GREEN]},
]
OTHERS = [
    {"text": "Blue"},
    {"messages": [ASKS, BLUE]},
    {"prompt": [ASKS], "completion": [BLUE], "label": True},
    {"conversations": SHARED, "id": 1},
    {"conversations": [ASKS, BLUE]},
    {"prompt": SHARED[:1], "completion": SHARED[1:]},
]
PAIRED = Dataset.from_dict({"prompt": list("pqr"), "chosen": list("abc"), "rejected": list("xyz"), "id": [1, 2, 3]})


def both(name, *arguments, within=lambda library: library, **options):
    return [getattr(within(each), name)(*copy.deepcopy(arguments), **options) for each in (burnish, trl)]


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("is_conversational", PAIRS[:-1] + OTHERS),  # of columns that disagree, TRL asks any one
        ("is_conversational_from_value", PAIRS + OTHERS),
        ("maybe_convert_to_chatml", PAIRS + OTHERS),
        ("maybe_extract_prompt", PAIRS + OTHERS),
        ("extract_prompt", PAIRS),
    ],
)
def test_rows_are_trls(name, rows):
    for row in rows:
        ours, theirs = both(name, row)
        assert ours == theirs, row


@pytest.mark.parametrize(("name", "row"), [("maybe_convert_to_chatml", OTHERS[3]), ("maybe_extract_prompt", PAIRS[-1])])
def test_a_map_gives_trls_columns(name, row):
    ours, theirs = (Dataset.from_list([row]).map(getattr(library, name))[0] for library in (burnish, trl))
    assert ours == theirs != row


def test_a_shared_start_is_never_made_up():
    """TRL takes all but the last character for the prompt, if the sides differ at once and end with a space."""
    assert burnish.extract_prompt({"chosen": "yes ", "rejected": "no "})["prompt"] == ""


@pytest.mark.parametrize(
    ("messages", "images"),
    [
        ([{"role": "system", "content": "Look."}, ASKS, BLUE, ASKS], ["first", "second"]),
        ([ASKS, {"role": "assistant", "content": None, "tool_calls": []}, {"role": "tool", "content": "4"}], None),
        ([{"role": "user", "content": [{"type": "image", "image": "own"}, {"type": "image"}]}, BLUE], ["given"]),
    ],
)
def test_multimodal_messages_are_trls(messages, images):
    before = copy.deepcopy(messages)
    assert burnish.prepare_multimodal_messages(messages, images) == trl.prepare_multimodal_messages(before, images)
    assert messages == before


@pytest.mark.parametrize("name", ["unpair_preference_dataset", "maybe_unpair_preference_dataset"])
def test_unpaired_rows_are_trls(name):
    ours, theirs = both(name, DatasetDict(train=PAIRED, test=PAIRED.select([2])))
    assert type(ours) is DatasetDict and len(ours["train"]) == 6
    assert [split[:] for split in ours.values()] == [split[:] for split in theirs.values()]
    stream = IterableDataset.from_generator(lambda: iter(PAIRED))
    assert list(getattr(burnish, name)(stream)) == list(theirs["train"])
    assert burnish.maybe_unpair_preference_dataset(ours["train"]) is ours["train"]


def tokenized(num_rows, shortest=0):
    draw = random.Random(0)
    ids = [[draw.randrange(3, 100) for _ in range(draw.randrange(shortest, 24))] for _ in range(num_rows)]
    return Dataset.from_dict({"input_ids": ids, "labels": [[t if t % 4 else -100 for t in row] for row in ids]})


@pytest.mark.parametrize("strategy", ["bfd", "bfd_split", "wrapped"])
def test_packs_are_trls(strategy, caplog):
    rows = tokenized(300).shuffle(0)
    ours, theirs = both("pack_dataset", DatasetDict(train=rows), 16, strategy, {"batch_size": 128})
    assert ours["train"][:] == theirs["train"][:] and ours["train"].features == theirs["train"].features
    assert list(burnish.pack_dataset(rows.to_iterable_dataset(), 16, strategy, {"batch_size": 128})) == list(
        theirs["train"]
    )
    assert ("cuts rows that are longer than 16" in caplog.text) is (strategy == "bfd")
    for source in (rows, rows.to_iterable_dataset()):
        assert torch.is_tensor(next(iter(burnish.pack_dataset(source.with_format("torch"), 16, strategy)))["labels"])


@pytest.mark.parametrize("strategy", ["bfd", "bfd_split", "wrapped"])
def test_packs_make_trls_update(strategy, tmp_path):
    rows, whole = tokenized(6, shortest=5), {"max_steps": 1, "per_device_train_batch_size": 8}
    ours, theirs = both("pack_dataset", rows, 14, strategy)
    (update, _), (plain, _) = (paired.run(burnish, "SFT", each, whole, tmp_path) for each in (ours, rows))
    expected, _ = paired.run(trl, "SFT", theirs, whole, tmp_path)
    assert distance(update, expected) < 1e-4 < 1e-2 < distance(plain, expected)


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda: burnish.extract_prompt({"chosen": "a", "rejected": [BLUE]}), "both strings"),
        (lambda: burnish.prepare_multimodal_messages([BLUE], ["image"]), "places for 0 images, not 1"),
        (lambda: burnish.unpair_preference_dataset(PAIRED.remove_columns("chosen")), "with `chosen` and"),
        (
            lambda: burnish.unpair_preference_dataset(PAIRED.rename_column("id", "label")),
            "overwrite the column `label`",
        ),
        (lambda: burnish.unpair_preference_dataset(PAIRS), "Dataset.from_list"),
        (lambda: burnish.pack_dataset(tokenized(2), 8, "ffd"), "bfd, bfd_split, wrapped"),
        (lambda: burnish.pack_dataset(tokenized(2), 0), "seq_length=0"),
        (lambda: burnish.pack_dataset(tokenized(2).add_column("text", ["a", "b"]), 8), "the column `text`"),
        (lambda: burnish.pack_dataset(tokenized(2).add_column("tags", [[1], [2]]), 8), "the column `tags`"),
        (lambda: burnish.trainer.utils.pad([torch.ones(1)], padding_side="both"), '"left" or "right"'),
    ],
)
def test_bad_input_is_named(call, said):
    with pytest.raises(InputError, match=said):
        call()


def test_tensors_are_trls():
    torch.manual_seed(0)
    logits, ids, grids = torch.randn(2, 5, 9), torch.randint(9, (2, 5, 3)), [torch.randn(3, 2), torch.randn(1, 4)]
    for name, *arguments in [
        ("pad", [ids[0, 0], ids[0, :, 0]], -100),
        ("pad", grids, 0, "left", 4),
        ("selective_log_softmax", logits, ids[..., 0]),
        ("selective_log_softmax", logits, ids, 0.7),
        ("selective_log_softmax", logits[0], ids[0, :, 0]),
        ("selective_log_softmax", logits, ids[..., 0], 1.0, ids[..., 1] % 2),
        ("entropy_from_logits", logits, 3),
    ]:
        torch.testing.assert_close(*both(name, *arguments, within=lambda library: library.trainer.utils))
