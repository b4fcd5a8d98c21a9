"""Flags and config files, up to the point where a trainer is built. No test here has weights to load."""

import dataclasses
import os
import shlex
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import trl

import burnish
from burnish.cli import main
from burnish.cli.arguments import ModelConfig, ScriptArguments
from burnish.cli.commands import METHODS
from burnish.cli.parser import fill, read_command_line

SFT = "sft --model_name_or_path some/model --dataset_name rows.jsonl "
GRPO = "grpo --model_name_or_path some/model --dataset_name rows.jsonl "


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("rows.jsonl").write_text('{"question": "1+1?", "answer": "2"}\n')


@pytest.fixture
def built(monkeypatch):
    """Run a command line, and return the arguments that its trainer was built with."""
    given = SimpleNamespace()

    def trainer(**arguments):
        vars(given).update(arguments)
        methods = dict.fromkeys(("describe_model", "train", "save_model", "end"), lambda *_, **__: None)
        return SimpleNamespace(model=None, **methods)

    def run(line):
        assert main(shlex.split(line)) == 0
        return given

    for name in ("SFTTrainer", "GRPOTrainer", "PPOTrainer", "OnlineDPOTrainer"):
        monkeypatch.setitem(vars(burnish), name, trainer)
    return run


@pytest.fixture
def refusal(capsys):
    def run(line):
        assert main(shlex.split(line)) == 2
        out, err = capsys.readouterr()
        assert (out, err.count("\n")) == ("", 1)
        assert len(err) < 500
        return err

    return run


@pytest.mark.parametrize(("ours", "theirs"), [(ScriptArguments, trl.ScriptArguments), (ModelConfig, trl.ModelConfig)])
def test_every_trl_flag_exists_with_its_default(ours, theirs):
    defaults = {field.name: field.default for field in dataclasses.fields(ours)}
    differing = {field.name for field in dataclasses.fields(theirs) if defaults[field.name] != field.default}
    assert differing <= {"dtype"}


@pytest.mark.parametrize(
    "line",
    [
        "--learning_rate 1e-4 --max_steps=3 --num-train-epochs 2 --warmup_steps 0.1 --logging_steps 5",
        "--bf16 False --use_cpu --assistant_only_loss yes --no_dataloader_pin_memory --completion_only_loss false",
        "--report_to none --save_strategy no --optim sgd --lr_scheduler_type cosine --max_steps -1 --seed 1 --seed 2",
        """--model_init_kwargs '{"subfolder": "a"}' --run_name 007 --eos_token '<|im_end|>' --max_length 64""",
    ],
)
def test_flags_mean_what_they_mean_to_trl(line):
    words = shlex.split(f"--use_cpu --bf16 false {line}")
    (theirs,) = trl.TrlParser(trl.SFTConfig).parse_args_into_dataclasses(words)
    (ours,) = fill([burnish.SFTConfig], read_command_line(words)[0])
    for name in {setting.name.removeprefix("no_") for setting in read_command_line(words)[0]}:
        assert getattr(ours, name) == getattr(theirs, name), name


def test_a_config_file_is_typed_like_flags_which_override_it(built, monkeypatch):
    monkeypatch.setenv("BURNISH_PROBE", "unset")
    Path("run.yaml").write_text(
        "model_name_or_path: some/model\ndataset_name: rows.jsonl\nlearning_rate: 1e-5\nmax_steps: 5\n"
        "save_strategy: no\nbf16: no\nmax_length: null\noutput_dir: 2024\nreport_to: []\nassistant_only_loss: true\n"
        "lr_scheduler_kwargs:\n  min_lr: 1e-7\nenv:\n  BURNISH_PROBE: 7\n"
    )
    args = built("sft --max_steps 9 --config run.yaml --assistant_only_loss false").args
    assert (args.learning_rate, args.max_steps, args.save_strategy, args.bf16) == (1e-5, 9, "no", False)
    assert (args.max_length, args.output_dir, args.assistant_only_loss) == (None, "2024", False)
    assert (args.lr_scheduler_kwargs, args.report_to) == ({"min_lr": 1e-7}, [])
    assert os.environ["BURNISH_PROBE"] == "7"


def test_model_flags_reach_the_trainer(built):
    given = built(SFT + """--model_revision v2 --dtype bfloat16 --model_init_kwargs '{"subfolder": "a"}'""")
    assert given.args.model_init_kwargs == {"subfolder": "a", "revision": "v2", "dtype": "bfloat16"}
    assert (given.model, given.peft_config, given.train_dataset[0]["answer"]) == ("some/model", None, "2")


@pytest.mark.parametrize(
    ("targets", "expected"),
    [("q_proj", {"q_proj"}), ("q_proj v_proj", {"q_proj", "v_proj"}), ("all-linear", "all-linear"), (".*q", ".*q")],
)
def test_lora_flags_make_a_peft_config(built, targets, expected):
    config = built(SFT + f"--use_peft --lora_r 4 --use_rslora --lora_target_modules {targets}").peft_config
    assert (config.r, config.lora_alpha, config.lora_dropout, config.use_rslora) == (4, 32, 0.05, True)
    assert config.target_modules == expected


def test_quantization_flags_reach_the_loader_and_the_logs(built):
    args = built(SFT + "--use_peft --load_in_4bit --bnb_4bit_quant_type fp4").args
    assert args.model_init_kwargs["quantization_config"].bnb_4bit_quant_type == "fp4"
    assert '"fp4"' in args.to_json_string()


def test_a_config_files_mixture_replaces_the_dataset(built, caplog, monkeypatch, tmp_path):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    Path("more.csv").write_text("question,answer\n2+2?,four\n")
    Path("run.yaml").write_text("datasets:\n- path: more.csv\n- path: rows.jsonl\n")
    assert [row["answer"] for row in built(SFT + "--config run.yaml").train_dataset] == ["four", "2"]
    assert "dataset_name had no effect" in caplog.text


def test_rewards_come_from_stock_files_and_modules(built):
    Path("judges").mkdir()
    Path("judges/neighbour_of_judge.py").write_text("SCORE = 3")
    # Named like a module of the standard library, which it must neither replace nor be mistaken for.
    Path("judges/json.py").write_text("from neighbour_of_judge import SCORE\ndef a(): return SCORE\ndef b(): ...")
    Path("my_judge.py").write_text("def c(): return 5")
    specs = "accuracy_reward judges/json.py:a judges/json.py:b my_judge.c my_judge:c my_judge.py:c"
    given = built(GRPO + f"--reward_funcs {specs} --reward_weights 1 -0.5 1 1 1 1")
    stock, a, b, *same = given.reward_funcs
    assert (stock.__module__, stock.__name__, a(), same[0]()) == ("burnish.rewards", "accuracy_reward", 3, 5)
    assert a.__globals__ is b.__globals__
    assert len(set(same)) == 1
    assert hasattr(sys.modules["json"], "loads")
    assert given.args.reward_weights[:2] == [1.0, -0.5]


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("stf", "Did you mean sft?"),
        ("sft run.yaml", "'run.yaml' follows no flag"),
        ("sft --dataset_name rows.jsonl", "--model_name_or_path is missing"),
        ("sft --model_name_or_path some/model", "--dataset_name is missing"),
        ("sft --model some/model", "Did you mean --model_name_or_path?"),
        (SFT + "--learning_rte 1e-5", "Unknown option --learning_rte. Did you mean --learning_rate?"),
        (SFT + "--lr 1e-5", "Did you mean --learning_rate?"),
        (SFT + "--max_seq_length 9", "Unknown option --max_seq_length. Use --max_length."),
        (SFT + "--learning_rate fast", "--learning_rate takes a number, not 'fast'"),
        (SFT + "--learning_rate nan", "--learning_rate takes a number"),
        (SFT + "--learning_rate", "--learning_rate needs a value"),
        (SFT + "--max_steps 1.5", "--max_steps takes a whole number"),
        (SFT + "--max_steps 1 2", "--max_steps takes a whole number"),
        (SFT + "--bf16 maybe", "--bf16 takes true or false"),
        (SFT + "--dtype bf16", "one of auto, bfloat16, float16, float32"),
        (SFT + "--lr_scheduler_type cosin", "Did you mean cosine?"),
        (SFT + "--model_init_kwargs {broken", "--model_init_kwargs takes a JSON object"),
        (SFT + "--model_init_kwargs [1]", "must be a dict"),
        (SFT + "--deepspeed absent.json", "Cannot read deepspeed"),
        (SFT + "--lora_r 4", "--lora_r has no effect without --use_peft"),
        (SFT + "--lora_r 16", "--lora_r has no effect without --use_peft"),
        (SFT + "--use_peft --lora_r 0", "lora_r=0 is not valid"),
        (SFT + "--use_peft --lora_target_modules (q", "nor a regular expression"),
        (SFT + "--load_in_4bit --load_in_8bit", "Keep one"),
        (SFT + "--bnb_4bit_quant_storage bf16", "takes one of uint8"),
        (SFT + "--streaming", "applies only to datasets"),
        (SFT + "--hub_strategy often", "hub_strategy"),
        (SFT + "--output_dir rows.jsonl/out", "Cannot write to output_dir rows.jsonl/out"),
        (SFT + "--dataset_name absent.jsonl", "absent.jsonl"),
        (SFT + "--config absent.yaml", "Cannot read --config absent.yaml"),
        (GRPO, "--reward_funcs is missing"),
        (GRPO + "--reward_funcs accuracy", "Did you mean accuracy_reward?"),
        (GRPO + "--reward_funcs absent.py:f", "there is no file"),
        (GRPO + "--reward_funcs absent.py", "Write absent.py:function"),
        (GRPO + "--reward_funcs absent_package.judge.f", "there is no module absent_package"),
    ],
)
def test_a_bad_command_line_gets_one_line(refusal, line, said):
    assert said in refusal(line)


@pytest.mark.parametrize("method", ["ppo", "online_dpo"])
def test_the_configs_own_reward_model_is_enough(built, refusal, method):
    line = GRPO.replace("grpo", method)
    assert "--reward_funcs is missing" in refusal(line)
    given = built(line + "--reward_model_path judge")
    assert given.args.reward_model_path == "judge" and not hasattr(given, "reward_funcs")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (b"seed: 1\nlearning_rte: 1e-5", "learning_rte (line 2 of run.yaml). Did you mean learning_rate?"),
        (b"max_steps: many", "max_steps (line 1 of run.yaml) takes a whole number, not 'many'"),
        (b"max_steps: true", "takes a whole number"),
        (b"learning_rate:", "takes a number"),
        (b"seed: 1\nseed: 2", "sets seed on both line 1 and line 2"),
        (b"seed: 1\nhub_token: SECRET: x", "Line 2 of run.yaml is not valid YAML"),
        (b"seed: {token: SECRET}", "takes a whole number"),
        (b"model_init_kwargs: {a: !!python/name:os.getcwd }", "not valid YAML"),
        (b"model_init_kwargs: {a: !!timestamp 2024-13-45}", "run.yaml"),
        (b"- seed", "is not a mapping"),
        (b"\x80\x81", "not a YAML file"),
        (b"env: KEY=SECRET", "takes environment variables"),
        (b"datasets:\n  - name: a", "Entry 1 of datasets needs a path"),
    ],
)
def test_a_bad_config_file_gets_one_line_without_secrets(refusal, text, said):
    Path("run.yaml").write_bytes(text)
    message = refusal(SFT + "--config run.yaml")
    assert said in message
    assert "SECRET" not in message


@pytest.mark.parametrize(
    ("name", "code", "said"),
    [
        ("misnamed", "def scores(): ...", "has no function 'score'. Did you mean scores?"),
        ("unparsable", "\ndef score(:", "unparsable.py, line 2)"),
        ("needy", "\n\nimport absent_package", "needy.py, line 3)"),
    ],
)
def test_a_bad_reward_file_gets_one_line(refusal, name, code, said):
    Path(f"{name}.py").write_text(code)
    assert said in refusal(GRPO + f"--reward_funcs {name}.py:score")


def test_ctrl_c_exits_quietly(capsys):
    Path("interrupted.py").write_text("raise KeyboardInterrupt")
    assert main(shlex.split(GRPO + "--reward_funcs interrupted.py:score")) == 130
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("name", METHODS)
def test_help_leads_with_the_common_flags_and_leaves_out_refused_ones(name, capsys):
    assert main([name, "--help"]) == 0
    text = capsys.readouterr().out
    places = [text.index(flag) for flag in ("--model_name_or_path", "--learning_rate", "--lora_r", "--adam_beta1")]
    assert places == sorted(places)
    assert "--ignore_bias_buffers" not in text
    assert "--do_predict" not in text
    assert text.count("\n") < 100


def test_turning_lora_off_overrides_a_files_lora_options_with_a_warning(built, caplog):
    Path("run.yaml").write_text("use_peft: true\nlora_r: 4")
    assert built(SFT + "--config run.yaml --use_peft false").peft_config is None
    assert "lora_r had no effect" in caplog.text
