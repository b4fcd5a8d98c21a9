"""Stage 2: how fast the sampler is, with Qwen3-0.6B's shape."""

import asyncio
import copy
import time
from collections import Counter
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from floor import best_seconds, cache_bytes, copy_rate, decode_bytes
from random_models import random_model
from torch.profiler import ProfilerActivity, profile

from burnish import Sampler, SamplingParams
from gpu_cases.case import Case
from gpu_cases.fast_paths import fast_learner, measure_fast_paths
from gpu_cases.reference import lora, random_prompts

GROUP = 8
OVER_FLOOR = 1.5  # the most that a step of 256 rows may take, over the time to read what it needs
OVER_LONGEST = 1.1  # the most decoding steps in a rollout, over the tokens of its longest completion
ROOMY_GIB = {1024: 22, 4096: 70}  # by limit: cards with this much memory must meet that, as a 4090 and an H100 do


@dataclass(frozen=True)
class EndsAt(SamplingParams):
    """Stops at a length that the sampler cannot know in advance, as a real completion does."""

    length: int = 0

    def stops_at_last(self, tokens):
        return len(tokens) >= self.length


def completions_wanted(model, limit, small, seed=0):
    """256 pairs of a prompt and a length: groups of 8 on prompts of 300 tokens, with a median length of 500."""
    groups, prompt, median = (4, 40, 10) if small else (32, 300, 500)
    lengths = np.random.default_rng(0).lognormal(np.log(median), 0.7, (groups, GROUP)).astype(int).clip(1, limit)
    prompts = random_prompts(model, [prompt] * groups, seed)
    return [(prompt, int(length)) for prompt, group in zip(prompts, lengths, strict=True) for length in group]


def timed_together(sampler, requests):
    """The completions of concurrent requests, each a prompt and its params, and the seconds that they took."""

    async def gathered():
        return await asyncio.gather(*(sampler.sample(prompt, params) for prompt, params in requests))

    start = time.perf_counter()
    groups = asyncio.run(gathered())
    return [completion for (completion,) in groups], time.perf_counter() - start


def roll_out(check, learner, sampler, limit, seed, **options):
    """Each seed has prompts of its own, so that no rollout finds those of the last in the cache."""
    wanted = completions_wanted(learner.model, limit, check.small, seed)
    return timed_together(sampler, [(prompt, EndsAt(limit, length=length, **options)) for prompt, length in wanted])


def prepared(check, architecture="qwen3", **options):
    learner = fast_learner(random_model(architecture, small=check.small), **options)
    return learner, Sampler(learner.policy)


def card_gib():
    return torch.cuda.get_device_properties().total_memory / 2**30 if torch.cuda.is_available() else np.inf


def step_times(check, cached):
    """A step's time is the difference between two lengths of completion, so that prefill drops out."""
    cached, few, many = (cached // 16, 2, 10) if check.small else (cached, 16, 144)
    learner, sampler = prepared(check)
    policy, own = learner.policy, (few + many) // 2
    rate = copy_rate(policy.device)
    for rows in (256, 64, 8):
        # Each row sees `cached` tokens on average. The floor counts a group's prompt once.
        prompts = random_prompts(learner.model, [cached - own] * (rows // GROUP))
        distinct = len(prompts) * (cached - own) + rows * own
        if distinct * cache_bytes(policy) > card_gib() * 2**30 / 2:
            check.measure(f"rows_{rows}", "not run, as the cache would take over half of this card")
            continue
        short, long = (
            best_seconds(partial(sampler.generate, prompts, SamplingParams(length), GROUP), policy.device, tries=3)
            for length in (few, many)
        )
        step, floor = (long - short) / (many - few), decode_bytes(policy, distinct) / rate
        check.measure(f"rows_{rows}_over_floor", step / floor, at_most=OVER_FLOOR if rows == 256 else None)
        check.measure(f"rows_{rows}_step_ms", 1e3 * step, at_least=0)
        check.measure(f"rows_{rows}_floor_ms", 1e3 * floor)
    check.measure("preemptions", sampler.stats.preemptions, at_most=0)
    measure_fast_paths(check, learner, sampler)


def rollout(check, limit=1024, architecture="qwen3", adapter=False, **options):
    """The second of two rollouts, when everything has been compiled and captured."""
    learner, sampler = prepared(check, architecture, peft_config=lora(init_lora_weights=False) if adapter else None)
    _, first_seconds = roll_out(check, learner, sampler, limit, 0, **options)
    before = copy.copy(sampler.stats)
    completions, seconds = roll_out(check, learner, sampler, limit, 1, **options)
    lengths, steps = [len(each.tokens) for each in completions], sampler.stats.decode_steps - before.decode_steps
    most = OVER_LONGEST if card_gib() >= ROOMY_GIB[limit] else None
    check.measure("tokens_per_s", sum(lengths) / seconds)
    check.measure("steps_over_longest", steps / max(lengths), at_most=most)
    check.measure("graph_captures", sampler.stats.graph_captures - before.graph_captures, at_most=0)
    check.measure("preemptions", sampler.stats.preemptions - before.preemptions)
    check.measure("decode_steps", steps)
    check.measure("tokens", sum(lengths))
    check.measure("seconds", seconds)
    check.measure("first_rollout_seconds", first_seconds)
    measure_fast_paths(check, learner, sampler)


def turns(check):
    """Episodes of four turns, in which a later turn must compute little more than what was appended."""
    rows, prompt, said, appended, later = (8, 100, 8, 20, 3) if check.small else (256, 300, 64, 50, 3)
    learner, sampler = prepared(check)
    for seed in range(2):
        prompts, start = random_prompts(learner.model, [prompt] * rows, seed), time.perf_counter()
        with sampler.episodes():
            groups = sampler.generate(prompts, SamplingParams(said))
            before = sampler.stats.prefill_tokens
            for turn in range(later):
                results = random_prompts(learner.model, [appended] * rows, 2 + turn)
                parts = zip(prompts, groups, results, strict=True)
                prompts = [np.concatenate([earlier, reply.tokens, result]) for earlier, (reply,), result in parts]
                groups = sampler.generate(prompts, SamplingParams(said))
        seconds = time.perf_counter() - start
    check.measure("tokens_per_s", rows * said * (1 + later) / seconds)
    # The last page of a turn is seldom full, and its 16 tokens or fewer may be computed again.
    most = appended + 16 if card_gib() >= ROOMY_GIB[4096] else None
    check.measure("prefill_per_later_turn", (sampler.stats.prefill_tokens - before) / (rows * later), at_most=most)
    measure_fast_paths(check, learner, sampler)


def kernels(check):
    """Where a rollout's time goes. The host's share is the part of it in which no kernel runs."""
    learner, sampler = prepared(check)
    kind = learner.policy.device.type.upper()
    roll_out(check, learner, sampler, 1024, 0)
    _, seconds = roll_out(check, learner, sampler, 1024, 1)
    with profile(activities=[getattr(ProfilerActivity, kind)]) as profiler:
        roll_out(check, learner, sampler, 1024, 2)
    spent = Counter()
    # The profiler's own summary would take minutes for this many events.
    for event in profiler.profiler.kineto_results.events():
        if event.device_type().name == kind:
            spent[event.name()[:160]] += event.duration_ns() / 1e9
    check.measure("host_share", 1 - spent.total() / seconds)
    check.measure("kernels_seen", len(spent), at_least=1)
    check.measure("longest_kernels_ms", {name: round(1e3 * total, 2) for name, total in spent.most_common(10)})
    measure_fast_paths(check, learner, sampler)


_SHORT = "Memory limits"  # a small card may set requests aside, and the count of steps shows what it costs
CASES = {
    "step-256": Case(partial(step_times, cached=256)),
    "step-4096": Case(partial(step_times, cached=4096)),
    "rollout-1024": Case(rollout, expects=_SHORT),
    "rollout-4096": Case(partial(rollout, limit=4096), expects=_SHORT),
    "rollout-top-p": Case(partial(rollout, top_p=0.95), expects=_SHORT),
    "rollout-lora": Case(partial(rollout, adapter=True), expects=_SHORT),
    "rollout-experts": Case(partial(rollout, architecture="qwen3_moe"), expects=_SHORT),
    "turns": Case(turns, expects=_SHORT),
    "kernels": Case(kernels, expects=_SHORT),
}
