"""Runs every case of the table: two runs that differ in one option must differ in what that option is for."""

import contextlib
import functools
import shutil
import socket

import pytest
import torch
from options.setups import GRPO, OUTPUT, save_models
from options.table import PER_METHOD, SERVED, SHARED
from plain import distance
from vllm_stand_in import StandIn

_ABOVE_ROUNDING = 1e-3  # as a share of the update, which the same sums in another order change by about 1e-6


@pytest.fixture(scope="module", autouse=True)
def _among_the_models(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("options")):
        save_models()
        yield


def run(setup, observe):
    shutil.rmtree(OUTPUT, ignore_errors=True)
    OUTPUT.mkdir()
    return observe(setup)


@functools.cache
def repeatable_run(setup, observe):
    """Only if the same run twice gives the same can a difference be put down to the option."""
    first, second = run(setup, observe), run(setup, observe)
    assert torch.equal(first, second) if torch.is_tensor(first) else first == second
    return first


@pytest.mark.parametrize("case", SHARED + PER_METHOD, ids=lambda case: f"{case.setup.method}-{case.option}")
def test_another_value_has_an_effect(case):
    usual = repeatable_run(case.setup, case.observe)
    changed = run(case.setup(**{case.option: case.value}), case.observe)
    if torch.is_tensor(usual):
        assert distance(changed, usual) > _ABOVE_ROUNDING
    else:
        assert changed != usual


@pytest.mark.parametrize("spelling", ["url", "host and port"])
def test_a_run_finds_its_server_at_the_address_given(spelling, monkeypatch):
    """The server's own host is the default one, so the run is given another, which alone leads to the server."""
    host, connect = "127.0.0.2", socket.socket.connect

    def forward(self, address):
        if address != (host, server.port):
            raise ConnectionRefusedError
        return connect(self, ("127.0.0.1", server.port))

    with StandIn("model") as server:
        monkeypatch.setattr(socket.socket, "connect", forward)
        url = {"vllm_server_base_url": f"http://{host}:{server.port}"}
        host_and_port = {"vllm_server_host": host, "vllm_server_port": server.port}
        GRPO.build(**SERVED, **url if spelling == "url" else host_and_port, vllm_server_timeout=10).train()
    assert server.answered
