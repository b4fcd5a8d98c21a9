"""Sampling completions: tokens in, tokens out."""

from burnish.sampling.params import SamplingParams
from burnish.sampling.sampler import Sampler
from burnish.sampling.vllm.sampler import VLLMSampler

__all__ = ["Sampler", "SamplingParams", "VLLMSampler"]
