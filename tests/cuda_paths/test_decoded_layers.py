"""Experts and adapters are decoded from a graph, on a card without Hopper's grouped product. Any fallback fails."""

import peft
import pytest
import torch
from cuda_paths.counters import MIB, counting
from cuda_paths.shapes import CUDA, chats, in_four_bits, lora, shaped_model

from burnish import Learner, Sampler, SamplingParams
from burnish.learner.compiling import compiled_kernels
from burnish.objectives import CrossEntropy

pytestmark = pytest.mark.card("4090")
SMALL = {"num_hidden_layers": 2, "vocab_size": 2048}
ON_EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}
STEPS = 16


def rollout(sampler, rows=2):
    with counting() as counts:
        sampler.generate([range(40)], SamplingParams(STEPS), rows)
    assert counts.replays >= STEPS
    return counts


def learner_of(name, peft_config=None):
    return Learner(shaped_model(name, torch.bfloat16, **SMALL), peft_config=peft_config, compile=False)


def quantized():
    return Learner(in_four_bits("smollm2-135m", torch.bfloat16), peft_config=lora(), compile=False)


def test_experts_are_captured_without_a_copy_of_their_weights():
    """A copy for each of these 64 tokens would take 3 GiB."""
    sampler = Sampler(learner_of("qwen3-moe").policy)
    rollout(sampler)  # the check at first use runs transformers' own experts too
    torch.cuda.reset_peak_memory_stats()
    resident = torch.cuda.memory_allocated()
    assert rollout(sampler, 64).captures
    assert torch.cuda.max_memory_allocated() - resident < 200 * MIB


def test_lora_is_merged_again_after_a_step_under_the_same_graphs():
    learner = learner_of("qwen3-0.6b", lora())
    sampler = Sampler(learner.policy)
    assert rollout(sampler).captures
    idle = rollout(sampler)
    learner.forward_backward(chats(1, 8, 8), CrossEntropy())
    learner.optim_step(learning_rate=1e-4)
    merging = rollout(sampler)
    assert merging.captures == 0 and merging.waits == idle.waits
    assert merging.launches >= idle.launches + 14
    with learner.policy.model.disable_adapter():
        assert rollout(sampler).captures


def test_merged_lora_decodes_with_as_few_kernels_as_its_base():
    base, adapted = (Sampler(learner_of("qwen3-0.6b", config).policy) for config in (None, lora()))
    for sampler in (base, adapted):
        rollout(sampler)
    assert rollout(adapted, 4).launches == rollout(base, 4).launches


def test_qlora_is_captured():
    assert rollout(Sampler(quantized().policy)).captures


@pytest.mark.parametrize("options", [{"use_dora": True}, {"lora_dropout": 0.1}], ids=["DoRA", "LoRA"])
def test_what_is_left_to_peft_is_captured(options):
    config = peft.LoraConfig(target_modules=["embed_tokens", "lm_head", "q_proj"], **options)
    assert rollout(Sampler(learner_of("qwen3-0.6b", config).policy)).captures


def test_an_adapter_on_the_experts_keeps_their_layers_from_the_compiler():
    policy = learner_of("qwen3-moe", peft.LoraConfig(**ON_EXPERTS)).policy
    policy.kernels = compiled_kernels(policy.layers, CUDA)
    sampler = Sampler(policy)
    assert rollout(sampler).captures
    assert rollout(sampler, 4).compiles == 0


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["experts and LoRA", "QLoRA"])
def test_all_layers_share_the_first_ones_compilation(kind):
    learner = quantized() if kind == "QLoRA" else learner_of("qwen3-moe", peft.LoraConfig(target_modules=["q_proj"]))
    policy, compiles = learner.policy, []
    for layers in (policy.layers[:1], policy.layers):
        policy.kernels = compiled_kernels(layers, CUDA)
        compiles.append(rollout(Sampler(policy)).compiles)
    assert compiles[0] > 0 and compiles[1] == 0
