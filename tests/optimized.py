"""Trains with an optimizer of transformers' `optim`, handing the run from one layout of ranks to the next."""

import pytest
import torch
from learner_steps import next_norm, save
from plain import distance
from ranks import on_ranks
from torch.utils._pytree import tree_leaves

from burnish import Learner, SFTConfig
from burnish.trainers.optimizers import build_optimizer, named_recipe


def check_optimizer(root, optim, layouts, tolerance=1e-4):
    """A step in each of `layouts`, which are numbers of ranks with a `Parallel`, must equal those of one process."""
    folder = save(root / "model", hidden_size=64, intermediate_size=70)
    recipe = named_recipe(SFTConfig(optim=optim, learning_rate=1e-3, use_cpu=True))

    def steps(numbers, parallel):
        learner = Learner(folder, bf16=False, parallel=parallel)
        start = _weights(learner)
        learner.optimizer = build_optimizer(learner.model, recipe, 0.1)
        if numbers[0]:
            learner.load(root / str(numbers[0] - 1))
        for _ in numbers:
            next_norm(learner)
        learner.save(root / str(numbers[-1]), optimizer=True)
        state = tree_leaves(list(learner.optimizer.state.values()))
        return _weights(learner) - start, sum(each.numel() for each in state if isinstance(each, torch.Tensor))

    [(expected, state_size)] = on_ranks(1, lambda: steps(range(len(layouts)), None))
    for number, (size, parallel) in enumerate(layouts):
        found = on_ranks(size, lambda number=number, parallel=parallel: steps([number], parallel))
        assert [share for _, share in found] == pytest.approx([state_size / size] * size, rel=0.4)
    for update, _ in found:
        assert distance(update, expected) < tolerance


def _weights(learner):
    return torch.cat([tensor.flatten() for _, tensor in learner.policy.export()])
