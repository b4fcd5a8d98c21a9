"""Hands images and videos to a model's own forward pass, whatever the layout.

The model puts their features where it finds placeholder tokens, in order, so a shared image is given and encoded once.
"""

import inspect
from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor

from burnish.errors import InputError
from burnish.model.layouts import Inputs
from burnish.model.load import base_model
from burnish.objectives.loss import upload
from burnish.sequence import IntArray, Media, Prompt

_PLACEHOLDERS = [f"{kind}_token_{word}" for kind in ("image", "video", "audio") for word in ("id", "index")]
_NUMBERS_PER_TOKEN = 2048  # of pixels, whose activations in a vision tower take about a text token's memory


def identity(prompt: Prompt) -> IntArray:
    """Return the tokens with a negative hash where media start, so that nothing is shared past different images."""
    if not prompt.media:
        return prompt.tokens
    keys = prompt.tokens.copy()
    for media in prompt.media:
        digest = xxhash.xxh3_64_intdigest(media.key.encode() + prompt.tokens[media.start : media.stop].tobytes())
        keys[media.start] = -1 - (digest >> 1)
    return keys


def footprint(prompt: Prompt) -> IntArray:
    """Return `identity`, with media stretched to the number of tokens that would take as much memory."""
    if not prompt.media:
        return prompt.tokens
    repeats = np.ones(len(prompt.tokens), dtype=np.int64)
    for media in prompt.media:
        repeats[media.start] += max((array.size for array in media.inputs.values()), default=0) // _NUMBERS_PER_TOKEN
    return identity(prompt).repeat(repeats)


class VisionInputs:
    """Builds the pixel inputs and the positions that one model needs for images and videos."""

    def __init__(self, model: Any, dtype: torch.dtype, device: torch.device) -> None:
        inner = base_model(model)
        self._name, self._dtype, self._device = type(inner).__name__, dtype, device
        self._has_vision = inner.config.get_text_config() is not inner.config
        self.placeholders = [
            token for name in _PLACEHOLDERS if (token := getattr(inner.config, name, None)) is not None
        ]
        self._rope_index = getattr(inner.base_model, "get_rope_index", None)
        self.needs_rows: bool | None = None  # None until the first media have been tried

    def check(self, prompt: Prompt, what: str) -> None:
        if prompt.media and not self._has_vision:
            raise InputError(f"{what} has images, which {self._name} cannot see. Use a vision-language model.")

    def add_media(self, inputs: Inputs, prompts: list[Prompt], paths: list[IntArray]) -> Inputs:
        """Add the media of `prompts`, whose tokens lie at `paths` in the flattened batch."""
        placed = {
            int(path[media.start]): (media, path[media.start : media.stop])
            for prompt, path in zip(prompts, paths, strict=True)
            for media in prompt.media
        }
        if not placed:
            return inputs
        shape = tuple(inputs.tokens.shape)
        tokens = np.zeros(shape, dtype=np.int64)
        for prompt, path in zip(prompts, paths, strict=True):
            tokens.flat[path] = prompt.tokens
        disguised, extra = self._gather(tokens, [placed[start] for start in sorted(placed)], self._device)
        positions = inputs.positions
        if positions is not None and self._rope_index is not None:
            grid = np.zeros((3, tokens.size), dtype=np.int64)
            for prompt, path in zip(prompts, paths, strict=True):
                grid[:, path] = self.positions(prompt)
            positions = upload(grid.reshape(3, *shape), self._device)
        true = None if np.array_equal(tokens, disguised) else upload(tokens, self._device)
        return replace(
            inputs, tokens=upload(disguised, self._device), positions=positions, extra=extra, true_tokens=true
        )

    def offset(self, prompt: Prompt) -> int:
        """Return the position of text after the last media, less its index. Under mRoPE an image takes only a few."""
        if self._rope_index is None or not prompt.media:
            return 0
        return int(self.positions(prompt)[:, -1].max()) + 1 - len(prompt.tokens)

    def positions(self, prompt: Prompt) -> IntArray:
        """Ask the model for the prompt's positions: [3, L] under mRoPE, and [L] for plain text."""
        if self._rope_index is None or not prompt.media:
            return np.arange(len(prompt.tokens))
        spans = [(media, np.arange(media.start, media.stop)) for media in prompt.media]
        wanted = inspect.signature(self._rope_index).parameters
        spans = [(replace(m, inputs={k: v for k, v in m.inputs.items() if k in wanted}), span) for m, span in spans]
        tokens, extra = self._gather(prompt.tokens[None], spans, torch.device("cpu"))
        extra = {name: value for name, value in extra.items() if name in wanted}
        return self._rope_index(input_ids=torch.from_numpy(tokens), **extra)[0][:, 0].numpy()

    def _gather(
        self, tokens: IntArray, spans: list[tuple[Media, IntArray]], device: torch.device
    ) -> tuple[IntArray, dict[str, Tensor]]:
        """Return `tokens` without placeholders that stand for nothing, such as sampled ones, and the media's inputs."""
        stray = np.isin(tokens, self.placeholders)
        parts: dict[str, list[NDArray[Any]]] = defaultdict(list)
        arrays: dict[str, NDArray[Any]] = defaultdict(lambda: np.zeros_like(tokens))
        for media, span in spans:
            stray.flat[span] = False
            for name, array in media.inputs.items():
                parts[name].append(array)
            for name, values in media.token_inputs.items():
                arrays[name].flat[span] = values
        arrays |= {name: _joined(found) for name, found in parts.items()}
        extra = {name: upload(array, device) for name, array in arrays.items()}
        extra |= {name: tensor.to(self._dtype) for name, tensor in extra.items() if name.startswith("pixel_values")}
        ordinary = min(set(range(len(self.placeholders) + 1)).difference(self.placeholders))
        return np.where(stray, ordinary, tokens), extra


def _joined(arrays: list[NDArray[Any]]) -> NDArray[Any]:
    """Concatenate on the first axis, and pad the others with zeros, as processors do for a batch."""
    shape = np.max([array.shape for array in arrays], 0)
    return np.concatenate([np.pad(a, [(0, 0), *((0, n) for n in (shape - a.shape)[1:])]) for a in arrays])
