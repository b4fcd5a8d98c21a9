"""Env files, the launchers' flags, and how ranks fail together. check_launch.py runs the real commands."""

import multiprocessing
import os
import signal
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub.constants  # noqa: F401, as a script has by the time it parses its flags
import pytest
import torch
from ranks import free_port

from burnish import InputError, ScriptArguments, TrlParser
from burnish.cli import main
from burnish.cli.config_file import read_env_file
from burnish.cli.launching import LaunchArguments
from burnish.cli.parser import read_settings
from burnish.distributed.watchdog import if_another_rank_fails
from burnish.distributed.world import world
from burnish.launch.job import LOOPBACK, Job, Recovery, exit_status, passing_signals
from burnish.launch.ray_train import choose_workers
from burnish.training.checkpoint.marker import seal


@pytest.fixture(autouse=True)
def _own_folder_and_variables(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("PROBE", "OTHER", "HF_PROBE"):
        monkeypatch.setenv(name, "shell")


def test_an_env_file_is_read_as_people_save_it():
    lines = [
        "\ufeffA=1",
        "",
        "# note",
        "export B = 'two # words' # note",
        'C="x\\ny"',
        "D=",
        "E=a=$b${c}",
        "F=é # note",
    ]
    Path("a.env").write_bytes("\r\n".join(lines).encode())
    assert read_env_file("a.env") == {"A": "1", "B": "two # words", "C": "x\ny", "D": "", "E": "a=$b${c}", "F": "é"}


@pytest.mark.parametrize("line", ["hf_secret", "A='hf_secret", "A: hf_secret", "A=hf_secret\0", "RANK=hf_secret"])
def test_a_bad_line_is_named_and_not_quoted(line, capsys):
    Path("a.env").write_text(f"B=1\n\n\n{line}\n")
    assert main(["sft", "--env-file", "a.env"]) == 2
    message = capsys.readouterr().err
    assert message.startswith("burnish: error: Line 4 of a.env ")
    assert "hf_secret" not in message


def test_an_env_file_that_cannot_be_read_is_refused():
    Path("a.env").write_text("A=1", encoding="utf-16")
    with pytest.raises(InputError, match="Save it as UTF-8"):
        read_env_file("a.env")
    with pytest.raises(InputError, match=r"Cannot read --env_file b\.env: No such file"):
        read_env_file("b.env")


def test_an_env_file_overrides_a_configs_variables_and_the_shells():
    Path("a.env").write_text("PROBE=7")
    Path("run.yaml").write_text("env_file: a.env\nenv:\n  PROBE: 1\n  OTHER: 2\nseed: 3")
    assert [setting.name for setting in read_settings(["--config", "run.yaml"])] == ["seed"]
    assert (os.environ["PROBE"], os.environ["OTHER"]) == ("7", "2")


def test_a_script_takes_an_env_file_unless_it_has_an_option_of_that_name(caplog):
    @dataclass
    class Own:
        env_file: str = ""

    Path("a.env").write_text("PROBE=7\nHF_PROBE=8")
    assert TrlParser(Own).parse_args_and_config(["--env_file", "a.env"]) == (Own("a.env"),)
    assert os.environ["PROBE"] == "shell"
    TrlParser(ScriptArguments).parse_args_and_config(["--env_file", "a.env"])
    assert os.environ["PROBE"] == "7"
    assert "HF_PROBE came after huggingface_hub was imported" in caplog.text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--num_processes 0", "num_processes=0 is not valid: it must be a whole number, 1 or more"),
        ("--launcher slurm", "one of local, ray"),
        ("--ray_address auto", "no effect without --launcher ray"),
        ("--max_restarts 1", "no effect without --launcher ray"),
        ("--num_process 2", "Did you mean --num_processes?"),
    ],
)
def test_flags_that_cannot_launch_are_refused(flags, message, capsys):
    assert main(["sft", *flags.split()]) == 2
    assert message in capsys.readouterr().err


def test_nccl_stays_on_loopback_unless_the_user_names_an_interface_or_sends_weights(monkeypatch):
    def interfaces(flags):
        main(["grpo", "--num_processes", "2", *flags.split()])
        found = jobs.pop().environment((0, 2, 0, 2), LOOPBACK, 1)
        return found.get("NCCL_SOCKET_IFNAME"), found.get("GLOO_SOCKET_IFNAME")

    jobs = []
    monkeypatch.setattr("burnish.launch.local.run", lambda job, _: jobs.append(job) or 0)
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if not k.endswith("_SOCKET_IFNAME")})
    assert interfaces("") == ("lo", None)
    assert interfaces("--vllm_weight_transfer nccl") == (None, None)
    os.environ.update(NCCL_SOCKET_IFNAME="ib0", GLOO_SOCKET_IFNAME="eth1")
    assert interfaces("") == ("ib0", "eth1")
    assert Job((), {"NCCL_SOCKET_IFNAME": "ib1"}).environment((0, 2, 0, 2), LOOPBACK, 1)["NCCL_SOCKET_IFNAME"] == "ib1"


def test_a_cluster_that_has_no_gpu_yet_is_asked_for_some(caplog):
    assert choose_workers(None, 8, use_gpu=True, is_local=False) == (8, True)
    assert choose_workers(None, 8, use_gpu=False, is_local=False) == (1, False)
    assert choose_workers(2, 0, use_gpu=True, is_local=True) == (2, False)
    assert "--use_cpu" not in caplog.text
    assert choose_workers(16, 0, use_gpu=True, is_local=False) == (16, True)
    assert "waits until it has. Add --use_cpu" in caplog.text


@pytest.mark.parametrize(("handler", "expected"), [(signal.SIG_DFL, [signal.SIGHUP]), (signal.SIG_IGN, [])])
def test_a_launcher_counts_hangups_as_one_and_under_nohup_as_none(handler, expected):
    usual = signal.signal(signal.SIGHUP, handler)
    with passing_signals() as (received, take_over):
        take_over()
        assert signal.getsignal(signal.SIGHUP) != signal.SIG_DFL
        for _ in range(2):
            signal.raise_signal(signal.SIGHUP)
    assert signal.signal(signal.SIGHUP, usual) == handler
    assert received == expected


@pytest.mark.parametrize(
    ("statuses", "expected"),
    [([129, 129], 129), ([143, 143], 129), ([0, 0], 0), ([1, 1], 1), ([2, 129], 2), ([None, -9], 137)],
    ids=["saved", "saved under Ray", "finished", "the save failed", "refused", "killed while saving"],
)
def test_the_status_after_a_signal_says_how_the_ranks_ended(statuses, expected):
    assert exit_status(statuses, [signal.SIGHUP]) == expected


def test_windows_is_told_to_use_torchrun(monkeypatch):
    monkeypatch.setattr("burnish.cli.launching.os", SimpleNamespace(name="nt", environ={}))
    with pytest.raises(InputError, match="Start the ranks with torchrun"):
        LaunchArguments(num_processes=2).launch(["sft"], {}, recovery=None, use_gpu=False)


def test_a_restart_resumes_only_from_what_its_own_job_saved(tmp_path):
    def save(step, *, resumable=True):
        (folder := tmp_path / f"checkpoint-{step}").mkdir(exist_ok=True)
        (folder / "burnish_checkpoint.json").unlink(missing_ok=True)
        seal(folder, step, resumable=resumable)

    recovery = Recovery(tmp_path)
    assert recovery.words(recovery.before()) == []
    save(2)
    os.utime(tmp_path / "checkpoint-2" / "burnish_checkpoint.json", (0, 0))
    before = recovery.before()
    assert recovery.words(before) == []
    save(2)
    assert recovery.words(before) == ["--resume_from_checkpoint", str(tmp_path / "checkpoint-2")]
    save(4, resumable=False)
    assert recovery.words(before) == []


@pytest.mark.parametrize("culprit", [0, 1])
@pytest.mark.parametrize("others", ["busy", "waiting", "cut off"])
def test_an_error_on_one_rank_ends_every_rank_with_that_error(culprit, others):
    meeting = {"WORLD_SIZE": "3", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}

    def script(rank):
        os.environ.update(meeting, RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
        sys.stderr, sys.excepthook = Path(f"said-{rank}").open("w", buffering=1), sys.__excepthook__  # noqa: SIM115
        os.dup2(sys.stderr.fileno(), 2)
        try:
            with if_another_rank_fails(Path(f"acted-{rank}").touch):
                world().barrier()
                if rank == culprit:
                    raise ZeroDivisionError("no marks today")
                if others == "cut off":  # as gloo does when the culprit closes its connections on the way out
                    raise RuntimeError("Connection closed by peer")
                time.sleep(60) if others == "busy" else torch.distributed.all_reduce(torch.ones(1))
        except Exception:
            time.sleep(0.3 * (rank == culprit))
            sys.excepthook(*sys.exc_info())  # as Python does; multiprocessing does not
            os._exit(1)

    ranks = [multiprocessing.get_context("fork").Process(target=script, args=(rank,)) for rank in range(3)]
    for process in ranks:
        process.start()
    deadline = time.monotonic() + 20
    for process in ranks:
        process.join(max(deadline - time.monotonic(), 0))
        process.kill()
    assert [process.exitcode for process in ranks] == [1, 1, 1]
    for rank in range(3):
        said = Path(f"said-{rank}").read_text()
        assert "ZeroDivisionError: no marks today" in said
        assert "by peer" not in said
        assert Path(f"acted-{rank}").exists() == (rank != culprit and others != "cut off")
