"""Samplers that decode in a chosen way."""

from burnish import Sampler
from burnish.sampling.engine import Engine
from burnish.sampling.generate import GenerateDecoder


def engine_sampler(policy, limits=None, *, pages=None):
    """`pages` is the size of the cache, unless a request needs more by itself."""
    sampler = Sampler(policy)
    sampler._decoder = Engine(policy, sampler._waiting, sampler.stats, limits)
    if pages is not None:
        sampler._decoder._budget._usual_limit = lambda: pages
    return sampler


def generate_sampler(policy):
    sampler = Sampler(policy)
    sampler._decoder = GenerateDecoder(policy, sampler._waiting, sampler.stats)
    return sampler


def tokens_of(groups):
    return [[completion.tokens.tolist() for completion in group] for group in groups]
