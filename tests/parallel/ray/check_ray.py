"""Real Ray clusters on this machine. The command itself keeps the ones that it makes on loopback."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import psutil
import pytest
from hub_stand_in import READ_TOKEN, Hub
from launched import (
    BIN,
    SECRET,
    assert_a_hangup_saves,
    assert_the_env_file_reached_both_ranks_and_nothing_else,
    command_line,
    holding,
    prepare,
    running,
    seen,
)

from burnish.training.checkpoint.marker import seal

RAY = ("--launcher", "ray", "--num_processes", "2")
CLUSTER = """
import pathlib, time
from burnish.launch.ray_train import local_cluster

with local_cluster(2):
    import ray
    pathlib.Path("address").write_text(ray.get_runtime_context().gcs_address)
    while not pathlib.Path("done").exists():
        time.sleep(0.2)
"""


class GatedHub(Hub):
    """It serves org/gated to those who have a token."""

    def __init__(self):
        super().__init__()
        self.create("org/gated")
        self.tokens = []

    def answer(self, method, path, body, token):
        self.tokens += [token] if "/resolve/" in path else []
        return super().answer(method, path, body, token)


@pytest.fixture
def hub():
    with GatedHub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        yield hub
        hub.shutdown()


@pytest.fixture
def scratch():
    """For Ray's own files, under a path short enough for its sockets."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def steps(folder):
    return [each["step"] for each in seen(folder, 0)]


def test_two_workers_train_and_recover_from_two_kills_beside_an_earlier_runs_checkpoint(tmp_path, scratch):
    command = [BIN / "burnish", *prepare(tmp_path), "--save_steps", "2"]
    (earlier := tmp_path / "out" / "checkpoint-2").mkdir(parents=True)
    seal(earlier, 2, resumable=True)
    (home := tmp_path / "home").mkdir()
    (tmp_path / "hold-2").touch()
    with running([*command, *RAY], tmp_path, HOME=str(home), TMPDIR=str(scratch)) as job:

        def ranks():
            return [p for p in job.started if command_line(p)[1:4] == ["-P", "-m", "burnish"]]

        job.until(ranks)
        assert earlier.exists()
        ranks()[0].kill()
        job.until_step(2)
        assert steps(tmp_path) == [0, 1, 2]
        assert job.listening() <= {"127.0.0.1", "::ffff:127.0.0.1"}
        assert list(scratch.rglob("raylet.out"))
        assert not holding(SECRET, scratch)
        psutil.Process(seen(tmp_path, 1)[-1]["pid"]).parent().kill()  # Ray's worker itself, this time
        job.until(lambda: "restart 2" in job.output())
        (tmp_path / "hold-2").unlink()
        assert job.finish() == 0, job.output()
    assert steps(tmp_path) == [0, 1, 2, 2]
    assert job.output().count("Resuming from") == 1
    assert json.loads((tmp_path / "out" / "checkpoint-3" / "trainer_state.json").read_text())["global_step"] == 3
    assert (tmp_path / "out" / "model.safetensors").exists()
    assert_the_env_file_reached_both_ranks_and_nothing_else(job)
    assert {each["HOME"] for each in seen(tmp_path, 1)} == {str(home)}
    assert not list(home.glob("*ray*"))
    assert not list(scratch.glob("ray*"))


def test_an_existing_cluster_gets_the_env_file_and_the_drivers_login_and_saves_at_a_signal(tmp_path, hub, scratch):
    words = prepare(tmp_path)
    hub.files["org/gated", "main"] = {path.name: path.read_bytes() for path in (tmp_path / "model").iterdir()}
    for name in ("cluster", "login"):
        (tmp_path / name).mkdir()
    (tmp_path / "login" / "token").write_text(READ_TOKEN)
    (tmp_path / "hold-1").touch()
    nodes = {"HF_HOME": str(tmp_path / "nodes"), "HF_TOKEN": None, "HF_HUB_OFFLINE": None, "HF_ENDPOINT": hub.url}
    nodes |= {"RAY_AUTH_TOKEN": "0123456789abcdef" * 4}
    with running([sys.executable, "-c", CLUSTER], tmp_path / "cluster", TMPDIR=str(scratch), **nodes) as cluster:
        cluster.until((address := tmp_path / "cluster" / "address").exists)
        driver = nodes | {"HF_HOME": str(tmp_path / "login"), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        flags = ["--model_name_or_path", "org/gated", "--ray_address", address.read_text()]
        with running([BIN / "burnish", *words, *RAY, *flags], tmp_path, **driver) as job:
            job.until_step(1)
            job.process.send_signal(signal.SIGINT)
            job.until(lambda: "Saving once" in job.output())
            (tmp_path / "hold-1").unlink()
            assert job.finish() == 130, job.output()
        assert not holding(READ_TOKEN, scratch) + holding(SECRET, scratch)
        (tmp_path / "cluster" / "done").touch()
        assert cluster.finish() == 0
    assert set(hub.tokens) == {READ_TOKEN}
    assert READ_TOKEN not in job.output()
    assert (tmp_path / "out" / "checkpoint-2").exists()
    assert_the_env_file_reached_both_ranks_and_nothing_else(job)


def test_a_terminal_that_hangs_up_saves_first(tmp_path, scratch):
    assert_a_hangup_saves(tmp_path, *RAY, TMPDIR=str(scratch))


def test_a_fault_in_the_input_is_shown_once_and_not_retried(tmp_path):
    (tmp_path / "raise").touch()
    with running([BIN / "burnish", *prepare(tmp_path), *RAY], tmp_path) as job:
        assert job.finish() == 2, job.output()
    assert len(seen(tmp_path, 1)) == job.output().count("no marks today") == 1
    assert "restart" not in job.output()
    assert "Traceback" not in job.output()


def test_ray_still_has_the_setting_that_shows_whether_it_stays_on_loopback():
    code = "from ray._private.ray_constants import ENABLE_RAY_CLUSTER as can_leave; assert not can_leave"
    variables = os.environ | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    subprocess.run([sys.executable, "-c", code], env=variables, check=True)
