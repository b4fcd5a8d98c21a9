"""No rank holds a sharded model whole, to load it or to save it. Mapped files do not count: they can be dropped."""

import ctypes
import sys
import threading
from pathlib import Path

import pytest
import torch
from ranks import on_ranks
from tiny import tiny_model
from transformers import AutoModelForCausalLM

from burnish import Learner, Parallel
from burnish.learner import memory, placement
from burnish.model.load import load_model

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
SHAPE = {"hidden_size": 256, "num_hidden_layers": 16}
_MMAP_THRESHOLD = -3


def private_bytes():
    [line] = [line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("RssAnon")]
    return 1024 * int(line.split()[1])


def with_growth(call):
    """The call's result, and the most that private memory was seen to grow during it."""

    def watch():
        while not done.wait(0.005):
            seen.append(private_bytes())

    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_THRESHOLD, 2**16)  # so that freed tensors leave the process
    libc.malloc_trim(0)
    seen, done = [private_bytes()], threading.Event()
    (watcher := threading.Thread(target=watch)).start()
    try:
        result = call()
    finally:
        done.set()
        watcher.join()
    return result, max(*seen, private_bytes()) - seen[0]


def test_a_rank_needs_little_more_than_its_share(tmp_path, monkeypatch):
    def work():
        parallel = Parallel(shard=True)
        Learner(str(tmp_path / "tiny"), bf16=False, parallel=parallel).save(tmp_path / "out")  # for the imports
        learner, loading = with_growth(lambda: Learner(str(tmp_path / "model"), bf16=False, parallel=parallel))
        return loading, with_growth(lambda: learner.save(tmp_path / "out"))[1]

    monkeypatch.setattr(placement, "keep_freed_memory", lambda: None)
    # In so narrow a model, activations would outweigh the weights.
    monkeypatch.setattr(memory, "_PROBE_TOKENS", 2)
    tiny_model().save_pretrained(tmp_path / "tiny")
    tiny_model(intermediate_size=2048, **SHAPE).bfloat16().save_pretrained(tmp_path / "model")
    in_fp32 = 2 * (tmp_path / "model/model.safetensors").stat().st_size
    shares = [(loading / in_fp32, saving / in_fp32) for loading, saving in on_ranks(4, work)]
    assert all(loading < 0.6 and saving < 0.2 for loading, saving in shares), shares


def test_experts_that_are_saved_fused_stay_in_their_file(tmp_path):
    def growth(name):
        return with_growth(lambda: load_model(tmp_path / name, torch.device("cpu"), torch.float32, mapped=True))[1]

    tiny_model("qwen3_moe", moe_intermediate_size=256, **SHAPE).save_pretrained(tmp_path / "apart")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "apart")
    model.save_pretrained(tmp_path / "fused", save_original_format=False)
    [grown] = on_ranks(1, lambda: growth("fused"))
    assert grown < 0.2 * (tmp_path / "fused/model.safetensors").stat().st_size
