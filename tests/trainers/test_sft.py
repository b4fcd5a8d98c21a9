import itertools
import json

import numpy as np
import pytest
import trl
from datasets import Dataset, IterableDataset
from paired import assert_same, build, run
from tiny import letter_tokenizer, save_lettered

import burnish
from burnish import Chat, InputError, SFTConfig
from burnish.cli import main
from burnish.data import as_rows, encode_rows
from burnish.data.formats.packing import STRATEGIES, PackedFormat

LENGTHS = [2, 4, 11, 2, 1, 4, 7, 3, 3, 16, 1, 2, 5, 9]
TEXTS = [{"text": "the quick brown fox jumps over a dog"[row : row + length]} for row, length in enumerate(LENGTHS)]
ANSWERED = [{"prompt": "ABC"[: 1 + row % 3], "completion": text["text"]} for row, text in enumerate(TEXTS)]
TOKENIZED = [
    {
        "input_ids": [3 + row + i for i in range(2 + n)],
        "labels": [3 + row + i if i % 3 < 2 else -100 for i in range(2 + n)],
    }
    for row, n in enumerate(LENGTHS)
]
METRICS = ("entropy", "mean_token_accuracy", "num_tokens")
PACKING = {"packing": True, "max_length": 8}


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (ANSWERED, {"loss_type": "dft", "learning_rate": 1.0}),
        (TOKENIZED, {"dataset_kwargs": {"skip_prepare_dataset": True}, "max_length": 5}),
        (TEXTS, PACKING),
        (ANSWERED, PACKING | {"shuffle_dataset": True, "num_train_epochs": 2}),
        (TEXTS, PACKING | {"packing_strategy": "bfd_split"}),
        (ANSWERED, PACKING | {"packing_strategy": "bfd_split", "shuffle_dataset": True}),
        (TEXTS, PACKING | {"packing_strategy": "wrapped", "shuffle_dataset": True}),
        (ANSWERED, PACKING | {"packing_strategy": "wrapped"}),
        (TOKENIZED, PACKING | {"packing_strategy": "wrapped"}),
    ],
)
def test_steps_and_updates_are_trls(rows, options, tmp_path):
    padded = "packing" in options and options.get("packing_strategy") != "wrapped"  # TRL counts a pack's padding
    metrics = METRICS[:2] if padded else METRICS
    assert_same(*(run(library, "SFT", rows, options, tmp_path) for library in (burnish, trl)), metrics)


def test_one_step_over_bfd_packs_is_one_step_over_their_rows(tmp_path):
    options = {"max_length": 8, "per_device_train_batch_size": len(TEXTS)}
    assert_same(*(run(burnish, "SFT", ANSWERED, options | more, tmp_path) for more in ({}, PACKING)), METRICS)


def test_rows_that_were_packed_beforehand_keep_their_documents_apart(tmp_path):
    packed, options = trl.pack_dataset(Dataset.from_list(TOKENIZED), 20), {"per_device_train_batch_size": 99}
    assert len(packed) < len(TOKENIZED)
    assert_same(*(run(burnish, "SFT", rows, options, tmp_path) for rows in (packed, TOKENIZED)), METRICS)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_packs_are_trls_over_several_blocks_and_the_report_counts_them(strategy):
    lengths = np.random.default_rng(0).integers(2, 30, 2100)
    rows = [{"input_ids": [3 + row % 90] * int(length)} for row, length in enumerate(lengths)]
    format = PackedFormat(max_length=24, strategy=strategy, seed=7)
    packs = format.pack(encode_rows(as_rows(rows), Chat(letter_tokenizer()), format))
    units, report = list(packs), packs.report
    expected = trl.pack_dataset(Dataset.from_list(rows).shuffle(7), 24, strategy)["input_ids"]
    assert [[token for s in unit for token in s.tokens.tolist()] for unit in units] == list(expected)
    flat = [sequence for unit in units for sequence in unit]
    totals = len(flat), sum(len(s.tokens) for s in flat), sum(len(s.at) for s in flat)
    assert (report.num_sequences, report.num_tokens, report.num_trained) == totals
    if strategy != "wrapped":
        assert report.counts["cut" if strategy == "bfd" else "split"] == (lengths > 24).sum()


@pytest.mark.parametrize("strategy", ["bfd_split", "wrapped"])
def test_a_step_of_nothing_but_prompt_changes_nothing(strategy, tmp_path):
    options = PACKING | {"packing_strategy": strategy, "per_device_train_batch_size": 1}
    update, logs = run(burnish, "SFT", [{"prompt": "a long prompt", "completion": "A"}], options, tmp_path)
    assert sorted(entry["grad_norm"] > 0 for entry in logs) == [False, True]
    assert update.isfinite().all()


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_an_endless_stream_is_read_until_every_step_has_its_packs(strategy, tmp_path):
    stream = IterableDataset.from_generator(lambda: ({"text": f"{row % 10}"} for row in itertools.count()))
    _, logs = run(burnish, "SFT", stream, PACKING | {"packing_strategy": strategy, "max_steps": 3}, tmp_path)
    assert [entry["num_tokens"] for entry in logs] == [24, 48, 72]
    assert logs[-1]["epoch"] <= 1


@pytest.mark.parametrize(
    ("flags", "expected", "finding"),
    [
        (["bfd"], [(0, "ab$"), (1, "cdef")], "1 cut to 4 tokens: line 2"),
        (["bfd_split"], [(0, "ab$"), (1, "cdef"), (1, "gh$")], "1 split among"),
        (["wrapped"], [(0, "ab$c"), (1, "defg"), (1, "h$")], "1 split among"),
        (["wrapped", "--rows", "1"], [(0, "ab$c"), (1, "defg"), (1, "h$")], "Tokens: 10 in 3 sequences"),
        (["wrapped", "--rows", "0"], [(0, "ab$c")], "of which 7 "),
    ],
)
def test_inspect_shows_what_packing_trains(flags, expected, finding, tmp_path, capsys, caplog):
    (data := tmp_path / "rows.jsonl").write_text('{"text": "ab"}\n{"text": "cdefgh"}\n')
    words = ["--model_name_or_path", save_lettered(tmp_path / "model"), "--dataset_name", str(data), "--json"]
    assert main(["inspect", *words, "--packing", "--max_length", "4", "--packing_strategy", *flags]) == 0
    printed = capsys.readouterr()
    lines = list(map(json.loads, printed.out.splitlines()))
    assert [(x["row"], letter_tokenizer().decode(x["tokens"]).replace("<|im_end|>", "$")) for x in lines] == expected
    assert finding in printed.err + caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss_type": "focal"}, "'dft'"),
        ({"packing": True, "max_length": None}, "packing needs max_length"),
        ({"packing": True, "packing_strategy": "ffd"}, "bfd_split"),
        ({"packing": True, "packing_strategy": "wrapped", "truncation_mode": "keep_end"}, "cuts nothing"),
        ({"packing": True, "dataset_kwargs": {"skip_prepare_dataset": True}}, "Leave one out"),
        ({"dataset_kwargs": {"skip_prepare": True}}, "one key"),
    ],
)
def test_refused_options(options, message):
    with pytest.raises(InputError, match=message):
        SFTConfig(**options)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (TEXTS, "needs rows with `input_ids`"),
        ([{"input_ids": [3, 4, 5], "seq_lengths": [2, 2]}], "add up to the row's 3"),
    ],
)
def test_refused_rows(rows, message, tmp_path):
    with pytest.raises(InputError, match=message):
        build(burnish, "SFT", rows, {"dataset_kwargs": {"skip_prepare_dataset": True}}, tmp_path)


@pytest.mark.parametrize("option", [{"train_sampling_strategy": "group_by_length"}, {"auto_find_batch_size": True}])
def test_options_that_only_save_padding_or_memory_are_accepted_and_named(option, tmp_path, caplog):
    assert_same(*(run(burnish, "SFT", TEXTS, options, tmp_path) for options in (option, {})))
    assert caplog.text.count(next(iter(option))) == 1
