"""Gradients and optimizer steps."""

from burnish.learner.learner import Learner, Result

__all__ = ["Learner", "Result"]
