"""No data steers the terminal, and no lost reader changes how a command ends."""

import json
import logging
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest
from tiny import save_lettered

from burnish.cli import main
from burnish.runtime.logs import log
from burnish.runtime.records import read_record
from burnish.training.monitoring.progress import TrainingProgress

CLEAR, SPELT = "\x1b[2J", r"\x1b[2J"
BUFFERED = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_lettered(tmp_path_factory.mktemp("model"))


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def said(capsys, caplog):
    return "".join(capsys.readouterr()) + "".join(caplog.messages)


@pytest.mark.parametrize(
    "files",
    [
        {"train.jsonl": json.dumps({f"a{CLEAR}": 1})},
        {f"{CLEAR}.jsonl": json.dumps({"text": "a"})},
        {"rows.jsonl": json.dumps({"text": "a"}), f"{CLEAR}.txt": "b"},
    ],
    ids=["column", "file that is read", "another file"],
)
def test_inspect_spells_out_names(files, model, capsys, caplog):
    Path("data").mkdir()
    for name, text in files.items():
        Path("data", name).write_text(text)
    main(["inspect", "--model_name_or_path", model, "--dataset_name", "data"])
    text = said(capsys, caplog)
    assert (CLEAR in text, SPELT in text) == (False, True)


@pytest.mark.parametrize("words", [[CLEAR], ["eval", f"--{CLEAR}"], ["report", CLEAR], ["sft", "--config", CLEAR]])
def test_an_error_spells_out_what_was_typed(words, capsys, caplog):
    assert main(words) == 2
    text = said(capsys, caplog)
    assert (CLEAR in text, SPELT in text) == (False, True)


def test_a_metrics_name_stays_on_its_line(capsys):
    TrainingProgress(1, "loss", show_bar=False).show_log(1, {f"a{CLEAR}\r\n\x9b\u202e\udc80é": 1})
    assert capsys.readouterr().out.splitlines()[2:] == [rf"      a{SPELT}\r\n\x9b\u202e\udc80é=1"]


def test_the_applications_handlers_get_a_safe_traceback(caplog):
    log.error("Failed on %s", CLEAR, exc_info=ValueError(f"{CLEAR} at https://example.invalid/?k=abc"))
    [record] = caplog.records
    expected = f"Failed on {SPELT}\nValueError: {SPELT} at https://example.invalid/?<hidden>"
    assert logging.Formatter().format(record) == expected


def test_an_uncaught_error_is_spelt_out():
    code = "import burnish.runtime.terminal as t; t.guard_exit(); "
    code += "e = ValueError(chr(27) + '[2J'); e.add_note('Saved'); raise e"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stderr.splitlines()[-2:]) == (1, [f"ValueError: {SPELT}", "Saved"])


def without_reader(kind, words):
    """Run Python with its output on a pipe or a terminal whose other end is closed."""
    other, ours = os.pipe() if kind == "pipe" else pty.openpty()
    os.close(other)
    try:
        return subprocess.run([sys.executable, *words], stdout=ours, stderr=ours, env=BUFFERED)
    finally:
        os.close(ours)


@pytest.mark.parametrize("kind", ["pipe", "terminal"])
@pytest.mark.parametrize(("word", "status"), [("--help", 0), ("nonsense", 2)])
def test_the_status_is_the_commands_own(kind, word, status):
    assert without_reader(kind, ["-m", "burnish", word]).returncode == status


@pytest.mark.parametrize("kind", ["pipe", "terminal"])
def test_neither_rich_nor_the_users_printing_fails(kind):
    code = """
import sys, rich.console, burnish.runtime.terminal as terminal
terminal.guard_exit()
with terminal.forgiving():
    rich.console.Console(stderr=True).print("bar")
    print("noise" * 10_000)
print("left in the buffer")
sys.exit(7)
"""
    assert without_reader(kind, ["-c", code]).returncode == 7


def test_a_run_whose_reader_has_gone_finishes(model):
    Path("rows.jsonl").write_text(json.dumps({"prompt": "a"}))
    Path("noisy.py").write_text("def reward(completions):\n    print('noise', flush=True)\n    return [0.0, 1.0]")
    flags = f"""--model_name_or_path {model} --dataset_name rows.jsonl --reward_funcs noisy.py:reward --output_dir out
        --max_steps 2 --logging_steps 1 --log_completions --num_generations 2 --per_device_train_batch_size 2
        --max_completion_length 2 --no_bf16 --use_cpu"""
    assert without_reader("pipe", ["-m", "burnish", "grpo", *flags.split()]).returncode == 0
    assert (read_record("out").run["status"], Path("out/model.safetensors").exists()) == ("finished", True)


@pytest.mark.parametrize("is_full", [False, True])
def test_a_result_ends_quietly_at_a_closed_pipe_and_loudly_on_a_full_disk(is_full, model, monkeypatch, capsys):
    Path("rows.jsonl").write_text(json.dumps({"text": "a"}))
    if is_full and not Path("/dev/full").exists():
        pytest.skip("This system has no /dev/full.")
    other, ours = os.pipe()
    os.close(other)
    with os.fdopen(ours, "w") as pipe, Path("/dev/full" if is_full else os.devnull).open("w") as full:
        monkeypatch.setattr(sys, "stdout", full if is_full else pipe)
        status = main(["inspect", "--method", "sft", "--model_name_or_path", model, "--dataset_name", "rows.jsonl"])
    complaint = "burnish: error: Cannot write to stdout: No space left on device.\n"
    assert (status, capsys.readouterr().err) == ((1, complaint) if is_full else (0, ""))
