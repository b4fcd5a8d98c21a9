"""Sampling completions: tokens in, tokens out."""

from burnish.sampling.params import SamplingParams
from burnish.sampling.sampler import Sampler
from burnish.sampling.stop_strings import StopStrings
from burnish.sampling.vllm.sampler import VLLMSampler

__all__ = ["Sampler", "SamplingParams", "StopStrings", "VLLMSampler"]
