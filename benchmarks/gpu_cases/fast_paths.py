"""A learner with every fast path on, and the evidence that they were taken."""

import torch

from burnish import Learner


def fast_learner(model, **options):
    """Compiled whatever the model's size, and without a router's loss, which the reference does not have."""
    return Learner(model, compile=True, dropout=False, router_aux_loss_coef=0, **options)


def measure_fast_paths(check, learner, sampler):
    """Some slower paths are chosen for a model without a warning. Right numbers from those would prove nothing."""
    check.measure("prefix_tree", learner.policy.layout == "tree", at_least=True)
    check.measure("all_decode_steps", sampler.stats.decode_steps, at_least=1)
    check.measure("all_graph_captures", sampler.stats.graph_captures, at_least=int(torch.cuda.is_available()))
