"""A client's steps outlive the server."""

import signal
import time

import pytest
import tinker
from serving import PATIENCE, assert_same, resumed_from_autosave, serving, train_steps
from tiny import save_lettered

MAIN = "from burnish.cli import main; raise SystemExit(main())"
ON_WINDOWS = "import sys, burnish.cli.serve, burnish.server.tinker.app; sys.modules['resource'] = None"
UNREAD = """
import os, burnish.server.lifecycle as lifecycle
def say(text, usual=lifecycle.say):
    usual(text)
    reader, writer = os.pipe()
    os.close(reader), os.dup2(writer, 1), os.dup2(writer, 2)
lifecycle.say = say
"""
FAULTY = """
import os, burnish.server.tinker.service as service
service.Sessions.expire = lambda *_: 1 / (not os.path.exists("fail"))
"""


def test_after_a_kill_a_client_resumes_to_the_same_weights(tmp_path):
    model = save_lettered(tmp_path / "model")
    with serving(model, tmp_path) as server:
        with server.client() as service:
            trainer = server.trainer(service)
            train_steps(trainer, 2)
            path = trainer.save_state("half").result(PATIENCE).path
            train_steps(trainer, 2)
            unbroken = server.weights(trainer)
        server.job.process.kill()
        assert server.job.finish() == -9

    with serving(model, tmp_path) as server, server.client() as service:
        listed = server.rest.list_checkpoints(trainer.model_id).result(PATIENCE).checkpoints
        names = [checkpoint.checkpoint_id for checkpoint in listed]
        assert names == ["weights/autosave-000004", "external_weights/export", "weights/half"]
        resumed = service.create_training_client_from_state_with_optimizer(path).result(PATIENCE)
        train_steps(resumed, 2)
        assert_same(server.weights(resumed), unbroken)

        without_moments = service.create_training_client_from_state(path).result(PATIENCE)
        train_steps(without_moments, 2)
        with pytest.raises(AssertionError, match="not equal"):
            assert_same(server.weights(without_moments), unbroken)

        (file,) = tmp_path.glob("kept/checkpoints/half-*/adapter_model.safetensors")
        file.write_bytes(file.read_bytes()[:-4] + b"oops")
        with pytest.raises((tinker.TinkerError, ValueError), match="is damaged"):
            service.create_training_client_from_state(path).result(PATIENCE)


def test_however_the_server_ends_the_steps_resume_to_the_unbroken_weights(tmp_path):
    """Each server resumes from what the last one left, and takes one more step."""

    def send(*numbers):
        return lambda job: [job.process.send_signal(number) or time.sleep(0.1) for number in numbers]

    def kill_after_a_while(job):
        job.until(lambda: server.rest.list_checkpoints(trainer.model_id).result(PATIENCE).checkpoints)
        job.process.kill()

    endings = [
        (ON_WINDOWS, [], send(signal.SIGTERM, signal.SIGTERM), 143),
        (UNREAD, [], send(signal.SIGINT), 130),
        (UNREAD, [], send(signal.SIGHUP, signal.SIGHUP), 129),
        (FAULTY, [], lambda job: (tmp_path / "fail").touch(), 1),
        ("", ["--autosave_interval", "1"], kill_after_a_while, -9),
    ]
    model, trainer = save_lettered(tmp_path / "model"), None
    for prelude, flags, end, status in endings:
        with serving(model, tmp_path, *flags, command=("-c", f"{prelude}\n{MAIN}")) as server:
            service = tinker.ServiceClient()
            trainer = resumed_from_autosave(server, service, trainer) if trainer else server.trainer(service)
            train_steps(trainer, 1)
            end(server.job)
            assert server.job.finish() == status, server.job.output()
    with serving(model, tmp_path) as server, server.client() as service:
        train_steps(unbroken := server.trainer(service), len(endings))
        assert_same(server.weights(resumed_from_autosave(server, service, trainer)), server.weights(unbroken))
