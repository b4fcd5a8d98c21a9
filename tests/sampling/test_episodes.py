"""Later turns that go on from kept keys and values, against turns that are computed afresh."""

import asyncio

import numpy as np
import pytest
from decoders import engine_sampler
from plain import forest
from tiny import tiny_model
from vision import picture, tiny_vlm

from burnish import Learner, Sampler, SamplingParams
from burnish.model.memory.limits import DEVICES, EngineLimits
from burnish.objectives import CrossEntropy
from burnish.sequence import Prompt

pytestmark = pytest.mark.device


async def episode(sampler, prompt, number, observations):
    logprobs = []
    for turn, observation in enumerate(observations):
        params = SamplingParams(9, stop_tokens=frozenset(range(8)), seed=10 * number + turn)
        [completion] = await sampler.sample(prompt, params)
        await asyncio.sleep(0.002 * (number % 3))
        prompt = prompt.then(completion.tokens).then(observation)
        logprobs += completion.logprobs.tolist()
    return prompt.tokens.tolist(), logprobs


def play(sampler, prompts, observations):
    async def together():
        return await asyncio.gather(*(episode(sampler, p, n, observations) for n, p in enumerate(prompts * 3)))

    return asyncio.run(together())


def assert_kept_equals_afresh(learner, prompts, observations, limits=None):
    """Returns the number of tokens that went through the model in each way."""
    sampler, counts = engine_sampler(learner.policy, limits) if limits else Sampler(learner.policy), []
    learner.model.get_input_embeddings().register_forward_hook(lambda _, args, __: counts.append(args[0].numel()))
    with sampler.episodes():
        kept = play(sampler, prompts, observations)
    num_kept = sum(counts)
    for (tokens, logprobs), (plain_tokens, plain) in zip(kept, play(sampler, prompts, observations), strict=True):
        assert tokens == plain_tokens
        np.testing.assert_allclose(logprobs, plain, atol=3e-4)
    return num_kept, sum(counts) - num_kept


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "gpt2", "gpt_oss"])
@pytest.mark.parametrize("limits", [DEVICES["cpu"].engine, DEVICES["cuda"].engine, EngineLimits(4)], ids=str)
def test_a_later_turn_computes_only_what_was_appended(architecture, limits, device):
    learner = Learner(tiny_model(architecture), device=device, bf16=False)
    prompts, observations = [Prompt.of(range(10, 60)), Prompt.of([9])], [[11, 12, 13], [], range(20, 50), [14], []]
    kept, afresh = assert_kept_equals_afresh(learner, prompts, observations, limits)
    assert kept < afresh / (2 if limits.steps_per_launch == 1 else 1)


@pytest.mark.parametrize("architecture", ["qwen2_vl", "gemma3"])
@pytest.mark.parametrize("first", [True, False], ids=["image first", "text first"])
def test_images_in_prompts_and_observations(architecture, first, device):
    learner = Learner(tiny_vlm(architecture), device=device, bf16=False)
    prompts = [picture(architecture, seed).then([9]) for seed in (0, 2)] if first else [Prompt.of([9, 10])]
    observations = [[11, 12], picture(architecture, 1).then([13]), [14, 15], []]
    if architecture == "gemma3" and not first:  # requests that were under way go on in `generate`
        assert len(play(Sampler(learner.policy), prompts, observations)) == 3
        assert learner.policy.layout == "rows"
    assert_kept_equals_afresh(learner, prompts, observations)


def test_nothing_kept_outlives_its_weights(device):
    learner = Learner(tiny_model(), device=device, bf16=False)
    sampler, params = Sampler(learner.policy), SamplingParams(5, seed=0)
    with sampler.episodes():
        [[first]] = sampler.generate([[1, 2, 3]], params)
        learner.forward_backward(forest(0), CrossEntropy())
        learner.optim_step(learning_rate=0.1)
        [[second]] = sampler.generate([[1, 2, 3, *first.tokens, 4]], params)
    [[expected]] = Sampler(learner.policy).generate([[1, 2, 3, *first.tokens, 4]], params)
    np.testing.assert_allclose(second.logprobs, expected.logprobs, atol=1e-5)


def test_a_request_that_waits_through_an_update_gets_the_new_weights(device):
    learner = Learner(tiny_model(), device=device, bf16=False)
    sampler, params = Sampler(learner.policy), SamplingParams(5, seed=0)

    async def update_while_waiting(prompt):
        request = asyncio.ensure_future(sampler.sample(prompt, params))
        await asyncio.sleep(0)
        learner.forward_backward(forest(0), CrossEntropy())
        learner.optim_step(learning_rate=0.1)
        return await request

    with sampler.episodes():
        prompt = [1, 2, 3, *sampler.generate([[1, 2, 3]], params)[0][0].tokens, 4]
        [found] = asyncio.run(update_while_waiting(prompt))
    np.testing.assert_allclose(found.logprobs, sampler.generate([prompt], params)[0][0].logprobs, atol=1e-5)


def test_episodes_run_on_any_loop_and_without_room_to_keep_anything(device):
    policy = Learner(tiny_model(), device=device, bf16=False).policy
    policy.spare_memory = -(2**20)
    sampler, params = Sampler(policy), SamplingParams(3, seed=0)
    with sampler.episodes(), asyncio.Runner() as first, asyncio.Runner() as second:
        found = [runner.run(asyncio.wait_for(sampler.sample([1, 2], params), 30)) for runner in (first, second)]
    assert found[0][0].tokens.tolist() == found[1][0].tokens.tolist()
