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

_ABOVE_ROUNDING = 1e-3  # of the update: the same sums in another order give about 1e-6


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
    connect = socket.socket.connect

    def connect_to_the_server_alone(self, address):  # the default host is this machine too
        if address != ("127.0.0.1", server.port):
            raise ConnectionRefusedError
        return connect(self, address)

    with StandIn("model") as server:
        monkeypatch.setattr(socket.socket, "connect", connect_to_the_server_alone)
        url = {"vllm_server_base_url": server.url}
        host_and_port = {"vllm_server_host": "127.0.0.1", "vllm_server_port": server.port}
        GRPO.build(**SERVED, **url if spelling == "url" else host_and_port, vllm_server_timeout=10).train()
    assert server.answered
