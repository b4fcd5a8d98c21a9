"""A card without bf16 computes in fp16."""

import pytest
import torch
from cuda_paths.counters import counting
from cuda_paths.shapes import chats, lora, shaped_model

from burnish import Learner, Sampler, SamplingParams
from burnish.kernels.selection import PLAIN
from burnish.objectives import CrossEntropy

pytestmark = pytest.mark.card("T4")


def test_a_pass_waits_only_to_look_for_overflows_however_many_micro_batches_it_has():
    model = shaped_model("qwen3-0.6b", torch.bfloat16, num_hidden_layers=1)
    learner = Learner(model, peft_config=lora(), compile=False, micro_batch_tokens=512)
    assert learner.policy.dtype == model.lm_head.weight.dtype == torch.float16
    with counting() as counts:
        learner.forward_backward(chats(6, 300, 200), CrossEntropy())
    assert counts.waits == 2  # once for the activations, and once for the gradient


@pytest.mark.slow
def test_layers_are_compiled_around_plain_attention_and_the_engine_samples():
    learner = Learner(shaped_model("qwen3-0.6b", num_hidden_layers=2), peft_config=lora(), compile=True)
    kernels = learner.policy.kernels
    assert kernels.attention is PLAIN.attention and kernels.forwards and kernels.scorer is not PLAIN.scorer
    learner.forward_backward(chats(3, 40, 20), CrossEntropy())
    for shape in [(2, 30, 10), (3, 500, 300), (1, 1500, 1500)]:
        with counting() as counts:
            learner.forward_backward(chats(*shape), CrossEntropy())
        assert counts.compiles == 0 < counts.triton_launches, shape
    [[completion]] = Sampler(learner.policy).generate([[1, 2, 3]], SamplingParams(max_tokens=20))
    assert len(completion.tokens) == 20
