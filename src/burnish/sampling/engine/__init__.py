"""Continuous batching over a paged KV cache, on the learner's own weights. Its parts are named as in vLLM."""

from burnish.sampling.engine.engine import Engine

__all__ = ["Engine"]
