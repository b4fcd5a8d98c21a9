"""Pairs that already hold token ids. As in TRL, a reward model trains on them, and DPO and KTO read the text."""

import json

import pytest
import torch
import trl
from paired import assert_same, build, lettered, run
from plain import distance
from tiny import letter_tokenizer, save_lettered
from transformers import AutoModelForSequenceClassification

import burnish
from burnish.cli import main
from burnish.rollouts.reward_models import ENDS_WITH_EOS

TEXTS = [{"prompt": f"{n} is", "chosen": " odd", "rejected": " even", "margin": n / 2} for n in range(1, 9, 2)]
IDS = [{"chosen_ids": [9, *range(20, 22 + n)], "rejected_ids": [9, 40 + n, 30]} for n in range(4)]
BOTH = [text | ids for text, ids in zip(TEXTS, IDS, strict=True)]
LEGACY = [{name.replace("_ids", "_input_ids"): ids for name, ids in row.items()} for row in IDS]


def scorer():
    config = lettered().config
    config.num_labels = 1
    torch.manual_seed(0)
    return AutoModelForSequenceClassification.from_config(config)


def reward(library, rows, folder, **options):
    return run(library, "Reward", rows, options, folder, model=scorer())


@pytest.mark.filterwarnings("ignore:Detected legacy dataset columns")
@pytest.mark.parametrize(("rows", "options"), [(BOTH, {}), (LEGACY, {"max_length": 5})])
def test_a_reward_model_gets_trls_update(rows, options, tmp_path):
    ours, theirs = (reward(library, rows, tmp_path, **options) for library in (burnish, trl))
    assert_same(ours, theirs)
    assert distance(ours[0], theirs[0]) < 1e-4 < 0.1 < distance(reward(burnish, TEXTS, tmp_path)[0], theirs[0])


@pytest.mark.parametrize("method", ["DPO", "KTO"])
def test_other_methods_read_the_text(method, tmp_path):
    rows = BOTH if method == "DPO" else [{"prompt": "a", "completion": f" {n}", "label": n < 2} for n in range(4)]
    rows = [row | {"prompt_ids": [5, 6], "completion_ids": [7, 8]} for row in rows]
    options = {"per_device_train_batch_size": 4}
    assert_same(*(run(library, method, rows, options, tmp_path, ref_model=lettered(1)) for library in (burnish, trl)))
    with pytest.raises(burnish.InputError, match="is for `burnish reward`"):
        build(burnish, method, IDS, {}, tmp_path)


def test_padding_that_a_mask_hides_is_removed_and_inspect_shows_the_rest(tmp_path, capsys):
    row = {"chosen_ids": [2, 2, 8, 9], "attention_mask_chosen": [0, 0, 1, 1]}
    row |= {"rejected_ids": [8, 7, 6, 2], "rejected_attention_mask": [1, 1, 1, 0]}
    (data := tmp_path / "pairs.jsonl").write_text(json.dumps(row))
    main(["inspect", "--model_name_or_path", save_lettered(tmp_path / "model"), "--dataset_name", str(data), "--json"])
    assert [json.loads(line)["tokens"] for line in capsys.readouterr().out.splitlines()] == [[8, 9], [8, 7, 6]]


@pytest.mark.parametrize("ending", [[], [0], [0, 2]])
def test_the_saved_model_asks_for_an_eos_only_if_the_ids_had_one(ending, tmp_path):
    tokenizer = letter_tokenizer()
    tokenizer.pad_token = "¿"
    rows = [{name: ids + ending for name, ids in row.items()} for row in IDS]
    build(burnish, "Reward", rows, {}, tmp_path, model=scorer(), processing_class=tokenizer).save_model(tmp_path)
    for name in ("config.json", "tokenizer_config.json"):
        assert json.loads((tmp_path / name).read_text())[ENDS_WITH_EOS] is bool(ending)


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ({"chosen_ids": []}, "'chosen_ids' has no token"),
        ({"rejected_ids": [5, 999]}, "'rejected_ids' holds 999"),
        ({"chosen_ids": ["a"]}, "'chosen_ids' must be a flat list"),
        ({"attention_mask_chosen": [1]}, "has 1 entries and 'chosen_ids' has 3"),
    ],
)
def test_faulty_ids_are_refused(fault, said, tmp_path):
    with pytest.raises(burnish.InputError, match=said):
        build(burnish, "Reward", [IDS[0] | fault], {}, tmp_path, model=scorer())
