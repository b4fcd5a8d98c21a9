"""Scripts written for TRL, with the import name swapped, and the parser and helpers that they call."""

import dataclasses
import importlib.resources
import inspect
import json
import re
import runpy
import shlex
import sys
from pathlib import Path
from typing import Literal

import pytest
import torch
import transformers
import trl
from safetensors.torch import load_file
from tiny import save_tiny

import burnish
from burnish import DatasetMixtureConfig, InputError, ModelConfig, ScriptArguments, TrlParser, get_dataset

PROMPTS = [{"prompt": [{"role": "user", "content": f"{n}+{n}?"}]} for n in range(4)]


def answer(text):
    return [{"role": "assistant", "content": str(text)}]


ANSWERS = [row | {"completion": answer(n)} for n, row in enumerate(PROMPTS)]
PAIRS = [row | {"chosen": answer(2 * n), "rejected": answer("No.")} for n, row in enumerate(PROMPTS)]
LABELLED = [row | {"label": n % 2 == 0} for n, row in enumerate(ANSWERS)]
SAMPLING = "--num_generations 4 --max_completion_length 3 --reward_funcs think_format_reward script_judge.length"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("model"))


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)


def write(folder, rows):
    Path(folder).mkdir()
    Path(folder, "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture
def run_script(model, monkeypatch):
    def run(name, flags):
        source = (importlib.resources.files("trl") / "scripts" / f"{name}.py").read_text()
        Path("script.py").write_text(re.sub(r"\bfrom trl\b", "from burnish", source))
        common = "--output_dir out --max_steps 2 --learning_rate 1e-2 --per_device_train_batch_size 4 --use_cpu"
        monkeypatch.setattr(sys, "argv", shlex.split(f"script.py --model_name_or_path {model} {common} {flags}"))
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, "trl", None)  # so that an import that was not swapped fails
            runpy.run_path("script.py", run_name="__main__")

    return run


@pytest.mark.parametrize(
    ("name", "rows", "flags"),
    [
        ("sft", ANSWERS, ""),
        ("dpo", PAIRS, "--ignore_bias_buffers"),
        ("kto", LABELLED, ""),
        ("reward", PAIRS, ""),
        ("grpo", PROMPTS, SAMPLING),
        ("rloo", PROMPTS, SAMPLING),
    ],
)
def test_trls_own_script_trains_and_saves(run_script, model, capsys, name, rows, flags):
    write("data", rows)
    Path("script_judge.py").write_text("def length(completions, **_): return [len(str(c)) for c in completions]")
    run_script(name, f"--dataset_name data {flags}")
    assert "saved to out" in capsys.readouterr().out
    before, after = (load_file(Path(folder, "model.safetensors"))["model.norm.weight"] for folder in (model, "out"))
    assert not torch.equal(before, after)


def test_trls_script_takes_a_config_file_with_a_streamed_mixture_and_lora(run_script, caplog):
    write("a", ANSWERS[:1])
    write("b", ANSWERS[1:])
    Path("run.yaml").write_text("datasets:\n- path: a\n- path: b\nstreaming: true\nuse_peft: true\nlora_rr: 2")
    run_script("sft", "--config run.yaml")
    assert "Kept 4 of 4 rows" in caplog.text
    assert "lora_rr (line 6 of run.yaml). Did you mean lora_r? It had no effect." in caplog.text
    assert any(weight.any() for name, weight in load_file("out/adapter_model.safetensors").items() if "lora_B" in name)


@pytest.mark.parametrize("flags", ["--fp16 --bf16", "--do_predict"])
def test_what_a_script_could_ask_for_in_vain_is_refused_by_name(run_script, flags):
    with pytest.raises(InputError, match=flags.split()[0].strip("-")):
        run_script("sft", f"--dataset_name data {flags}")


@dataclasses.dataclass
class Mine:
    task: str
    size: Literal[1, 2] = 1
    home: Path | None = None
    tags: list[str] = dataclasses.field(default_factory=list)
    mode: str = dataclasses.field(default="a", metadata={"choices": ["a", "b"], "aliases": "--way", "help": "Which."})
    eager: bool = True


@pytest.mark.parametrize(
    "options",
    [
        {"return_remaining_strings": True},
        {"return_remaining_strings": True, "separate_remaining_strings": True},
    ],
)
def test_a_users_dataclass_and_the_leftovers_come_out_as_from_trl(options):
    Path("run.yaml").write_text("task: sums\nmode: a\nother: 3")
    words = shlex.split("--config run.yaml --size 2 --home /a --tags x y --way b --no_eager --odd 1 --odd-one=2")
    ours = TrlParser(Mine).parse_args_and_config(words, **options)
    assert ours == trl.TrlParser(Mine).parse_args_and_config(words, **options)
    assert ours[0] == Mine("sums", 2, Path("/a"), ["x", "y"], "b", False)


@pytest.mark.parametrize(
    ("line", "options", "said"),
    [
        ("", {}, "--task is missing"),
        ("--task a --mode c", {}, "--mode takes one of a, b, not 'c'"),
        ("--task a --size 3", {}, "--size takes one of 1, 2"),
        ("--task a --config run.yaml", {}, "Unknown option other"),
        ("--task a --tag x", {"fail_with_unknown_args": False}, "Did you mean --tags"),
    ],
)
def test_the_parser_names_a_fault(line, options, said):
    Path("run.yaml").write_text("other: 3")
    with pytest.raises(InputError, match=said):
        TrlParser(Mine).parse_args_and_config(line.split(), **options)


def test_defaults_can_be_replaced_and_flags_still_win():
    parser = TrlParser([Mine])
    assert parser.set_defaults_with_config(task="a", size=2, other=3) == ["--other", "3"]
    assert parser.parse_args_into_dataclasses(["--task", "b"]) == (Mine("b", 2),)


def test_a_scripts_help_lists_its_own_flags_and_the_served_ones(capsys):
    with pytest.raises(SystemExit, match="0"):
        TrlParser((Mine, burnish.SFTConfig, DatasetMixtureConfig), prog="mine.py").parse_args_and_config(["-h"])
    text = capsys.readouterr().out
    assert text.startswith("usage: mine.py")
    assert all(part in text for part in ("  --task\n", "Which. [a]", "--learning_rate", "--max_length", "--datasets"))
    assert "--do_predict" not in text


def test_hf_argument_parser_takes_the_classes_too():
    parser = transformers.HfArgumentParser((ScriptArguments, ModelConfig))
    parsed = parser.parse_args_into_dataclasses(["--dataset_name", "a", "--dtype", "bfloat16"])
    assert parsed == (ScriptArguments("a"), ModelConfig(dtype="bfloat16"))


@pytest.mark.parametrize("name", ["parse_args_and_config", "set_defaults_with_config"])
def test_the_parsers_signatures_are_trls(name):
    ours, theirs = (inspect.signature(getattr(cls, name)).parameters.values() for cls in (TrlParser, trl.TrlParser))
    assert [(p.name, p.default) for p in ours] == [(p.name, p.default) for p in theirs]


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"use_peft": True, "lora_r": 4, "lora_target_modules": ["q_proj", "v_proj"], "use_dora": True},
        {"use_peft": True, "lora_task_type": "SEQ_CLS", "load_in_8bit": True},
        {"load_in_4bit": True},
        {"load_in_4bit": True, "dtype": "bfloat16", "bnb_4bit_quant_type": "fp4", "use_bnb_nested_quant": True},
    ],
)
@pytest.mark.parametrize("name", ["get_peft_config", "get_quantization_config"])
def test_the_model_helpers_give_what_trls_do(name, flags):
    ours, theirs = (getattr(library, name)(library.ModelConfig(**flags)) for library in (burnish, trl))
    assert (ours and ours.to_dict()) == (theirs and theirs.to_dict())


@pytest.fixture
def parts():
    for name, count in (("a", 7), ("b", 20)):
        write(name, [{"text": f"{name} {row}", "number": row} for row in range(count)])


@pytest.mark.parametrize("fractions", [(None, None), (0.5, 0.5), (1, 3), (0.3, 0.33)])
def test_a_mixture_has_trls_rows(parts, fractions):
    listed = [{"path": path, "columns": ["text"], "fraction": f} for path, f in zip("ab", fractions, strict=True)]
    ours, theirs = (library.get_dataset(library.DatasetMixtureConfig(list(listed))) for library in (burnish, trl))
    assert ours["train"].to_list() == theirs["train"].to_list()


def test_a_mixture_takes_a_file_and_always_holds_out_the_same_rows(parts):
    mixture = DatasetMixtureConfig([burnish.DatasetConfig("a/train.jsonl"), {"path": "b"}], test_split_size=5.0)
    first, second = get_dataset(mixture), get_dataset(mixture)
    assert (len(first["train"]), len(first["test"])) == (22, 5)
    assert first["test"].to_list() == second["test"].to_list()


@pytest.mark.parametrize(
    ("listed", "options", "said"),
    [
        ([], {}, "datasets is empty"),
        (["a"], {}, "Entry 1 of datasets needs a path"),
        ([{"path": "a"}, {"path": "b", "columnss": ["text"]}], {}, "Entry 2 .* Did you mean columns"),
        ([{"path": "a", "fraction": 1}, {"path": "b"}], {}, "to each, or to none"),
        ([{"path": "a", "fraction": -1}], {}, "above 0"),
        ([{"path": "a", "fraction": 1}], {"streaming": True}, "do not stream"),
        ([{"path": "a", "columns": ["words"]}], {}, "columns of a.*words"),
        ([{"path": "./absent"}], {}, "no file or folder"),
        ([{"path": "a"}], {"test_split_size": 7}, "test_split_size=7"),
    ],
)
def test_a_bad_mixture_is_named(parts, listed, options, said):
    with pytest.raises(InputError, match=said):
        get_dataset(DatasetMixtureConfig(listed, **options))
