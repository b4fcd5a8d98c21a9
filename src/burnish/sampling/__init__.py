"""Sampling completions: tokens in, tokens out."""

from burnish.sampling.params import SamplingParams
from burnish.sampling.sampler import Sampler

__all__ = ["Sampler", "SamplingParams"]
