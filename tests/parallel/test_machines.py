"""What ranks find out about their machines as they join, and what they leave for CUDA and gloo to read."""

import json
import os
import socket
import time
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from tiny import save_lettered

from burnish import InputError, Learner, Parallel, SFTConfig, SFTTrainer
from burnish.cli import main
from burnish.distributed import world as machines
from burnish.distributed.world import RankAddress, count_machines, local_variables, world
from burnish.model.hardware import choose_device

CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS"


def test_ranks_that_know_only_the_master_count_their_machines_and_wait_for_a_day():
    def work():
        for name in ("LOCAL_RANK", "LOCAL_WORLD_SIZE", "GLOO_SOCKET_IFNAME"):
            del os.environ[name]
        socket.gethostname = lambda: "ab"[int(os.environ["RANK"]) // 2]
        args = SFTConfig(fsdp="hybrid_shard", ddp_timeout=18000)
        patience = dist.group.WORLD._get_backend(torch.device("cpu")).options._timeout
        places = world().local_rank, args.local_process_index, world().local_size
        return places, args.parallelism.replicas, os.environ["GLOO_SOCKET_IFNAME"][:2], patience

    assert on_ranks(4, work) == [((n % 2, n % 2, 2), 2, "lo", timedelta(days=1)) for n in range(4)]


@pytest.mark.parametrize(
    ("hosts", "local_sizes", "expected"), [("aabb", "0000", 2), ("aaaa", "2222", 2), ("abbb", "1333", 2)]
)
def test_every_rank_counts_the_same_machines(hosts, local_sizes, expected):
    assert count_machines([RankAddress(h, None, int(n)) for h, n in zip(hosts, local_sizes, strict=True)]) == expected


def test_gloo_gets_the_interface_that_leads_to_the_other_machines(monkeypatch):
    def interfaces(*addresses):
        ranks = [RankAddress(str(n), address, 0) for n, address in enumerate(addresses)]
        return local_variables(ranks, 0).get("GLOO_SOCKET_IFNAME")

    cards = {"lo": "127.0.0.1", "docker0": "172.17.0.1", "eth0": "10.9.0.1"}
    monkeypatch.setattr("psutil.net_if_addrs", lambda: {k: [SimpleNamespace(address=v)] for k, v in cards.items()})
    monkeypatch.setattr(machines, "_address_towards", {"10.9.0.2": "10.9.0.1"}.get)
    assert interfaces("127.0.0.1", "10.9.0.2") == interfaces("10.9.0.1", "127.0.0.1") == "eth0"
    assert interfaces("127.0.0.1", "127.0.0.1") == "lo"
    assert interfaces(None, None) is None


def test_no_rank_leaves_the_command_before_the_first_has_saved(tmp_path):
    def work():
        save = SFTTrainer.save_model
        SFTTrainer.save_model = lambda *given: (time.sleep(world().is_first), save(*given))
        return main(["sft", *map(str, words)]), (tmp_path / "out" / "model.safetensors").exists()

    (tmp_path / "rows.jsonl").write_text((json.dumps({"text": "abc"}) + "\n") * 2)
    words = ["--model_name_or_path", save_lettered(tmp_path / "model"), "--dataset_name", tmp_path / "rows.jsonl"]
    words += ["--output_dir", tmp_path / "out", "--max_steps", 1, "--save_strategy", "no", "--use_cpu"]
    assert on_ranks(2, work) == [(0, True)] * 2


@pytest.mark.parametrize(
    ("start", "expected"),
    [
        (lambda: SFTConfig(learner_backend="megatron"), "1"),
        (lambda: Learner("none", parallel=Parallel(engine="megatron")), "1"),
        (lambda: main(["sft", "--learner_backend", "megatron"]), "1"),
        (lambda: main(["serve", "--model_name_or_path", "model", "--learner_backend", "megatron"]), "1"),
        (lambda: SFTConfig(fsdp="full_shard"), None),
    ],
    ids=["config", "learner", "command", "server", "fsdp"],
)
def test_megatron_has_its_kernels_ordered_before_the_ranks_join(start, expected, monkeypatch):
    def join():
        raise SystemExit(os.environ.get(CONNECTIONS))

    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if k != CONNECTIONS} | {"WORLD_SIZE": "2"})
    monkeypatch.setattr("burnish.distributed.world._joined", join)
    with pytest.raises(SystemExit) as joined:
        start()
    assert joined.value.code == expected


def test_a_mac_is_told_that_its_gpu_is_unused(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("mps"))
    assert choose_device("cpu").type == "cpu" and not caplog.text
    assert choose_device(None).type == "cpu"
    assert "does not compute on this machine's mps device" in caplog.text
    with pytest.raises(InputError, match="Cannot train on mps"):
        choose_device("mps")
