"""Whatever the scheduler does to a request, it gets the tokens that it would get alone."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest
import torch
from decoders import engine_sampler, generate_sampler, tokens_of
from hypothesis import given, settings
from hypothesis import strategies as st
from plain import forest, plain_logprobs, seeds
from tiny import tiny_model
from vision import picture, tiny_vlm

from burnish import InputError, Learner, Sampler, SamplingParams, Sequence
from burnish.model.memory.limits import DEVICES, EngineLimits
from burnish.objectives import CrossEntropy
from burnish.sampling.engine import Engine
from burnish.sampling.engine.kv_cache import CacheBudget

pytestmark = pytest.mark.device


@pytest.fixture(scope="module")
def policy(device):
    return Learner(tiny_model("gemma2", sliding_window=20), device=device, bf16=False).policy


def together(*calls):
    async def gather():
        return await asyncio.gather(*calls, return_exceptions=True)

    return asyncio.run(gather())


@settings(max_examples=8)
@given(
    seed=seeds,
    limits=st.builds(EngineLimits, st.integers(1, 24), st.integers(1, 5), st.booleans(), st.integers(5, 80)),
    pages=st.integers(0, 40),
)
def test_callers_that_share_prefixes_get_their_own_tokens_in_any_cache(policy, seed, limits, pages):
    rng = np.random.default_rng(seed)
    stem = rng.integers(4, 64, 50)
    calls = [
        (
            [*stem[: rng.choice([0, 16, 17, 33, 50])], *rng.integers(4, 6, rng.integers(1, 4))],
            SamplingParams(int(rng.integers(1, 30)), stop_tokens={0, 1}, seed=index),
            int(rng.choice([1, 3, 12])),
        )
        for index in range(5)
    ]
    sampler, plain = engine_sampler(policy, limits, pages=pages), generate_sampler(policy)
    expected = tokens_of(plain.generate([prompt], params, n)[0] for prompt, params, n in calls)

    async def later(delay, call):
        for _ in range(delay):
            await asyncio.sleep(0)
        return await sampler.sample(*call)

    with sampler.episodes():
        for _ in range(2):
            assert tokens_of(together(*(later(rng.integers(30), call) for call in calls))) == expected
            pool = sampler._decoder._scheduler.pages
            assert pool.num_free == pool.limit


def test_shared_prefixes_are_computed_once(policy):
    sampler, system = Sampler(policy), list(range(4, 36))
    sampler.generate([[*system, 1, 2, 3], [*system, 3, 2, 1, 1]], SamplingParams(3), 20)
    assert sampler.stats.prefill_tokens == len(system) + 2 + 3


def test_rows_are_admitted_by_the_pages_that_they_use_and_not_by_their_limit(policy):
    sampler = engine_sampler(policy, DEVICES["cpu"].engine, pages=100)
    [group] = sampler.generate([range(20, 40)], SamplingParams(4096, stop_tokens=range(16), seed=0), 32)
    assert sampler.stats.decode_steps == max(len(completion.tokens) for completion in group)


@pytest.mark.parametrize("architecture", ["qwen2_vl", "qwen3_vl"])
def test_a_prompt_with_images_is_chunked_shared_and_resumed_around_them(architecture, device):
    policy = Learner(tiny_vlm(architecture), device=device, bf16=False).policy
    start = picture(architecture, 0).then(range(10, 17)).then(picture(architecture, 1))
    prompts, params = [start.then([9]), start.then([8, 9]), start.then(range(10, 30))], SamplingParams(25, seed=0)
    sampler = engine_sampler(policy, EngineLimits(8, prefill_tokens=5), pages=11)
    assert tokens_of(sampler.generate(prompts, params, 3)) == tokens_of(
        generate_sampler(policy).generate(prompts, params, 3)
    )
    assert isinstance(sampler._decoder, Engine) and sampler.stats.preemptions


@pytest.mark.parametrize("make", [engine_sampler, generate_sampler])
def test_a_short_call_does_not_wait_for_another_callers_backlog(make, policy):
    sampler, limit = make(policy), 40

    async def run():
        backlog = [asyncio.ensure_future(sampler.sample([1, i], SamplingParams(limit), 256)) for i in range(8)]
        while not sampler.stats.decode_steps > 4:
            await asyncio.sleep(0)
        before = sampler.stats.decode_steps
        await sampler.sample([3], SamplingParams(4))
        assert not any(call.done() for call in backlog)
        return sampler.stats.decode_steps - before

    # `generate` cannot interrupt a batch, and nine callers' turns fill two.
    assert asyncio.run(run()) <= (16 if make is engine_sampler else 2 * limit)


def run_out_of_memory(model, when):
    """Raise in the last layer, after the first has written its keys and values."""
    calls = []

    def hook(_, args):
        calls.append(args[0].shape[:-1].numel())
        if when(len(calls), calls[-1]):
            raise torch.OutOfMemoryError

    return model.model.layers[-1].register_forward_pre_hook(hook)


@pytest.mark.parametrize("make", [engine_sampler, generate_sampler])
@pytest.mark.parametrize(
    "when", [lambda call, _: call in (1, 9, 12), lambda _, tokens: tokens > 300], ids=["now and then", "when large"]
)
def test_running_out_of_memory_sets_requests_aside_and_changes_no_token(make, when, policy, caplog):
    prompts, params = [np.arange(i, 200 + i) % 64 for i in range(4)], SamplingParams(20, stop_tokens={0}, seed=0)
    expected, sampler = generate_sampler(policy).generate(prompts, params, 3), make(policy)
    if policy.device.type == "cuda":
        pytest.skip("a replayed step runs no hook")
    with run_out_of_memory(policy.model, when):
        assert tokens_of(sampler.generate(prompts, params, 3)) == tokens_of(expected)
    assert sampler.stats.preemptions and "Memory limits" in caplog.text


@pytest.mark.parametrize("make", [engine_sampler, generate_sampler])
def test_a_request_that_runs_out_of_memory_alone_is_refused_and_the_others_finish(make, policy):
    sampler, params = make(policy), SamplingParams(5, seed=0)
    expected = sampler.generate([[1, 2]], params)
    with run_out_of_memory(policy.model, lambda _, tokens: tokens > 100):
        error, small = together(sampler.sample(np.ones(1200, dtype=int), params), sampler.sample([1, 2], params))
    assert isinstance(error, InputError) and "A prompt of 1,200 tokens" in str(error)
    assert tokens_of([small]) == tokens_of(expected)


@pytest.mark.parametrize("call", [1, 5], ids=["prefill", "decode"])
def test_running_out_of_memory_once_costs_little_and_leaves_later_callers_the_full_limits(call, policy):
    sampler = engine_sampler(policy, EngineLimits(64))
    with sampler.episodes(), run_out_of_memory(policy.model, lambda number, _: number == call):
        sampler.generate([[1, 2], [3, 4]], SamplingParams(40), 16)
        assert sampler.stats.decode_steps == 40
        sampler.generate([[1, 2]], SamplingParams(10), 64)
        assert sampler.stats.decode_steps == 50


def test_a_request_that_outgrows_the_usual_limit_does_not_copy_the_cache_for_every_page(policy):
    sampler, sizes = engine_sampler(policy, pages=0), []
    cache, grow = sampler._decoder._cache, sampler._decoder._cache.grow
    cache.grow = lambda num_pages: sizes.append(num_pages) or grow(num_pages)
    sampler.generate([[1, 2]], SamplingParams(400))
    assert sum(sizes) < 4 * sizes[-1]


def test_one_callers_nan_reaches_no_other(device):
    model = tiny_model()
    model.model.embed_tokens.weight.data[63] = torch.nan
    model.lm_head.weight.data[63] = 0
    sampler, params = Sampler(Learner(model, device=device, bf16=False).policy), SamplingParams(4, temperature=0)
    expected = sampler.generate([[5, 6]], params)
    with sampler._in_use():  # as on a busy server, where the cache lives on and its pages are reused
        with pytest.raises(InputError, match="not finite"):
            sampler.generate([[63] * 30], params)
        assert tokens_of(sampler.generate([[5, 6]], params)) == tokens_of(expected)


def test_only_a_request_that_cannot_fit_is_refused(policy, monkeypatch):
    sampler = engine_sampler(policy, pages=0)
    monkeypatch.setattr(CacheBudget, "_free_bytes", lambda self: 5 * self._cache.page_bytes)
    sizes = (
        r"does not fit in memory. Their keys and values take 0.0\d+ MiB, and there is room for 0.0195 MiB, or 80 tokens"
    )
    with pytest.raises(InputError, match=f"of 2 tokens with a completion of 100 {sizes}"):
        sampler.generate([[1, 2]], SamplingParams(100))
    assert not sampler.stats.decode_steps
    early, late = together(*(sampler.sample([1, 2], SamplingParams(100, stop_tokens=s)) for s in (range(32), [64])))
    assert early[0].finish_reason == "stop"
    with pytest.raises(InputError, match=f"with a completion of 79 {sizes}"):
        raise late


@pytest.mark.parametrize("limits", [device.engine for device in DEVICES.values()], ids=DEVICES)
def test_a_completion_that_spans_an_update_says_which_weights_wrote_each_token(limits, device):
    learner = Learner(tiny_model(), device=device, bf16=False)
    sampler, params = engine_sampler(learner.policy, limits), SamplingParams(60, seed=0)
    [[before]] = sampler.generate([[1, 2]], params)

    async def update():
        while sampler.stats.decode_steps < 70:
            await asyncio.sleep(0)
        learner.forward_backward(forest(0), CrossEntropy())
        learner.optim_step(learning_rate=0.1)

    [found], _ = together(sampler.sample([1, 2], params), update())
    [(start, version)] = found.updates
    assert (found.version, version) == (0, 1)
    np.testing.assert_allclose(found.logprobs[:start], before.logprobs[:start], atol=1e-5)
    after = plain_logprobs(learner.model, Sequence.from_completion([1, 2], found.tokens)).detach().cpu()
    np.testing.assert_allclose(found.logprobs[start:], after[start:], atol=3e-4)


def test_the_learner_takes_back_a_large_cache_and_leaves_a_small_one(device):
    learner = Learner(tiny_model(), device=device, bf16=False)
    sampler, params = Sampler(learner.policy), SamplingParams(5, seed=0)
    with sampler.episodes():
        sampler.generate([range(40)], params)
        learner.forward(forest(0))
        assert sampler._decoder._cache.nbytes
        learner.policy.idle_memory = sampler._decoder._cache.nbytes - 1
        learner.forward(forest(0))
        assert not sampler._decoder._cache.nbytes


@pytest.mark.parametrize("make", [engine_sampler, generate_sampler])
@pytest.mark.parametrize("options", [{}, {"temperature": 0}, {"top_p": 0.9}], ids=str)
def test_logits_that_are_not_finite_are_an_error_and_no_sample(make, options, device):
    model = tiny_model()
    model.lm_head.weight.data[5] = torch.nan
    sampler = make(Learner(model, device=device, bf16=False, layout="tree").policy)
    with pytest.raises(InputError, match="logits are not finite"):
        sampler.generate([[1, 2]], replace(SamplingParams(3), **options))
