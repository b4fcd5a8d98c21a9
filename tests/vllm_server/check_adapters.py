"""Adapters on a real server."""

import shutil

import pytest
from peft import LoraConfig
from vllm_server.measuring import PROMPT, assert_on_policy, grpo, learner_of, misses, one, step
from vllm_server.real import Real, save_servable
from vllm_stand_in import until

from burnish import InputError, SamplingParams, VLLMSampler
from burnish.sampling.vllm import folders
from burnish.sequence import Prompt

TOLERANCE = 1e-3


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_servable(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def server(model):
    with Real(model, "--dtype float32 --enable-lora --max-lora-rank 16 --max-loras 3") as server:
        yield server
        assert not server.adapters()


def lora(**options):
    return LoraConfig(**{"r": 8, "lora_alpha": 32, "target_modules": "all-linear"} | options)


@pytest.fixture
def connected(server, model, tmp_path):
    learner = learner_of(model, peft_config=lora())
    with VLLMSampler(learner, server.url, weights_dir=tmp_path, timeout=600) as sampler:
        yield learner, sampler


@pytest.mark.parametrize(
    "options",
    [{}, {"use_rslora": True, "lora_alpha": 12, "rank_pattern": {"k_proj": 3}, "alpha_pattern": {"up_proj": 4}}],
    ids=["plain", "patterns"],
)
def test_grpo_trains_on_the_adapter_of_each_step(server, model, tmp_path, options):
    trainer = grpo(server, model, tmp_path, peft_config=lora(**options), learning_rate=3e-3)
    assert_on_policy(trainer, TOLERANCE, "tiny, LoRA, fp32")


def test_sampling_runs_ahead(server, model, tmp_path):
    trainer = grpo(server, model, tmp_path, peft_config=lora(), max_staleness=2, max_steps=6)
    ages = [entry["staleness/max"] for entry in trainer.state.log_history if "staleness/max" in entry]
    assert len(ages) == 6 and 0 < max(ages) <= 2


def test_the_prefix_cache_is_used_and_gives_no_stale_logprobs(server, connected):
    (learner, sampler), prompt = connected, PROMPT * 30
    for _ in range(3):
        before = server.metric("prefix_cache_hits_total")
        completions = [one(sampler, prompt), one(sampler, prompt)]
        until(lambda before=before: server.metric("prefix_cache_hits_total") > before)
        assert max(misses(learner, each, prompt).max() for each in completions) < TOLERANCE
        step(learner)
        assert misses(learner, completions[0], prompt).max() > TOLERANCE


def test_a_request_in_flight_keeps_its_adapter(server, connected):
    learner, sampler = connected
    learner.snapshot("old")
    step(learner)
    before = server.metric("generation_tokens_total")
    pending = sampler.submit([Prompt.of(PROMPT)], SamplingParams(max_tokens=500), 1)
    until(lambda: server.metric("generation_tokens_total") > before)
    sampler.update()
    assert not pending.done() and len(server.adapters()) == 2
    [[completion]] = pending.result()
    assert not completion.versions.any()
    assert misses(learner, completion, weights="old").max() < TOLERANCE < misses(learner, completion).max()


@pytest.mark.parametrize(
    ("other", "adapter", "words"),
    [
        ({"seed": 1}, lora(), "differ from the trained model's"),
        ({"intermediate_size": 256}, lora(), "does not fit the model"),
        ({}, lora(r=20), "--max-lora-rank 32"),
    ],
    ids=["weights", "shape", "rank"],
)
def test_a_server_that_does_not_fit_is_caught_at_the_start(server, tmp_path, other, adapter, words):
    learner = learner_of(save_servable(tmp_path / "other", **other), peft_config=adapter)
    with pytest.raises(InputError, match=words):
        VLLMSampler(learner, server.url, weights_dir=tmp_path, timeout=20).__enter__()


def test_a_server_that_applies_only_a_part_of_the_adapter_is_caught_at_the_start(model, tmp_path):
    with Real(model, "--dtype bfloat16 --enable-lora --lora-target-modules qkv_proj o_proj gate_up_proj") as server:
        with pytest.raises(InputError, match="down_proj"):
            VLLMSampler(learner_of(model, peft_config=lora()), server.url, weights_dir=tmp_path).__enter__()
        assert not server.adapters()


def test_a_folder_that_the_server_does_not_see_is_named(server, model, tmp_path, monkeypatch):
    pack = folders.AdapterSender.pack
    monkeypatch.setattr(folders.AdapterSender, "pack", lambda self: (pack(self), shutil.rmtree(self._folder))[0])
    with pytest.raises(InputError, match="does not see the weights"):
        VLLMSampler(learner_of(model, peft_config=lora()), server.url, weights_dir=tmp_path, timeout=20).__enter__()


def test_a_server_that_has_restarted_gets_the_adapter_again(server, connected):
    learner, sampler = connected
    step(learner)
    sampler.update()
    server.kill()
    server.start()
    completion = one(sampler)
    assert completion.versions.all() and misses(learner, completion).max() < TOLERANCE
