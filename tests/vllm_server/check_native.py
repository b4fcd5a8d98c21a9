"""The NCCL transfer against vLLM's own receiving engine and communicator. Only NCCL and CUDA are stood in for."""

import subprocess
import threading
from contextlib import nullcontext
from pathlib import Path

import pytest
from peft import LoraConfig
from vllm_server.measuring import PROMPT, SHORT, assert_on_policy, grpo, learner_of, misses, one, step
from vllm_server.real import Real, save_servable
from vllm_stand_in import until

from burnish import InputError, VLLMSampler
from burnish.sampling.vllm import nccl
from burnish.sequence import Prompt

ON_CPU = Path(__file__).with_name("on_cpu")
FLAGS = '--dtype float32 --weight-transfer-config {"backend":"nccl"} --worker-extension-cls without_cuda.Extension'


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_servable(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("nccl")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", folder / "nccl.so", ON_CPU / "nccl.c"], check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_NCCL_SO_PATH", str(folder / "nccl.so"))
        patch.setenv("STAND_IN_NCCL_FOLDER", str(folder))
        patch.setattr(nccl, "_require_gpu", lambda _: None)
        patch.setattr(nccl.Communicator, "_queue", lambda _: nullcontext(0))
        with Real(model, f"{FLAGS} --tensor-parallel-size 2", PYTHONPATH=str(ON_CPU)) as server:
            yield server
    nccl.library.cache_clear()


def connected(learner, server, folder):
    return VLLMSampler(learner, server.url, weights_dir=folder, weight_transfer="nccl", timeout=600)


@pytest.mark.parametrize("adapter", [None, LoraConfig(target_modules="all-linear")], ids=["full", "lora"])
def test_grpo_trains_on_the_weights_of_each_step(server, model, tmp_path, adapter):
    trainer = grpo(server, model, tmp_path, peft_config=adapter, vllm_weight_transfer="nccl", learning_rate=3e-3)
    assert_on_policy(trainer, 1e-3, "tiny, native transfer to two workers, fp32")


def test_a_server_that_dies_within_a_transfer_gets_a_new_communicator(server, model, tmp_path, monkeypatch):
    send = nccl.Communicator.send
    with connected(learner := learner_of(model), server, tmp_path) as sampler:
        step(learner)
        with monkeypatch.context() as patch:
            patch.setattr(nccl.Communicator, "send", lambda *given: (server.kill(), send(*given)))
            sampler.update()
        until(lambda: not any(thread.name == "burnish-nccl" for thread in threading.enumerate()))
        step(learner)  # the server gets the weights that were sent, not these
        server.start()
        completion = sampler.submit([Prompt.of(PROMPT)], SHORT, 1).result()[0][0]
        assert set(completion.versions.tolist()) == {1} and misses(learner, completion).max() > 1e-2
        assert misses(learner, one(sampler)).max() < 1e-3
        assert not list(tmp_path.iterdir())


def test_a_server_of_another_model_is_caught_at_the_start(server, tmp_path):
    learner = learner_of(save_servable(tmp_path / "other", num_hidden_layers=3))
    with pytest.raises(InputError, match="cannot load the trained model's weights"):
        connected(learner, server, tmp_path).__enter__()
