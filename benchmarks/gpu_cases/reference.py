"""What burnish is compared with: transformers' own forward pass with eager attention, one sequence at a time."""

import copy

import numpy as np
import peft
import torch

from burnish import Sequence

FP32_LIMIT = 1e-3  # for logprobs, and for gradients as a share of their norm
BF16_GAP = 0.05  # for the mean difference in logprobs, where there is no fp32 model to measure rounding by


def lora(**options):
    return peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM", **options)


def random_prompts(model, lengths, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(model.config.vocab_size, size=length) for length in lengths]


def branching(model, prompts=(333, 150, 7), answers=(200, 61, 1)):
    """Weighted sequences with several answers to each prompt. No length is a multiple of a kernel's block."""
    rng = np.random.default_rng(0)
    return [
        Sequence.from_completion(prompt, answer).with_columns(weights=rng.normal(size=len(answer)))
        for seed, prompt in enumerate(random_prompts(model, prompts), 1)
        for answer in random_prompts(model, answers, seed)
    ]


def sequences_of(prompts, groups):
    """What a sampler wrote, and the logprobs that it gave those tokens."""
    pairs = [(prompt, completion) for prompt, group in zip(prompts, groups, strict=True) for completion in group]
    sequences = [Sequence.from_completion(prompt, completion.tokens) for prompt, completion in pairs]
    return sequences, torch.tensor(np.concatenate([completion.logprobs for _, completion in pairs]))


def learner_logprobs(learner, sequences):
    return torch.cat([scores.logprobs for scores in learner.forward(sequences)])


def take_gradient(model):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    gradient = torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).float().flatten() for p in trained])
    model.zero_grad()
    return gradient


def gap(found, expected):
    """The mean difference between logprobs."""
    return float((found - expected).abs().mean())


def distance(found, expected):
    """As a share of the expected norm."""
    return float((found - expected).norm() / expected.norm())


def plain_copy(model, dtype=torch.float32):
    """Of a model that burnish has not touched yet."""
    plain = copy.deepcopy(model)
    plain.set_attn_implementation("eager")
    plain.set_experts_implementation("eager")
    for parameter in plain.parameters():  # and not the buffers, since rotary frequencies stay in fp32
        parameter.data = parameter.data.to(dtype)
    return plain


def _distributions(model, sequence):
    """[targets, vocabulary] logprobs."""
    tokens = torch.tensor(sequence.tokens, device=model.device)
    return model(input_ids=tokens[None], use_cache=False).logits[0, sequence.at].float().log_softmax(-1)


def _logprobs(model, sequence):
    return _distributions(model, sequence)[np.arange(len(sequence.at)), sequence.targets]


@torch.no_grad()
def plain_logprobs(model, sequences):
    return torch.cat([_logprobs(model, sequence) for sequence in sequences]).cpu()


@torch.no_grad()
def shortfall(model, sequences):
    """How far the worst of the targets is below the likeliest token, in logprob. Greedy decoding gives 0."""
    best = torch.cat([_distributions(model, sequence).amax(-1) for sequence in sequences]).cpu()
    return float((best - plain_logprobs(model, sequences)).max())


def plain_gradient(model, sequences):
    """Of the loss of `CrossEntropy`."""
    for sequence in sequences:
        weights = torch.tensor(sequence.columns["weights"], device=model.device)
        (-(weights * _logprobs(model, sequence)).sum()).backward()
    return take_gradient(model)
