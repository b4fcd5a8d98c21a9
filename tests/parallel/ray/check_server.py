"""The server on real Ray clusters on this machine. The command itself keeps them on loopback."""

import re

from launched import command_line
from serving import (
    KEY,
    PATIENCE,
    Server,
    assert_ranks_train_as_one_process_does,
    assert_same,
    fetch,
    serving,
    train_steps,
)
from tiny import save_lettered

FLAGS = ("--launcher", "ray", "--fsdp", "full_shard")


def test_two_sharded_workers_train_as_one_process_does(tmp_path):
    assert_ranks_train_as_one_process_does(save_lettered(tmp_path / "model"), tmp_path, *FLAGS)


def test_after_a_lost_rank_the_server_returns_with_its_checkpoints_and_the_env_files_key(tmp_path):
    model = save_lettered(tmp_path / "model")
    (tmp_path / "key.env").write_text(f"TINKER_API_KEY={KEY}\n")
    with serving(model, tmp_path, *FLAGS, "--num_processes", "2", "--env-file", "key.env", key=None) as server:
        with server.client() as service:
            trainer = server.trainer(service)
            train_steps(trainer, 2)
            path = trainer.save_state("half").result(PATIENCE).path
            train_steps(trainer, 2)
            unbroken = server.weights(trainer)
        job = server.job
        ranks = [p for p in job.started if command_line(p)[1:4] == ["-P", "-m", "burnish"]]
        next(rank for rank in ranks if rank.environ()["RANK"] == "1").kill()

        def urls():
            return re.findall(r"Serving on (\S+)\n", job.output())

        job.until(lambda: len(urls()) == 2)
        server = Server(urls()[1], model, job)
        assert fetch(f"{server.url}/api/v1/checkpoints", headers={"X-API-Key": "tml-wrong"})[0] == 401
        with server.client() as service:
            trainer = service.create_training_client_from_state_with_optimizer(path).result(PATIENCE)
            train_steps(trainer, 2)
            assert_same(server.weights(trainer), unbroken)
        job.process.terminate()
        assert job.finish(60) == 143, job.output()
    assert KEY not in job.output()
