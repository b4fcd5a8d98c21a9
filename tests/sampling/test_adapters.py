"""LoRA merged for decoding: it computes what the learner computes, and leaves to peft what it cannot merge."""

import peft
import pytest
import torch
from tiny import tiny_model

from burnish import Learner, Sampler, SamplingParams, Sequence
from burnish.model.layers import attached
from burnish.objectives import CrossEntropy
from burnish.sampling.engine.adapters import MergedAdapters, adapted_layers, adapter_settings

TOKENS = torch.tensor([[5, 9, 2, 31, 7]])


def adapted(architecture="llama", *, bf16=False, fp16=False, spread=0.1, shape=None, **options):
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 12, "target_modules": "all-linear"} | options)
    learner = Learner(tiny_model(architecture, **shape or {}), peft_config=config, device="cpu", bf16=bf16, fp16=fp16)
    with torch.no_grad():
        for name, parameter in learner.policy.model.named_parameters():
            if ".lora_B." in name or ".lora_embedding_A." in name or name.endswith("base_layer.bias"):
                parameter.normal_(0, spread)
    learner.policy.weights.refresh()
    return learner


@torch.inference_mode()
def merged(policy):
    with policy.running():
        return MergedAdapters(policy)


@torch.inference_mode()
def logprobs(policy, adapters=None):
    with policy.running(own_attention=True):
        if adapters:
            adapters.refresh()
        with attached("forward", adapters.forwards if adapters else {}):
            return policy.backbone.plain(TOKENS).float().log_softmax(-1)


def merged_weights(adapters):
    return [forward.__self__.weight for forward in adapters.forwards.values()]


@pytest.mark.parametrize(("bf16", "limit"), [(False, 1e-4), (True, 0.15)], ids=["fp32", "bf16"])
def test_the_copy_follows_the_learner_in_place(bf16, limit):
    learner = adapted(bf16=bf16, shape={"attention_bias": True}, rank_pattern={"q_proj": 2}, use_rslora=True)
    policy, adapters, addresses = learner.policy, merged(learner.policy), set()
    frozen = {name: p.clone() for name, p in policy.model.named_parameters() if not p.requires_grad}
    for _ in range(2):
        found = logprobs(policy, adapters)
        assert (found - logprobs(policy)).abs().mean() < limit
        addresses |= {weight.data_ptr() for weight in merged_weights(adapters)}
        learner.forward_backward([Sequence.from_completion([5], [9, 2]).with_columns(weights=1)], CrossEntropy())
        learner.optim_step(learning_rate=0.05)
        assert (found - logprobs(policy)).abs().mean() > 2 * limit, "a stale copy would have passed"
    assert len(addresses) == 14
    assert all(torch.equal(policy.model.get_parameter(name), before) for name, before in frozen.items())


@pytest.mark.parametrize("options", [{"bf16": True, "spread": 1e-4}, {"fp16": True, "spread": 1.25e-5}], ids=str)
def test_a_young_adapter_survives_in_16_bits_on_average(options):
    policy = adapted(**options, shape={"hidden_size": 256, "intermediate_size": 512}).policy
    adapters = merged(policy)
    base = torch.cat([layer.base_layer.weight.flatten() for layer in adapters.forwards]).to(policy.dtype).double()
    update = torch.cat([layer.get_delta_weight("default").detach().flatten() for layer in adapters.forwards]).double()

    def share_kept(weights):
        return float((weights.double() - base) @ update / (update @ update))

    assert share_kept(torch.cat([weight.flatten() for weight in merged_weights(adapters)])) == pytest.approx(
        1, abs=0.03
    )
    assert share_kept((base + update).to(policy.dtype)) < 0.2


def test_the_rounding_repeats_and_draws_from_no_global_generator():
    policy = adapted(bf16=True).policy
    adapters, state = merged(policy), torch.get_rng_state()
    first = logprobs(policy, adapters)
    policy.weights.refresh()
    assert torch.equal(logprobs(policy, adapters), first)
    assert torch.equal(logprobs(policy, merged(policy)), first)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_snapshot_is_merged_from_its_own_weights():
    learner = adapted()
    learner.policy.weights.snapshot("then")
    learner.forward_backward([Sequence.from_completion([5], [9, 2]).with_columns(weights=1)], CrossEntropy())
    learner.optim_step(learning_rate=0.05)
    then = learner.policy.under("then")
    torch.testing.assert_close(logprobs(then, merged(then)), logprobs(then), atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("architecture", "options", "num_merged"),
    [
        ("llama", {"use_dora": True}, 0),
        ("llama", {"lora_bias": True}, 0),
        ("llama", {"target_modules": ["embed_tokens", "lm_head", "q_proj"]}, 2),
        ("qwen3_moe", {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj"]}, 2),
        ("gpt2", {}, 0),
    ],
    ids=["DoRA", "a bias", "embeddings", "experts", "Conv1D"],
)
def test_what_is_not_plain_lora_is_left_to_peft(architecture, options, num_merged):
    policy = adapted(architecture, **options).policy
    adapters = merged(policy)
    torch.testing.assert_close(logprobs(policy, adapters), logprobs(policy), atol=1e-4, rtol=0)
    assert len(adapters.forwards) == num_merged


def test_switching_adapters_is_followed_and_shows_in_their_settings():
    policy = adapted().policy
    model, adapters, seen = policy.model, merged(policy), [None]

    def follows():
        seen.append(adapter_settings(adapted_layers(model)))
        assert seen[-1] != seen[-2]
        torch.testing.assert_close(logprobs(policy, adapters), logprobs(policy), atol=1e-4, rtol=0)
        return len(adapters.forwards)

    assert follows() == 14
    with model.disable_adapter():
        assert follows() == 0
    assert follows() == 14
    with peft.helpers.rescale_adapter_scale(model, 0.5):
        assert follows() == 14
    model.add_adapter("other", peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))
    model.base_model.set_adapter(["default", "other"])
    assert follows() == 0


def test_nothing_is_merged_where_memory_is_short():
    policy = adapted().policy
    policy.spare_memory = 2 * sum(parameter.nbytes for parameter in policy.model.parameters())
    assert not merged(policy).forwards


def test_all_layers_share_one_compilation_through_an_update():
    policy, graphs = adapted(shape={"num_hidden_layers": 3}).policy, []
    adapters = merged(policy)

    def backend(graph, _):
        graphs.append(graph)
        return graph

    mlps = {layer.mlp: torch.compile(layer.mlp.forward, dynamic=True, backend=backend) for layer in policy.layers}
    for _ in range(2):
        with attached("forward", mlps):
            found = logprobs(policy, adapters)
        torch.testing.assert_close(found, logprobs(policy), atol=1e-4, rtol=0)
        policy.weights.masters[-1].data.mul_(2)
        policy.weights.refresh()
    [graph] = graphs
    assert sum(node.target is torch.nn.functional.linear for node in graph.graph.nodes) == 3


def test_an_episode_reads_no_cache_from_before_an_adapter_was_disabled():
    policy, params, prompt = adapted().policy, SamplingParams(max_tokens=2, temperature=0), list(range(40))
    sampler = Sampler(policy)
    with sampler.episodes():
        sampler.generate([prompt], params)
        with policy.model.disable_adapter():
            [[found]], [[expected]] = sampler.generate([prompt], params), Sampler(policy).generate([prompt], params)
    assert found.logprobs == pytest.approx(expected.logprobs, abs=1e-5)
