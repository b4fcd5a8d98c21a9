"""Makes a learner save memory in a given way, whatever it would have chosen."""

from burnish.model.layers import ActivationSavings


def force_savings(learner, **fields):
    """`fields` are those of `ActivationSavings`, and hold for every pass."""
    learner.memory.savings = lambda *_, **__: ActivationSavings(**fields)
    return learner
