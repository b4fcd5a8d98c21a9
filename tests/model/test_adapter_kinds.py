"""Each kind of adapter is trained and sampled as plain peft computes it, or is refused."""

import numpy as np
import peft
import pytest
import torch
from tiny import tiny_model

from burnish import InputError, Learner, Sequence
from burnish.objectives.loss import Head
from burnish.sampling import Sampler, SamplingParams

PROMPTS = [np.array(tokens) for tokens in ([5, 9, 7, 11, 12], [5, 9, 7, 20, 9, 22], [30, 31, 9])]
ON = {"target_modules": ["q_proj", "down_proj"], "task_type": "CAUSAL_LM"}
SERVED = {
    "target_parameters": peft.LoraConfig(target_modules=[], target_parameters=["v_proj.weight", "down_proj.weight"]),
    "dora": peft.LoraConfig(use_dora=True, **ON),
    "ia3": peft.IA3Config(feedforward_modules=["down_proj"], **ON),
    "osf": peft.OSFConfig(**ON),  # it projects its gradients in a hook
    "shira": peft.ShiraConfig(r=2, **ON),  # its update is a sparse tensor
    "frod": peft.FrodConfig(**ON),
}
REFUSED = {
    "alora": peft.LoraConfig(alora_invocation_tokens=[9], **ON),
    "lily": peft.LilyConfig(**ON),
    "poly": peft.PolyConfig(**ON),
    "shadow": peft.ShadowConfig(task_type="CAUSAL_LM"),
}


def plain_logprobs(model, tokens):
    tokens = torch.tensor(tokens)
    return model(input_ids=tokens[None]).logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None])[:, 0]


@pytest.mark.parametrize("config", SERVED.values(), ids=SERVED)
def test_gradients_and_samples_are_plain_pefts(config):
    learner = Learner(tiny_model(), peft_config=config, bf16=False)
    policy, model = learner.policy, learner.model
    for master in policy.weights.masters:
        master.data += 0.1 * torch.randn_like(master)
    learner.refresh()
    for prompt, [sample] in zip(PROMPTS, Sampler(policy).generate(PROMPTS, SamplingParams(max_tokens=4)), strict=True):
        expected = plain_logprobs(model, np.concatenate([prompt, sample.tokens]))[-4:]
        np.testing.assert_allclose(sample.logprobs, expected.detach(), atol=1e-4)
    expected = torch.autograd.grad(sum(plain_logprobs(model, ids).sum() for ids in PROMPTS), policy.weights.masters)
    with policy.weights.taking_gradients(policy.device), policy.running():
        scored = policy.score([Sequence.from_completion(ids[:1], ids[1:]) for ids in PROMPTS], Head())
        policy.backward(scored.scores.logprobs.sum())
    torch.testing.assert_close([master.grad for master in policy.weights.masters], expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("config", REFUSED.values(), ids=REFUSED)
def test_an_adapter_that_reads_other_tokens_is_refused(config):
    with pytest.raises(InputError, match="depends on the other tokens"):
        Learner(tiny_model(), peft_config=config, bf16=False)
