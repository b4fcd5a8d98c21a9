"""The plain way to compute what burnish computes: one unpadded sequence at a time, with full logits."""

import numpy as np
import torch
from hypothesis import strategies as st

from burnish import Sequence


def plain_logprobs(model, sequence, temperature=1.0):
    tokens = torch.tensor(sequence.tokens, device=model.device)
    logits = model(input_ids=tokens[None], use_cache=False).logits[0].float()
    return (logits / temperature).log_softmax(-1)[sequence.at, sequence.targets]


def plain_gradient(model, sequences):
    """Of -sum(weights * logprobs)."""
    for sequence in sequences:
        weights = torch.tensor(sequence.columns["weights"], device=model.device)
        (-(weights * plain_logprobs(model, sequence)).sum()).backward()
    return take_gradient(model)


def take_gradient(model):
    trained = [p for p in model.parameters() if p.requires_grad]
    gradient = torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in trained])
    model.zero_grad()
    return gradient.cpu()


def flat_weights(model):
    return torch.cat([p.detach().flatten() for p in model.parameters()]).cpu()


def distance(found, expected):
    """As a share of the expected norm, which must not be zero."""
    assert expected.double().norm() > 0
    return float((found - expected).double().norm() / expected.double().norm())


def forest(seed, count=7, longest=30, vocab_size=64):
    """Weighted sequences that branch off one another anywhere, with duplicates and prefixes among them."""
    rng = np.random.default_rng(seed)
    sequences = []
    for _ in range(count):
        stem = sequences[rng.integers(len(sequences))].tokens if sequences and rng.random() < 0.8 else []
        stem = stem if rng.random() < 0.3 else stem[: rng.integers(len(stem) + 1)]
        new = 0 if len(stem) > 1 and rng.random() < 0.25 else rng.integers(2, longest)
        tokens = np.concatenate([stem, rng.integers(vocab_size, size=new)])
        trained = rng.random(len(tokens)) < 0.6
        trained[rng.integers(1, len(tokens))] = True
        sequence = Sequence.from_mask(tokens, trained)
        sequences.append(sequence.with_columns(weights=rng.normal(size=len(sequence.at))))
    return sequences


seeds = st.integers(0, 2**16)


def algorithm_of(trainer):
    """The algorithm that a run would start with."""
    return trainer._method.algorithm(trainer._splits.train, trainer._models)


def sampler_of(trainer):
    """The sampler that a run would draw from."""
    return trainer._method.rollouts.sampler(trainer.learner.policy, "policy", trainer.args.seed)
