"""How weights reach stand-in vLLM servers, what is left on the disk, and what a server that does not fit is told."""

import base64
import copy
import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from queue import Queue

import numpy as np
import pytest
import torch
from aiohttp import web
from peft import IA3Config, LoraConfig
from safetensors.torch import load_file
from tiny import tiny_model
from vllm_stand_in import StandIn, refusal, until

from burnish import InputError, Learner, SamplingParams, Sequence, VLLMSampler
from burnish.objectives import CrossEntropy
from burnish.sampling.vllm import folders, nccl, pool

PROMPT = [5, 9, 2]
KINDS = pytest.mark.parametrize("adapter", [None, LoraConfig(r=4)], ids=["full", "lora"])


@pytest.fixture
def stack(monkeypatch):
    monkeypatch.setattr(pool, "_POLL_SECONDS", 0.02)
    monkeypatch.setattr(folders, "_RETRY_SECONDS", (0.01, 0.01))
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def serve(stack):
    return lambda model=None, kind=StandIn, **flags: stack.enter_context(kind(model or tiny_model(), **flags))


@pytest.fixture
def connect(stack, tmp_path):
    def connect(*servers, adapter=None, model=None, **options):
        learner = Learner(model or tiny_model(), peft_config=adapter, device="cpu", bf16=False)
        options = {"weights_dir": tmp_path, "timeout": 60} | options
        return learner, stack.enter_context(VLLMSampler(learner, [server.url for server in servers], **options))

    return connect


def step(learner):
    learner.forward_backward([Sequence.from_completion(PROMPT, [1, 2, 3]).with_columns(weights=1)], CrossEntropy())
    learner.optim_step(learning_rate=0.03)


def assert_follows(learner, sampler):
    def gap():
        [scores] = learner.forward([Sequence.from_completion(PROMPT, completion.tokens)])
        return np.abs(scores.logprobs.numpy() - completion.logprobs).max()

    for _ in range(3):
        [[completion]] = sampler.generate([PROMPT], SamplingParams(max_tokens=5))
        assert gap() < 1e-4
        step(learner)
        assert gap() > 1e-3, "a stale server would have passed"


def test_an_adapter_with_several_ranks_and_scales_is_served_as_an_adapter(serve, connect):
    patterns = {"rank_pattern": {"k_proj": 2, "up_proj": 6}, "alpha_pattern": {"v_proj": 3}, "use_rslora": True}
    assert_follows(*connect(server := serve(), adapter=LoraConfig(r=4, target_modules="all-linear", **patterns)))
    assert len(server.adapters) == 1 and "/collective_rpc" not in server.routes


@pytest.mark.parametrize(
    ("adapter", "transfer", "reason"),
    [
        (LoraConfig(), "merged", "vllm_weight_transfer is 'merged'"),
        (LoraConfig(use_dora=True), "folder", "it is a variant of LoRA"),
        (LoraConfig(init_lora_weights="pissa", r=2), "folder", "it has changed the model under it"),
        (LoraConfig(target_modules=["q_proj", "lm_head"]), "folder", "it changes lm_head"),
        (LoraConfig(modules_to_save=["post_attention_layernorm"]), "folder", "post_attention_layernorm"),
        (IA3Config(), "folder", "it is not one LoRA adapter"),
    ],
    ids=["asked", "dora", "pissa", "head", "norms", "ia3"],
)
def test_an_adapter_that_vllm_cannot_serve_is_merged_for_it(serve, connect, caplog, adapter, transfer, reason):
    caplog.set_level("INFO", "burnish")
    assert_follows(*connect(serve(lora=False), adapter=adapter, weight_transfer=transfer))
    assert "with the adapter merged in" in caplog.text and reason in caplog.text


@pytest.mark.parametrize(
    ("name", "options"), [("qwen3_moe", {}), ("gpt2", {}), ("llama", {"tie_word_embeddings": True})]
)
def test_full_weights_are_written_as_a_checkpoint_has_them(serve, connect, name, options):
    assert_follows(*connect(serve(tiny_model(name, seed=1, **options)), model=tiny_model(name, **options)))


class OnCpu(StandIn):
    """Its tied head changes only when it is loaded by its own name. Without `has_head` that name is unknown."""

    has_head = True

    async def _handle(self, request):
        if request.path == "/server_info":
            return web.json_response({"vllm_config": "model='tiny', device_config=cpu, seed=0"})
        return await super()._handle(request)

    def _collective_rpc(self, body, request):
        folder, head = Path(body["kwargs"]["weights_path"]), self.model.lm_head.weight.detach().clone()
        if (folder / "model.safetensors").exists() and (alone := load_file(folder / "model.safetensors")):
            if not self.has_head:
                return refusal(500, "Call to collective_rpc method failed: There is no module or parameter named it")
            reply, head = {"results": [None]}, alone["lm_head.weight"]
        else:
            reply = super()._collective_rpc(body, request)
        if self.has_head:
            self.model.lm_head.weight = torch.nn.Parameter(head)
        return reply


@pytest.mark.parametrize(
    ("has_head", "adapter"),
    [
        (True, None),
        (False, None),
        (True, LoraConfig(modules_to_save=["embed_tokens", "lm_head"], ensure_weight_tying=True)),
    ],
    ids=["full", "headless", "saved"],
)
def test_a_tied_head_is_renewed_on_a_server_that_keeps_a_copy_of_it(serve, connect, has_head, adapter):
    servers = [serve(tiny_model(tie_word_embeddings=True), OnCpu) for _ in range(2)]
    for server in servers:
        server.has_head = has_head
    assert_follows(*connect(*servers, model=tiny_model(tie_word_embeddings=True), adapter=adapter))


def test_an_adapter_that_can_be_neither_served_nor_merged_is_refused(serve, connect):
    server, on_the_head = serve(), LoraConfig(target_modules=["lm_head"])
    with pytest.raises(InputError, match="merging it would untie the embeddings"):
        connect(server, model=tiny_model(tie_word_embeddings=True), adapter=on_the_head)
    learner = Learner(tiny_model(), peft_config=LoraConfig(use_dora=True), device="cpu", bf16=False)
    learner.model.is_quantized = True
    with pytest.raises(InputError, match="variant of LoRA, and a quantized model cannot hold it merged"):
        VLLMSampler(learner, server.url, weights_dir="unused").__enter__()
    assert not server.routes


@KINDS
def test_one_update_stays_on_the_disk_and_anyone_may_read_it(serve, connect, tmp_path, stack, adapter):
    stack.callback(os.umask, os.umask(0o022))
    learner, sampler = connect(serve(), adapter=adapter)
    assert_follows(learner, sampler)
    [update] = [path for path in tmp_path.glob("*/*") if path.is_dir()]
    assert update.name.endswith("-v2") and all(path.stat().st_mode & 0o004 for path in update.rglob("*"))
    sampler.close()
    assert not list(tmp_path.iterdir())


def test_what_killed_runs_left_is_swept_and_nothing_else(serve, connect, tmp_path):
    (ended := subprocess.Popen([sys.executable, "-S", "-c", ""])).wait()
    here = socket.gethostname()
    owners = {"burnish-dead": f"{here} {ended.pid}", "burnish-alive": f"{here} {os.getpid()}", "burnish-odd": "?"}
    owners |= {"burnish-far": f"far {ended.pid}", "burnish-far-and-old": "far 1", "mine": f"{here} {ended.pid}"}
    for name, owner in owners.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "owner").write_text(owner)
    os.utime(tmp_path / "burnish-far-and-old", (time.time() - 2 * 24 * 3600,) * 2)
    connect(serve())[1].close()
    assert {path.name for path in tmp_path.iterdir()} == {"burnish-alive", "burnish-odd", "burnish-far", "mine"}


@KINDS
def test_a_folder_that_cannot_be_written_is_named(serve, connect, tmp_path, adapter):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=r"Cannot write weights.*another vllm_weights_dir"):
        connect(serve(), adapter=adapter, weights_dir=tmp_path / "file")


class Lagging(StandIn):
    """Its file system does not show the folder the first few times that it looks."""

    num_misses = 0

    def _seen(self, path):
        self.num_misses -= 1
        return path + "-absent" * (self.num_misses >= 0)

    def _collective_rpc(self, body, request):
        body["kwargs"]["weights_path"] = self._seen(body["kwargs"]["weights_path"])
        return super()._collective_rpc(body, request)

    def _load_adapter(self, body, request):
        return super()._load_adapter(body | {"lora_path": self._seen(body["lora_path"])}, request)


@KINDS
def test_a_folder_that_shows_late_is_waited_for_and_one_that_never_does_is_named(serve, connect, tmp_path, adapter):
    (server := serve(kind=Lagging)).num_misses = 100
    with pytest.raises(InputError, match=r"does not see the weights.*Set vllm_weights_dir"):
        connect(server, adapter=adapter)
    assert (server.label, server.is_paused) == ("default", False) and not list(tmp_path.iterdir())
    server.num_misses = 1
    learner, sampler = connect(server, adapter=adapter)
    server.num_misses = 1
    assert_follows(learner, sampler)


@pytest.mark.parametrize(
    ("flags", "adapter", "words"),
    [
        ({"dev_mode": False}, None, "VLLM_SERVER_DEV_MODE=1"),
        ({"scale_out": False}, None, "--enable-scale-out"),
        ({"logprobs_mode": "raw_logprobs"}, None, "--logprobs-mode processed_logprobs"),
        ({"authorization": "Bearer other"}, None, "Set VLLM_API_KEY"),
        ({"lora": False}, LoraConfig(r=12), "--enable-lora --max-lora-rank 16.*VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"),
        ({"max_lora_rank": 8}, LoraConfig(r=20), "--max-lora-rank 32"),
        ({"unapplied": ("q_proj", "v_proj")}, LoraConfig(), "does not apply it to q_proj, v_proj. Start"),
        ({"unapplied": ("k_proj",)}, LoraConfig(target_modules="all-linear"), "does not apply it to k_proj. Start"),
        ({"has_memory": False}, None, "no memory to take new weights in.*--gpu-memory-utilization"),
        ({"model": {"seed": 1}}, LoraConfig(), "differ from the trained model's by"),
        ({"model": {"intermediate_size": 16}}, None, "cannot load the trained model's weights"),
        ({"model": {"vocab_size": 60}}, LoraConfig(), "if its vocabulary has been resized"),
    ],
)
def test_a_server_that_was_started_wrongly_is_told_how_to_start(serve, connect, tmp_path, flags, adapter, words):
    server = serve(**flags | {"model": tiny_model(**flags.get("model", {}))})
    with pytest.raises(InputError, match=words):
        connect(server, adapter=adapter)
    assert not (server.is_paused or server.adapters or list(tmp_path.iterdir()))


def test_an_adapter_is_not_put_on_weights_that_another_run_has_replaced(serve, connect):
    connect(server := serve())[1].close()
    with pytest.raises(InputError, match="Another run has replaced the weights"):
        connect(server, adapter=LoraConfig())


def test_a_transfer_that_cannot_be_made_is_refused(serve, connect):
    with pytest.raises(
        InputError, match=r'sends from a GPU, and the model is on cpu\. Use vllm_weight_transfer="folder"'
    ):
        connect(server := serve(), weight_transfer="nccl")
    with pytest.raises(InputError, match="'ipc' is unknown"):
        connect(server, weight_transfer="ipc")
    assert not server.routes


class Pipe:
    """In the place of `nccl.Communicator`."""

    made = ()

    def __init__(self, size, _):
        self.size, self.id, self.queue, self.is_aborted = size, bytes([len(self.made)]), Queue(), False
        self.made.append(self)

    def join(self):
        pass

    def send(self, tensors):
        for tensor in tensors:
            self.queue.put(tensor.clone())

    def abort(self):
        self.is_aborted = True


class Receiving(StandIn):
    """With the routes of vLLM's native transfer, and two workers."""

    backend = "nccl"

    async def _handle(self, request):
        await self._wait()
        body = await request.json() if request.body_exists else {}
        match request.path:
            case "/server_info":
                return web.json_response(
                    {"vllm_config": {"weight_transfer_config": self.backend and {"backend": self.backend}}}
                )
            case "/get_world_size":
                return web.json_response({"world_size": 2})
            case "/shutdown_weight_transfer_engine":
                self.pipe = None
            case "/init_weight_transfer_engine":
                self.pipe = Pipe.made[base64.b64decode(body["init_info"]["nccl_unique_id_b64"])[0]]
                assert self.pipe.size == body["init_info"]["world_size"] == 3
            case "/start_weight_update":
                assert self.is_paused
                self.received = {}
            case "/update_weights":
                for name, dtype, shape in zip(
                    *map(body["update_info"].get, ("names", "dtype_names", "shapes")), strict=True
                ):
                    self.received[name] = tensor = self.pipe.queue.get(timeout=30)
                    assert (tensor.dtype, list(tensor.shape)) == (getattr(torch, dtype), shape)
            case "/finish_weight_update":
                self.model = copy.deepcopy(self.base)
                self.model.load_state_dict(self.received)
            case _:
                return await super()._handle(request)
        return web.json_response({})

    def forget(self):
        super().forget()
        self.pipe = None


@pytest.fixture
def pipes(monkeypatch):
    monkeypatch.setattr(nccl, "_require_gpu", lambda _: None)
    monkeypatch.setattr(nccl, "library", lambda: True)
    monkeypatch.setattr(nccl, "Communicator", Pipe)
    monkeypatch.setattr(Pipe, "made", [])
    return Pipe.made


@KINDS
def test_the_native_transfer_sends_each_tensor_as_announced_and_writes_no_file(
    serve, connect, pipes, tmp_path, adapter
):
    servers = serve(kind=Receiving), serve(kind=Receiving)
    learner, sampler = connect(*servers, adapter=adapter, weight_transfer="nccl")
    assert_follows(learner, sampler)
    assert all(server.answered for server in servers) and not list(tmp_path.iterdir())
    assert [pipe.is_aborted for pipe in pipes] == [False, False]
    sampler.close()
    assert all(pipe.is_aborted and pipe.queue.empty() for pipe in pipes)


def test_a_server_that_has_restarted_gets_a_new_communicator(serve, connect, pipes):
    learner, sampler = connect(server := serve(kind=Receiving), weight_transfer="nccl")
    server.forget()
    assert_follows(learner, sampler)
    until(lambda: [pipe.is_aborted for pipe in pipes] == [True, False])


@pytest.mark.parametrize("backend", [None, "ipc"])
def test_a_server_without_the_nccl_engine_is_refused_before_anything_waits_for_it(serve, connect, pipes, backend):
    (server := serve(kind=Receiving)).backend = backend
    with pytest.raises(InputError, match="--weight-transfer-config"):
        connect(server, weight_transfer="nccl")
    assert not pipes
