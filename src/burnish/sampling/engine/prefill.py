"""Packs the uncached tokens of prompts and later turns into forward passes."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from burnish.model.layouts import Inputs
from burnish.model.media import footprint
from burnish.model.policy import Policy
from burnish.objectives.loss import upload
from burnish.sampling.engine.attention import AttentionBackend
from burnish.sampling.engine.scheduler import Prefill
from burnish.sequence import Prompt


def in_passes(prefills: list[Prefill], most: int) -> Iterator[list[Prefill]]:
    """In order, about `most` tokens at a time. A longer prompt is computed in chunks, but an image is never cut."""
    current, size = list[Prefill](), 0
    for prefill in prefills:
        start = prefill.start
        while start < prefill.stop:
            stop = len(prefill.text.first(min(start + most, prefill.stop)).tokens)
            chunk, start = replace(prefill, start=start, stop=stop), stop
            cost = len(footprint(_new_part(chunk)))
            if current and size + cost > most:
                yield current
                current, size = [], 0
            current.append(chunk)
            size += cost
    if current:
        yield current


def prefill_inputs(policy: Policy, prefills: list[Prefill], backend: AttentionBackend) -> Inputs:
    parts = [_new_part(prefill) for prefill in prefills]
    sizes = [len(part.tokens) for part in parts]
    paths = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    places = [policy.vision.positions(prefill.text)[..., prefill.start : prefill.stop] for prefill in prefills]
    # Under mRoPE, positions have three axes as soon as one text has an image.
    axes = max(place.shape[:-1] for place in places)
    tokens = np.zeros((1, backend.padded(sum(sizes))), dtype=np.int64)
    positions = np.zeros((*axes, *tokens.shape), dtype=np.int64)
    for part, place, path in zip(parts, places, paths, strict=True):
        tokens[0, path], positions[..., 0, path] = part.tokens, place
    ids = upload(tokens, policy.device)
    inputs = policy.vision.show(Inputs(ids, torch.ones_like(ids)), parts, paths)
    return replace(inputs, positions=upload(positions, policy.device), attention=backend.prefill(prefills))


def _new_part(prefill: Prefill) -> Prompt:
    text, start, stop = prefill.text, prefill.start, prefill.stop
    return Prompt(text.tokens[start:stop], tuple(m.moved(-start) for m in text.media if start <= m.start < stop))
