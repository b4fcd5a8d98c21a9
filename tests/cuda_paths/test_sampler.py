"""The engine at real sizes: how many steps a rollout takes, and what each step asks of the card."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from cuda_paths.counters import GIB, MIB, counting
from cuda_paths.shapes import CUDA, chats, shaped_model

from burnish import InputError, Learner, Sampler, SamplingParams
from burnish.kernels.selection import Kernels
from burnish.objectives import CrossEntropy
from burnish.sampling.choice import CompiledChoice, SamplingTensors, choose
from burnish.sampling.engine.graphs import graph_sizes
from burnish.sampling.request import Request
from burnish.sequence import Prompt

SHORT_OF_MEMORY = "Memory limits how many completions"
ROLLOUTS = [("H100", 1024), ("H100", 4096), ("4090", 1024)]


@dataclass(frozen=True)
class Scripted(SamplingParams):
    """Every token read from this card is 0, so a completion's length is drawn when its first token arrives."""

    def __post_init__(self):
        object.__setattr__(self, "_rng", np.random.default_rng(0))
        object.__setattr__(self, "_lengths", {})

    def stops_at_last(self, tokens):
        if len(tokens) == 1:
            self._lengths[id(tokens)] = self._rng.lognormal(np.log(500), 0.7)
        return len(tokens) >= self._lengths[id(tokens)]


def learner_of(name="qwen3-0.6b", **changes):
    return Learner(shaped_model(name, **changes), compile=False)


def prompts(count, length=300):
    return [np.full(length, index + 1) for index in range(count)]


def train(learner):
    learner.forward_backward(chats(8, 1024, 1024), CrossEntropy())
    learner.optim_step(learning_rate=1e-6)


@pytest.mark.parametrize(
    "limit",
    [pytest.param(limit, marks=pytest.mark.card(card), id=f"{card}-{limit}") for card, limit in ROLLOUTS],
)
def test_a_rollout_takes_as_many_steps_as_its_longest_completion_has_tokens(limit):
    """256 completions with a median of 500 tokens, before and after the optimizer has taken its memory."""
    learner = learner_of()
    sampler, params = Sampler(learner.policy), Scripted(limit)
    for rollout in range(2):
        resident = torch.cuda.memory_allocated()
        with counting() as counts:
            groups = sampler.generate(prompts(32), params, 8)
        longest = max(len(completion.tokens) for group in groups for completion in group)
        print(f"{counts.replays} steps for {longest} tokens, and {counts.captures} captures")
        assert longest <= counts.replays <= 1.1 * longest
        assert counts.captures == (0 if rollout else len(graph_sizes(256)))
        assert torch.cuda.memory_allocated() - resident < 100 * MIB
        train(learner)
    assert sampler.stats.preemptions == 0
    assert sampler.stats.prefill_tokens == 2 * 32 * 299


@pytest.mark.card("4090")
@pytest.mark.warns(SHORT_OF_MEMORY)
def test_a_group_that_outgrows_the_card_is_finished_in_parts():
    """At their limit, these completions have 28 GiB of keys and values."""
    sampler = Sampler(learner_of().policy)
    [group] = sampler.generate(prompts(1), SamplingParams(16384), 16)
    assert [len(completion.tokens) for completion in group] == [16384] * 16
    assert sampler.stats.preemptions > 0
    assert sampler.stats.decode_steps < 1.5 * 16384
    assert torch.cuda.memory_stats()["num_alloc_retries"] == 0


@pytest.mark.card("4090")
@pytest.mark.warns(SHORT_OF_MEMORY)
def test_memory_that_is_taken_away_during_a_rollout_loses_no_request():
    sampler, taken = Sampler(learner_of().policy), []

    async def crowd():
        while not sampler.stats.decode_steps:
            await asyncio.sleep(0)
        torch.cuda.empty_cache()
        taken.append(torch.empty(torch.cuda.mem_get_info()[0] - GIB, dtype=torch.uint8, device=CUDA))

    async def run():
        return await asyncio.gather(sampler.sample(prompts(1)[0], SamplingParams(1024), 32), crowd())

    group, _ = asyncio.run(run())
    assert [len(completion.tokens) for completion in group] == [1024] * 32
    assert sampler.stats.preemptions > 0


@pytest.mark.card("4090")
def test_a_request_that_can_never_fit_is_refused_before_any_work():
    sampler = Sampler(learner_of().policy)
    with (
        counting() as counts,
        pytest.raises(InputError, match=r"completion of 400,000 .* take 42\.8 GiB, .* 1\d\.\d GiB"),
    ):
        sampler.generate(prompts(1), SamplingParams(400_000))
    assert counts.launches == 0


@pytest.mark.card("4090")
def test_training_between_two_turns_gets_the_caches_memory_back():
    learner = learner_of()
    sampler, resident = Sampler(learner.policy), torch.cuda.memory_allocated()
    with sampler.episodes():
        sampler.generate(prompts(128, 1000), SamplingParams(2))
        assert torch.cuda.memory_allocated() - resident > 13 * GIB
        train(learner)


@pytest.mark.parametrize("compile", [False, True], ids=["plain", "compiled"])
def test_a_step_copies_no_cache_and_never_waits(compile):
    """The layer's cache has 1 GiB. A step takes cuBLAS's workspace of 33 MiB, and few logits here."""
    policy = learner_of(num_hidden_layers=1, vocab_size=2048).policy
    if compile:  # without the learner's trials, which would compile the layer for training too
        policy.kernels = Kernels(
            forwards={layer: torch.compile(layer.forward, dynamic=True) for layer in policy.layers}
        )
    sampler = Sampler(policy)
    runner, steps = sampler._decoder._runner, []
    step = runner._step

    def counted(*arguments):
        with counting() as counts:
            hidden = step(*arguments)
        if torch.cuda.is_current_stream_capturing():
            steps.append(counts)
        return hidden

    runner._step = counted
    sampler.generate(prompts(64, 4096), SamplingParams(8))
    assert len(steps) == len(graph_sizes(64))
    for counts in steps:
        assert counts.allocated < 64 * MIB and counts.copied < MIB
        assert counts.waits == 0
    assert steps[0].triton_launches >= (8 if compile else 2)
    if compile:  # other counts of rows, lengths and kinds of pass are served by the same code
        with counting() as counts:
            sampler.generate([[1, 2], *prompts(100, 77)], SamplingParams(30), 2)
            sampler.generate([[1, 2]], SamplingParams(3))
        assert counts.compiles == 0


CHOICES = {"plain": {}, "top_p": {"top_p": 0.95}, "greedy": {"temperature": 0}, "penalty": {"repetition_penalty": 1.1}}
ALL_CHOICES = {"top_k": 20, "top_p": 0.95, "min_p": 0.01}


def choice_of_256_rows(function, **options):
    request = Request(Prompt.of([1]), SamplingParams(**options), 1, np.random.default_rng(0))
    settings = SamplingTensors.of([request] * 256, 151936, CUDA)
    arguments = torch.empty(256, 151936, device=CUDA), settings, torch.empty(256, 1, dtype=torch.float64, device=CUDA)
    function(*arguments)
    with counting() as counts:
        function(*arguments)
    print(f"{counts.allocated / MIB:.0f} MiB, {counts.launches} launches")
    return counts


@pytest.mark.parametrize("options", [*CHOICES.values(), ALL_CHOICES], ids=[*CHOICES, "all"])
def test_choosing_tokens_is_light(options):
    counts = choice_of_256_rows(choose, **options)
    assert counts.allocated <= 300 * MIB and counts.waits == 0


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"top_p": 0.95}, ALL_CHOICES | {"repetition_penalty": 1.1}], ids=["top_p", "all"])
def test_choosing_tokens_is_light_when_compiled(options):
    project = learner_of(num_hidden_layers=1).policy.backbone.project
    counts = choice_of_256_rows(CompiledChoice(project), **options)
    assert counts.allocated <= 300 * MIB and counts.waits == 0 and counts.triton_launches


@pytest.mark.warns("cannot be replayed as a graph.*waits for the device")
def test_a_step_that_cannot_be_captured_leaves_the_process_whole():
    """The model reads a tensor on the host, as long RoPE does in some releases of transformers."""
    learner = learner_of(num_hidden_layers=1)
    learner.model.model.norm.register_forward_pre_hook(lambda _, args: args[0].sum().item() or None)
    sampler = Sampler(learner.policy)
    with counting() as counts:
        [group] = sampler.generate(prompts(1, 40), SamplingParams(4), 4)
    assert [len(completion.tokens) for completion in group] == [4] * 4
    assert counts.captures == 0
    torch.nn.functional.dropout(torch.ones(9, device=CUDA))
    reserved = torch.cuda.memory_reserved()
    torch.empty(8 * GIB, dtype=torch.uint8, device=CUDA)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= reserved


def test_another_threads_use_of_the_card_neither_fails_nor_stops_a_capture():
    """Tools and rewards run on threads of their own while the sampler works."""
    learner = learner_of(num_hidden_layers=1)
    sampler, value = Sampler(learner.policy), torch.zeros(1, device=CUDA)
    with ThreadPoolExecutor(1) as pool, counting() as counts:
        learner.model.model.norm.register_forward_pre_hook(lambda *_: pool.submit(value.item).result() or None)
        sampler.generate(prompts(1, 40), SamplingParams(4), 2)
    assert counts.captures == 1 and counts.replays >= 4


@pytest.mark.card("H100")
def test_graphs_leave_no_workspace_for_other_graphs_to_share():
    """cuBLAS keeps 32 MiB for each stream, which torch frees when it destroys any graph that was captured there."""
    sampler = Sampler(learner_of(num_hidden_layers=1).policy)
    sampler.generate(prompts(1, 40), SamplingParams(4), 2)
    blocks = [block for segment in torch.cuda.memory_snapshot() if segment["stream"] for block in segment["blocks"]]
    assert {block["state"] for block in blocks if block["size"] >= 32 * MIB} == {"inactive"}
