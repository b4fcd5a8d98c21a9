"""`burnish inspect`, on a model folder that has no weights."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import transformers
from tiny import INST, tiny_model

import burnish
from burnish.cli import main
from burnish.cli.commands import METHODS

CHAT = [
    {"role": role, "content": content}
    for role, content in [("user", "2+2?"), ("assistant", "4"), ("user", "3+3?"), ("assistant", "6")]
]
PAIR = {"prompt": CHAT[:1], "chosen": CHAT[1:2], "rejected": CHAT[3:]}
QUESTION = {"question": "2+2?", "answer": "4"}


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(INST)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tokenizer):
    folder = tmp_path_factory.mktemp("weightless")
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def words(folder, tokenizer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("burnish.chat.loading.load_processing_class", lambda *args, **kwargs: tokenizer)  # for speed

    def write(rows, flags=""):
        Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return shlex.split(f"inspect --model_name_or_path {folder} --dataset_name rows.jsonl {flags}")

    return write


@pytest.fixture
def inspect(words, capsys):
    def run(rows, flags="", status=0):
        assert main(words(rows, flags)) == status
        out = capsys.readouterr()
        return [json.loads(line) for line in out.out.splitlines()] if "--json" in flags and not status else out

    return run


@pytest.mark.parametrize(
    ("row", "flags", "trained"),
    [
        ({"messages": CHAT}, "--assistant_only_loss", ["4<|im_end|>6<|im_end|>"]),
        ({"body": "a b"}, "--dataset_text_field body", [" b<|im_end|>"]),
        (PAIR, "", ["4<|im_end|>", "6<|im_end|>"]),
        (PAIR, "--beta 0.2 --use_peft --assistant_only_loss", ["4<|im_end|>", "6<|im_end|>"]),
        (PAIR, "--method kto", ["4<|im_end|>", "6<|im_end|>"]),
        ({"messages": CHAT, "label": False}, "", ["6<|im_end|>"]),
        (QUESTION, "--learning_rate 1e-3", ["4<|im_end|>"]),
        (QUESTION, "--method grpo", [""]),
        (QUESTION, "--reward_funcs never_imported.py:f --num_generations 4", [""]),
        ({"prompt": "2+2="}, "", [""]),
    ],
)
def test_the_method_comes_from_the_flag_or_else_the_layout_and_flags(inspect, tokenizer, row, flags, trained):
    lines = inspect([row], f"--json {flags}")
    assert all(list(line) == ["row", "tokens", "trained"] for line in lines)
    targets = [[t for t, on in zip(line["tokens"], line["trained"], strict=True) if on] for line in lines]
    assert list(map(tokenizer.decode, targets)) == trained


@pytest.mark.parametrize("method", METHODS)
def test_every_method_can_be_inspected(inspect, tokenizer, method):
    by_method = dict.fromkeys(["dpo", "orpo", "cpo", "reward", "kto"], PAIR)
    by_method |= {"sft": QUESTION, "gkd": {"messages": CHAT}}
    row = by_method.get(method, {"prompt": CHAT[:1], "privileged_context": "It is 4."})
    lines = inspect([row], f"--json --method {method}")
    assert len(lines) == (2 if row is PAIR or method == "sdft" else 1)  # SDFT also shows the teacher's prompt
    assert all("2+2?" in tokenizer.decode(line["tokens"]) for line in lines)


@pytest.mark.parametrize(
    ("row", "flags", "method"),
    [
        (PAIR, "", "DPO"),
        (QUESTION, "", "SFT"),
        ({"prompt": "2+2="}, "--temperature 0.5", "GRPO"),
        (PAIR, "--center_rewards_coefficient 0.1", "REWARD"),
    ],
)
def test_a_less_common_method_is_chosen_only_for_a_flag_of_its_own(inspect, caplog, row, flags, method):
    inspect([row], f"--json {flags}")
    assert f"shown as {method} takes them" in caplog.text


def test_a_streamed_file_is_read_no_further_than_the_run_needs(inspect):
    rows, flags = [{"text": "a b"}] * 3 + [{"text": 3}], "--max_steps 1 --per_device_train_batch_size 2 --json"
    assert [line["row"] for line in inspect(rows, f"{flags} --dataset_streaming")] == [0, 1]
    assert "line 4 of rows.jsonl" in inspect(rows, flags, status=2).err


def test_a_flag_of_another_method_is_not_ignored_in_silence(inspect, caplog):
    inspect([PAIR], "--json --assistant_only_loss")
    assert "DPO has no --assistant_only_loss" in caplog.text


def test_the_lines_are_what_the_trainer_gives_the_learner(inspect, tokenizer, monkeypatch):
    rows = [{"messages": [{"role": "user", "content": "a " * count}, *CHAT[1:]]} for count in (1, 60, 9)]
    Path("run.yaml").write_text("assistant_only_loss: true\nmax_length: 50")
    lines = inspect(rows, "--config run.yaml --json")
    assert [line["row"] for line in lines] == [0, 2]
    assert inspect(rows, "--config run.yaml --json --rows 2") == lines[1:]

    options = {"train_sampling_strategy": "sequential", "max_steps": 1, "save_strategy": "no", "use_cpu": True}
    config = burnish.SFTConfig("out", assistant_only_loss=True, max_length=50, **options)
    trainer = burnish.SFTTrainer(tiny_model(vocab_size=len(tokenizer)), config, None, rows, None, tokenizer)
    given, step = [], trainer.learner.forward_backward
    monkeypatch.setattr(
        trainer.learner, "forward_backward", lambda units, loss: given.extend(units) or step(units, loss)
    )
    trainer.train()
    assert [(s.tokens.tolist(), s.trained.tolist()) for [s] in given] == [(x["tokens"], x["trained"]) for x in lines]


def test_spans_are_legible_without_colour(inspect):
    out, _ = inspect([{"messages": [{"role": "system", "content": "Add."}, *CHAT]}], "--assistant_only_loss")
    assert out.startswith("Kept 1 of 1 rows")
    assert out.splitlines()[-14:] == [
        "line 1 of rows.jsonl: 38 tokens, 4 trained",
        r" prompt | <|im_start|>system\n",
        r" prompt | Add.<|im_end|>\n",
        r" prompt | <|im_start|>user\n",
        r" prompt | 2+2?<|im_end|>\n",
        r" prompt | <|im_start|>assistant\n",
        "trained | 4",
        "   stop | <|im_end|>",
        r" bridge | \n",
        r" bridge | <|im_start|>user\n",
        r" bridge | 3+3?<|im_end|>\n",
        r" bridge | <|im_start|>assistant\n",
        "trained | 6",
        "   stop | <|im_end|>",
    ]


def test_the_user_s_text_stays_text_in_colour(inspect, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    out, _ = inspect([{"prompt": "a", "completion": " [/red] :smile: \x1b]0;title\x07 \u202e\r"}])
    assert "\x1b[32m" in out
    assert r"[/red] :smile: \x1b]0;title\x07 \u202e\r" in out


def test_long_spans_are_shortened_unless_the_row_is_asked_for(inspect):
    rows = [{"text": "word " * 200 + "middle " + "word " * 200}]
    assert "middle" not in inspect(rows).out
    assert "middle" in inspect(rows, "--rows 0").out


def test_sides_and_labels_are_named(inspect):
    assert "rows.jsonl, rejected: " in inspect([PAIR]).out
    assert "rows.jsonl, label 0: " in inspect([{"messages": CHAT, "label": False}]).out


@pytest.mark.parametrize(
    ("rows", "flags", "said"),
    [
        ([{"foo": 1}], "", "foo"),
        ([{"text": "a"}, {"text": 3}], "", "line 2 of rows.jsonl"),
        ([QUESTION], "--learning_rte 1", "Did you mean --learning_rate?"),
        ([QUESTION], "--lora_r 4", "without --use_peft"),
        ([QUESTION], "--fp16 --bf16", "bf16 and fp16 are both True"),
        ([QUESTION], "--method stf", "Did you mean sft?"),
        ([PAIR], "--method dpo --assistant_only_loss", "Unknown option --assistant_only_loss"),
        ([QUESTION], "--rows 1", "from 0 to 0"),
        ([{"text": ""}, {"text": "a b"}], "--rows 0", "which was dropped"),
    ],
)
def test_a_fault_is_one_line_and_nothing_on_stdout(inspect, rows, flags, said):
    out, err = inspect(rows, f"--json {flags}", status=2)
    assert (out, err.count("\n")) == ("", 1)
    assert said in err


def test_a_closed_pipe_is_quiet_and_nothing_for_weights_is_imported(words):
    code = (
        "import sys; from burnish.cli import main; status = main()\n"
        "assert not {'burnish.model', 'burnish.learner'} & sys.modules.keys(); sys.exit(status)"
    )
    command = [sys.executable, "-c", code, *words([{"text": "a " * 500}] * 200, "--json")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert json.loads(process.stdout.readline())["row"] == 0
        process.stdout.close()
        err = process.stderr.read()
    assert process.returncode == 0, err
    assert "burnish: Kept 200 of 200 rows" in err
    assert "Error" not in err


def test_help_names_its_own_flags(capsys):
    assert main(["inspect", "--help"]) == 0
    assert "  --json  " in capsys.readouterr().out
