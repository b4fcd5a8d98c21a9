"""Losses, advantages and their weights: pure functions of tensors."""

from burnish.objectives.likelihood import CrossEntropy
from burnish.objectives.loss import Batch, Head, Loss, Scores
from burnish.objectives.metrics import Max, Mean, Min, Sum
from burnish.objectives.policy_gradient import ClippedPolicyLoss
from burnish.objectives.preference import PreferenceLoss
from burnish.objectives.ratios import Surrogate

__all__ = [
    "Batch",
    "ClippedPolicyLoss",
    "CrossEntropy",
    "Head",
    "Loss",
    "Max",
    "Mean",
    "Min",
    "PreferenceLoss",
    "Scores",
    "Sum",
    "Surrogate",
]
