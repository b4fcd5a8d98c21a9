import asyncio
import functools
from dataclasses import replace

import numpy as np
import pytest
import torch
from decoders import engine_sampler, generate_sampler, tokens_of
from hypothesis import given, settings
from hypothesis import strategies as st
from plain import forest, plain_logprobs, seeds
from tiny import ARCHITECTURES, tiny_model

from burnish import InputError, Learner, Sampler, SamplingParams, Sequence
from burnish.model.memory.limits import DEVICES, EngineLimits
from burnish.objectives import CrossEntropy

pytestmark = pytest.mark.device
STOPS = frozenset(range(4))


@functools.cache
def make_learner(architecture, device):
    return Learner(tiny_model(architecture), device=device, bf16=False)


def assert_plain_logprobs(model, prompts, groups, temperature=1.0):
    for prompt, group in zip(prompts, groups, strict=True):
        for completion in group:
            expected = plain_logprobs(model, Sequence.from_completion(prompt, completion.tokens), temperature)
            np.testing.assert_allclose(completion.logprobs, expected.detach().cpu(), atol=3e-4)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_logprobs_are_the_plain_models(architecture, device):
    learner = make_learner(architecture, device)
    prompts = [[7], *(sequence.tokens for sequence in forest(0, count=3))]
    params = SamplingParams(max_tokens=20, temperature=0.8, top_k=30, stop_tokens=STOPS)
    groups = Sampler(learner.policy).generate(prompts, params, n=3)
    assert_plain_logprobs(learner.model, prompts, groups, 0.8)


@pytest.mark.parametrize(
    ("architecture", "layout", "shares_prompt"),
    [("llama", None, True), ("llama", "packed", True), ("llama", "rows", True), ("lfm2", "rows", False)],
)
def test_the_decoder_depends_on_the_model_and_not_on_the_layout(architecture, layout, shares_prompt, device):
    """The engine computes a group's prompt once, and `generate` does so for each sample."""
    learner = Learner(tiny_model(architecture), device=device, bf16=False, layout=layout)
    sampler, prompts = Sampler(learner.policy), [range(20)]
    before = sampler.stats.prefill_tokens
    assert_plain_logprobs(learner.model, prompts, sampler.generate(prompts, SamplingParams(5), n=4))
    assert sampler.stats.prefill_tokens - before == (19 if shares_prompt else 80)
    assert learner.policy.layout == (layout or "tree")


def test_a_fork_has_random_numbers_of_its_own():
    policy = make_learner("llama", "cpu").policy
    sampler, request = Sampler(policy), ([[1, 2]], SamplingParams(8))
    forked = tokens_of(sampler.fork(1).generate(*request))
    assert forked == tokens_of(Sampler(policy, seed=1).generate(*request))
    assert tokens_of(sampler.generate(*request)) == tokens_of(Sampler(policy).generate(*request)) != forked


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "gpt2"])
@pytest.mark.parametrize(
    ("limits", "pages"),
    [
        (DEVICES["cpu"].engine, None),
        (DEVICES["cuda"].engine, None),
        (EngineLimits(5), 14),
        (EngineLimits(7, 4, True, 24), 18),
    ],
    ids=["cpu", "cuda", "few pages", "few pages, several steps at once"],
)
@settings(max_examples=3)
@given(seed=seeds, n=st.integers(1, 9), penalty=st.sampled_from([1.0, 1.3]))
def test_the_engine_writes_what_generate_writes(architecture, limits, pages, device, seed, n, penalty):
    policy = make_learner(architecture, device).policy
    prompts = [sequence.tokens for sequence in forest(seed, count=4)]
    params = SamplingParams(70, repetition_penalty=penalty, stop_tokens=frozenset({0, 1}), seed=seed)
    fast = engine_sampler(policy, limits, pages=pages).generate(prompts, params, n)
    assert tokens_of(fast) == tokens_of(generate_sampler(policy).generate(prompts, params, n))


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_concurrent_requests_get_what_they_get_alone(architecture, device):
    sampler = Sampler(make_learner(architecture, device).policy)
    variants = [{}, {"temperature": 0}, {"top_p": 0.5, "max_tokens": 40}, {"repetition_penalty": 2.0}, {"min_p": 0.2}]
    requests = [
        (range(1, 3 + 4 * i), replace(SamplingParams(12, stop_tokens=STOPS, seed=i), **variant), i + 1)
        for i, variant in enumerate(variants)
    ]

    async def together():
        return await asyncio.gather(*(sampler.sample(*request) for request in requests))

    alone = [sampler.generate([prompt], params, n)[0] for prompt, params, n in requests]
    assert tokens_of(asyncio.run(together())) == tokens_of(alone)


def test_groups_wait_their_turn_when_the_cache_would_outgrow_memory(device, caplog):
    policy = Learner(tiny_model(), device=device, bf16=False).policy
    prompts, params = [range(n, 30) for n in range(6)], SamplingParams(20, stop_tokens=STOPS, seed=0)
    expected = tokens_of(Sampler(policy).generate(prompts, params, 3))
    assert "Memory limits" not in caplog.text
    policy.spare_memory = 100_000
    assert tokens_of(Sampler(policy).generate(prompts, params, 3)) == expected
    assert "Memory limits" in caplog.text


def test_a_cancelled_request_leaves_the_others_whole(device):
    sampler = Sampler(make_learner("llama", device).policy)
    params = SamplingParams(60, seed=0)

    async def run():
        doomed, kept = (asyncio.ensure_future(sampler.sample(prompt, params, 2)) for prompt in ([1, 2], [3, 4, 5]))
        for _ in range(2):
            await asyncio.sleep(0)
        assert doomed.cancel()
        return await kept

    assert tokens_of([asyncio.run(run())]) == tokens_of(sampler.generate([[3, 4, 5]], params, 2))


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_a_stop_is_kept_and_none_is_written_in(architecture, device):
    sampler = Sampler(make_learner(architecture, device).policy)
    params = SamplingParams(max_tokens=3, seed=1)
    [[cut]] = sampler.generate([[1, 2]], params)
    assert (len(set(cut.tokens)), cut.finish_reason) == (3, "length")
    for length in (2, 3):
        [[stopped]] = sampler.generate([[1, 2]], replace(params, stop_tokens={99, cut.tokens[length - 1]}))
        assert (stopped.tokens.tolist(), stopped.finish_reason) == (cut.tokens[:length].tolist(), "stop")


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_the_models_generation_config_is_not_inherited(architecture, device):
    model = tiny_model(architecture)
    model.generation_config.update(do_sample=True, top_k=1, repetition_penalty=5.0, eos_token_id=list(range(30)))
    learner = Learner(model, device=device, bf16=False)
    groups = Sampler(learner.policy).generate([[1, 2]], SamplingParams(8), n=4)
    assert len({tuple(tokens) for tokens in tokens_of(groups)[0]}) == 4
    assert_plain_logprobs(model, [[1, 2]], groups)
    assert model.generation_config.top_k == 1


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_a_prompt_sampled_before_an_update_gets_the_new_weights(architecture, device):
    learner = Learner(tiny_model(architecture), device=device, bf16=False)
    sampler, prompts = Sampler(learner.policy), [range(20)]
    assert sampler.generate(prompts, SamplingParams(4))[0][0].version == 0
    learner.forward_backward(forest(0), CrossEntropy())
    learner.optim_step(learning_rate=0.1)
    groups = sampler.generate(prompts, SamplingParams(4))
    assert groups[0][0].version == 1
    assert_plain_logprobs(learner.model, prompts, groups)


def test_samples_follow_the_models_distribution(device):
    learner = make_learner("llama", device)
    [group] = Sampler(learner.policy).generate([[1, 2, 3]], SamplingParams(1, temperature=0.7), n=4000)
    counts = np.bincount([completion.tokens[0] for completion in group], minlength=64)
    logits = learner.model(torch.tensor([[1, 2, 3]], device=device)).logits[0, -1].detach().cpu()
    expected = 4000 * (logits / 0.7).softmax(-1).numpy()
    assert np.all(np.abs(counts - expected) < 4 * np.sqrt(expected) + 2)


def test_a_table_of_positions_ends_a_completion(device):
    sampler = Sampler(Learner(tiny_model("gpt2", n_positions=16), device=device).policy)
    groups = sampler.generate([range(10), range(3)], SamplingParams(100))
    assert [(len(c.tokens), c.finish_reason) for [c] in groups] == [(6, "length"), (13, "length")]
    with pytest.raises(InputError, match="16 positions"):
        sampler.generate([range(16)], SamplingParams())


@pytest.mark.parametrize(("prompt", "message"), [([], "at least one token"), ([1, 64], "token id 64")])
def test_bad_prompts_are_refused(prompt, message):
    with pytest.raises(InputError, match=message):
        Sampler(make_learner("llama", "cpu").policy).generate([prompt], SamplingParams())
