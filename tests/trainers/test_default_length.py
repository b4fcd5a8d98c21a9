"""Unset, `max_length` is the model's own limit. Also what the trainers make of the pass over their rows."""

import base64
import gzip
import json
import re

import pytest
import transformers
from tiny import letter_tokenizer, tiny_model

import burnish
from burnish import InputError, SFTConfig
from burnish.cli import main
from burnish.configs.loading import context_length

LONG = "ab" * 600
PAIR = {"prompt": LONG, "chosen": "c", "rejected": "d"}
ROWS = {
    "SFT": {"prompt": LONG, "completion": "c"},
    "GKD": {"prompt": LONG, "completion": "c"},
    "DPO": PAIR,
    "Reward": PAIR,
    "KTO": PAIR,
    "OnlineDPO": {"prompt": LONG},
}


def reward(completions, **_):
    return [float(len(completion)) for completion in completions]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("model"), letter_tokenizer()
    tiny_model(vocab_size=len(tokenizer), max_position_embeddings=1300, eos_token_id=0).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def build(model, tmp_path):
    def build(method, rows, eval_rows=None, **options):
        args = getattr(burnish, f"{method}Config")(str(tmp_path), use_cpu=True, report_to="none", **options)
        more = {"GKD": {"teacher_model": model}, "OnlineDPO": {"reward_funcs": reward}}
        given = more.get("OnlineDPO" if method == "GRPO" else method, {})
        return getattr(burnish, f"{method}Trainer")(
            model, args=args, train_dataset=rows, eval_dataset=eval_rows, **given
        )

    return build


def lengths(trainer):
    return [[len(sequence.tokens) for sequence in unit] for unit in trainer._splits.train.examples]


@pytest.mark.parametrize("method", ROWS)
def test_no_default_cuts_a_row_that_fits(build, method):
    report = build(method, [ROWS[method]])._splits.train.examples.report
    assert not report.counts
    assert report.lengths["min"] == (1200 if method == "OnlineDPO" else 1202)


@pytest.mark.parametrize(("options", "length"), [({}, 1300), ({"max_length": None}, 1401), ({"max_length": 9}, 9)])
def test_a_longer_row_is_cut_to_the_model_unless_told_otherwise(build, options, length):
    assert lengths(build("SFT", [{"text": "a" * 1400}], **options)) == [[length]]


def test_inspect_has_the_same_limit(model, tmp_path, capsys):
    (file := tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": "a" * n}) + "\n" for n in (1200, 1400)))
    for flags, longest in ([], 1300), (["--max_length", "none"], 1401), (["--max_length", "1250"], 1250):
        main(["inspect", "--model_name_or_path", model, "--dataset_name", str(file), "--json", *flags])
        assert [len(json.loads(line)["tokens"]) for line in capsys.readouterr().out.splitlines()] == [1201, longest]


def test_packs_keep_their_size_and_a_longer_row_has_its_own(build):
    rows = [{"text": "a" * count} for count in (1199, 599, 499, 423)]
    assert lengths(build("SFT", rows, packing=True)) == [[1200], [600, 424], [500]]
    assert lengths(build("SFT", rows, packing=True, max_length=1100)) == [[1100], [600, 500], [424]]
    assert lengths(build("SFT", rows, packing=True, packing_strategy="wrapped")) == [[1024], [1024], [676]]


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 100, "rope_theta": 1e4}


@pytest.mark.parametrize(
    ("config", "length"),
    [
        (transformers.GPT2Config(n_positions=77), 77),
        (transformers.MambaConfig(), None),
        (transformers.Qwen2Config(max_position_embeddings=100, rope_parameters=YARN), 400),
        (transformers.LlavaConfig(text_config={"model_type": "llama", "max_position_embeddings": 55}), 55),
    ],
)
def test_the_limit_is_read_from_the_config_of_a_model_or_of_an_adapters_base(config, length, tmp_path):
    config.save_pretrained(base := tmp_path / "base")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(base)}))
    assert context_length(base, SFTConfig()) == context_length(tmp_path, SFTConfig()) == length


def test_the_limit_follows_a_model_object_and_model_init_kwargs(model):
    assert context_length(tiny_model(max_position_embeddings=33), SFTConfig()) == 33
    assert context_length(model, SFTConfig(model_init_kwargs={"max_position_embeddings": 44})) == 44


def test_transformers_parser_gives_a_number():
    [args] = transformers.HfArgumentParser(SFTConfig).parse_args_into_dataclasses(["--max_length", "512"])
    assert args.max_length == 512
    with pytest.raises(InputError, match="max_length='long' is not valid"):
        SFTConfig(max_length="long")


def test_a_resumed_run_keeps_the_limit_that_it_began_with(build, caplog):
    rows, options = [{"text": LONG}], {"max_steps": 2, "save_steps": 1}
    (first := build("SFT", rows, max_length=1024, **options)).train()
    (resumed := build("SFT", rows, **options)).train(f"{first.args.output_dir}/checkpoint-1")
    assert lengths(resumed) == [[1024]]
    assert all(
        ours.equal(theirs) for ours, theirs in zip(resumed.model.parameters(), first.model.parameters(), strict=True)
    )
    assert "goes back to this run's: 1024" in caplog.text
    assert "Changed since" not in caplog.text


def test_a_run_that_samples_drops_bad_rows_and_records_its_notices(build, tmp_path):
    rows = [{"prompt": ""}, {"prompt": "a"}, {"prompt": None}, {"prompt": "a"}]
    steps = {"max_steps": 1, "per_device_train_batch_size": 4, "num_generations": 2, "max_completion_length": 2}
    build("GRPO", rows, rows[1:2], drop_bad_rows=True, eval_strategy="steps", **steps).train()
    main(["report", str(tmp_path), "--output", str(page := tmp_path / "page.html")])
    [packed] = re.findall(r'id="runs">([^<]*)<', page.read_text(encoding="utf-8"))
    for line in ("2 dropped for a fault", "1 with the same tokens as an earlier row", "as a row that is trained on"):
        assert line in gzip.decompress(base64.b64decode(packed)).decode()


def test_inspect_reports_on_the_evaluation_rows_too(model, tmp_path, caplog, capsys):
    for name, texts in {"train": ["ab", "cd"], "held": ["ef", "cd"]}.items():
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    files = ["--dataset_name", str(tmp_path / "train.jsonl"), "--eval_dataset_name", str(tmp_path / "held.jsonl")]
    assert main(["inspect", "--model_name_or_path", model, "--json", *files]) == 0
    assert len(capsys.readouterr().out.splitlines()) == 2
    assert "1 with the same tokens as a row that is trained on: line 2 of held.jsonl" in caplog.text
