"""Full weights on a real fp32 server. The tests share one, as runs may."""

import shutil

import numpy as np
import pytest
from peft import LoraConfig
from vllm_server.measuring import PROMPT, assert_on_policy, gaps, grpo, learner_of, misses, one, step
from vllm_server.real import Real, save_servable
from vllm_stand_in import until

from burnish import InputError, Sampler, SamplingParams, VLLMSampler
from burnish.sampling.vllm import folders
from burnish.sequence import Prompt


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_servable(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def server(model):
    with Real(model) as server:
        yield server


@pytest.fixture
def connected(server, model, tmp_path):
    with VLLMSampler(learner := learner_of(model), server.url, weights_dir=tmp_path, timeout=600) as sampler:
        yield learner, sampler


def test_grpo_trains_on_the_weights_of_each_step(server, model, tmp_path):
    assert_on_policy(grpo(server, model, tmp_path), 1e-3, "tiny, full, fp32")


@pytest.mark.parametrize(
    ("adapter", "transfer"),
    [(LoraConfig(target_modules="all-linear"), "merged"), (LoraConfig(use_dora=True), "folder")],
)
def test_grpo_trains_on_an_adapter_that_is_merged_for_the_server(server, model, tmp_path, adapter, transfer):
    trainer = grpo(server, model, tmp_path, peft_config=adapter, vllm_weight_transfer=transfer, learning_rate=3e-3)
    assert_on_policy(trainer, 1e-3, f"tiny, adapter sent {transfer}, fp32")


def test_sampling_runs_ahead_by_two_steps_at_most(server, model, tmp_path):
    trainer, ages = grpo(server, model, tmp_path, max_staleness=2, max_steps=6), set()
    for number, sequences in enumerate(trainer.steps):
        fits = np.array([gaps(trainer, sequences, version) < 1e-3 for version in range(number, -1, -1)])
        assert fits[:3].any(0).all(), "no weights of the last three steps wrote this token"
        ages |= set(fits.argmax(0).tolist())
    assert max(ages) > 0, "nothing ran ahead"


def test_the_prefix_cache_is_used_and_gives_no_stale_logprobs(server, connected):
    (learner, sampler), prompt = connected, PROMPT * 30
    for _ in range(3):
        before = server.metric("prefix_cache_hits_total")
        completions = [one(sampler, prompt), one(sampler, prompt)]
        until(lambda before=before: server.metric("prefix_cache_hits_total") > before)
        assert max(misses(learner, each, prompt).max() for each in completions) < 1e-3
        step(learner)
        assert misses(learner, completions[0], prompt).max() > 1e-2


def test_an_update_under_a_request_gives_each_token_its_own_version(server, connected):
    learner, sampler = connected
    learner.snapshot("old")
    step(learner)
    before = server.metric("generation_tokens_total")
    pending = sampler.submit([Prompt.of(PROMPT)], SamplingParams(max_tokens=500), 2)
    until(lambda: server.metric("generation_tokens_total") > before)
    sampler.update()
    for completion in pending.result()[0]:
        is_new = completion.versions == 1
        assert set(completion.versions.tolist()) == {0, 1} and (np.diff(completion.versions) >= 0).all()
        new, old = misses(learner, completion), misses(learner, completion, weights="old")
        print(f"\nGAP in flight: {(~is_new).sum()} old tokens {old[~is_new].max():.2g}, new {new[is_new].max():.2g}")
        assert np.where(is_new, new, old).max() < 1e-3 < np.where(is_new, old, new).mean()


def test_it_samples_and_stops_as_the_built_in_sampler_does(connected):
    learner, sampler = connected
    greedy = SamplingParams(max_tokens=30, temperature=0, repetition_penalty=1.3)
    written = one(Sampler(learner.policy), params=greedy).tokens.tolist()
    assert one(sampler, params=greedy).tokens.tolist() == written
    stopped = one(sampler, params=SamplingParams(30, 0, repetition_penalty=1.3, stop_tokens={written[5]}))
    assert (stopped.tokens.tolist(), stopped.finish_reason) == (written[: written.index(written[5]) + 1], "stop")
    [group] = sampler.generate([PROMPT], SamplingParams(max_tokens=40, temperature=0.7), n=40)
    assert len({tuple(each.tokens) for each in group}) == 40 and any(0 in each.tokens[:-1] for each in group)
    assert max(misses(learner, each, temperature=0.7).max() for each in group) < 1e-3


@pytest.mark.parametrize("length", [500, 512])
def test_a_context_that_is_too_short_is_named(connected, length):
    with pytest.raises(InputError, match=f"--max-model-len {length + 20} or more"):
        one(connected[1], [5] * length, SamplingParams(max_tokens=20))


def test_a_folder_that_the_server_does_not_see_is_named_and_costs_it_nothing(server, model, tmp_path, monkeypatch):
    pack, before = folders.FullModelSender.pack, server.logprobs(PROMPT)
    monkeypatch.setattr(folders.FullModelSender, "pack", lambda self: (pack(self), shutil.rmtree(self._folder))[0])
    with pytest.raises(InputError, match="does not see the weights"):
        VLLMSampler(learner_of(model), server.url, weights_dir=tmp_path).__enter__()
    assert np.allclose(server.logprobs(PROMPT), before, atol=1e-5)


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 2.0}}, "differ from the trained model's"),
        ({"num_hidden_layers": 3}, "cannot load the trained model's weights"),
    ],
    ids=["config", "shape"],
)
def test_a_server_of_another_model_is_caught_at_the_start(server, tmp_path, other, words):
    learner = learner_of(save_servable(tmp_path / "other", initializer_range=0.15, **other))
    with pytest.raises(InputError, match=words):
        VLLMSampler(learner, server.url, weights_dir=tmp_path).__enter__()


def test_a_server_that_is_killed_under_a_request_is_brought_up_to_date_when_it_returns(server, connected):
    learner, sampler = connected
    step(learner)
    sampler.update()
    before = server.metric("generation_tokens_total")
    pending = sampler.submit([Prompt.of(PROMPT)], SamplingParams(max_tokens=500), 1)
    until(lambda: server.metric("generation_tokens_total") > before)
    server.kill()
    assert not pending.done()
    step(learner)
    sampler.update()
    server.start()
    [[completion]] = pending.result()
    assert completion.versions.tolist() == [2] * 500 and misses(learner, completion).max() < 1e-3
