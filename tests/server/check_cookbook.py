"""The cookbook's own training loops, unmodified. `make test-server` installs it into .venv/cookbook."""

import asyncio
import json
import socket
import string
import sys
from pathlib import Path
from statistics import fmean

import pytest
from serving import serving
from tiny import save_lettered

sys.path.append(str(Path(__file__).parents[2] / ".venv" / "cookbook"))

import chz
from tinker_cookbook import renderers
from tinker_cookbook.rl import train as reinforcement
from tinker_cookbook.rl.problem_env import ProblemEnv, ProblemGroupBuilder
from tinker_cookbook.rl.types import RLDataset, RLDatasetBuilder
from tinker_cookbook.supervised import train as supervised
from tinker_cookbook.supervised.data import FromConversationFileBuilder
from tinker_cookbook.supervised.types import ChatDatasetBuilderCommonConfig
from tinker_cookbook.tokenizer_utils import get_tokenizer

RENDERER = "role_colon"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    with serving(save_lettered(folder / "model"), folder) as server:
        yield server


@pytest.fixture(autouse=True)
def _loopback_only(monkeypatch):
    """Stops, and reports, what Python code would send elsewhere. The SDK itself goes by TINKER_BASE_URL."""
    strays, connect, resolve = [], socket.socket.connect, socket.getaddrinfo

    def admit(host):
        if host not in ("127.0.0.1", b"127.0.0.1"):
            strays.append(host)
            raise ConnectionRefusedError(host)

    # The loops fetch the hosted service's price list, and have no setting against it.
    monkeypatch.setattr("tinker_cookbook.utils.cost_estimation._download_pricing", lambda url, timeout: [])
    monkeypatch.setattr(socket.socket, "connect", lambda self, address: admit(address[0]) or connect(self, address))
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *a, **k: admit(host) or resolve(host, *a, **k))
    yield
    assert not strays


def settings(server, folder):
    names = {"model_name": server.model, "recipe_name": "check", "renderer_name": RENDERER}
    return names | {"log_path": str(folder / "log"), "lora_rank": 8, "save_every": 5}


def logged(folder, file, key):
    rows = map(json.loads, (folder / "log" / file).read_text().splitlines())
    return [row[key] for row in rows if key in row]


def test_the_supervised_loop_learns_evaluates_and_saves(server, tmp_path):
    turns = [[{"role": "user", "content": "a" * n}, {"role": "assistant", "content": "yes"}] for n in range(1, 21)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"messages": row}) + "\n" for row in turns))
    common = ChatDatasetBuilderCommonConfig(
        model_name_for_tokenizer=server.model, renderer_name=RENDERER, max_length=64, batch_size=4
    )
    data = FromConversationFileBuilder(common_config=common, file_path=str(tmp_path / "rows.jsonl"), test_size=4)
    config = supervised.Config(dataset_builder=data, learning_rate=0.02, num_epochs=3, **settings(server, tmp_path))
    asyncio.run(supervised.main(config))
    for key in ("train_mean_nll", "test/nll"):
        losses = logged(tmp_path, "metrics.jsonl", key)
        assert losses[-1] < losses[0] / 2
    assert logged(tmp_path, "checkpoints.jsonl", "state_path")[-1].endswith("/weights/final")


class Capital(ProblemEnv):
    def get_question(self):
        return "A capital?"

    def check_answer(self, sample_str):
        return sample_str[:1] in set(string.ascii_uppercase)

    def check_format(self, sample_str):
        return True

    def get_reference_answer(self):
        return "A"


class Capitals(RLDataset):
    def __init__(self, renderer):
        self.renderer = renderer

    def get_batch(self, index):
        return [ProblemGroupBuilder(lambda: Capital(self.renderer), num_envs=32) for _ in range(2)]

    def __len__(self):
        return 20


@chz.chz
class CapitalsBuilder(RLDatasetBuilder):
    model: str

    async def __call__(self):
        return Capitals(renderers.get_renderer(RENDERER, get_tokenizer(self.model))), None


def test_the_reinforcement_loop_learns(server, tmp_path):
    config = reinforcement.Config(
        dataset_builder=CapitalsBuilder(model=server.model),
        learning_rate=0.005,
        max_tokens=2,
        loss_fn="importance_sampling",
        **settings(server, tmp_path),
    )
    asyncio.run(reinforcement.main(config))
    correct = logged(tmp_path, "metrics.jsonl", "env/all/correct")
    assert fmean(correct[:2]) < 0.7 and fmean(correct[-3:]) > 0.85
    assert max(map(abs, logged(tmp_path, "metrics.jsonl", "optim/kl_sample_train_v1"))) < 1e-4
