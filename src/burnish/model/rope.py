"""Applies long RoPE and dynamic NTK scaling to each sequence as if it were alone.

Past a threshold, transformers chooses their frequencies by the largest position in a forward pass, and dynamic scaling
even keeps them for the next pass. One long sequence would thus change the logits of all the others.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from burnish.model.layers import attached
from burnish.objectives.loss import upload
from burnish.sequence import IntArray


class RopeScaling:
    """A model's rotary embeddings that depend on the length of their input. Most models have none."""

    def __init__(self, model: nn.Module) -> None:
        found = {module: rules for module in model.modules() if (rules := _rules(module))}
        self._embeddings, self._rules = list(found), set[tuple[int, bool]]().union(*found.values())
        self.threshold = min((threshold for threshold, _ in self._rules), default=math.inf)  # the longest unscaled

    def __bool__(self) -> bool:
        return bool(self._embeddings)

    def scaled_for(self, length: int) -> int:
        """Return the shortest length that is scaled as this one is, or 0 if it is not scaled."""
        passed = (length if is_dynamic else limit + 1 for limit, is_dynamic in self._rules if length > limit)
        return max(passed, default=0)

    def by_sequence(self, lengths: IntArray | None = None) -> AbstractContextManager[None]:
        """Scale by `lengths` within a forward pass: [B, T], the length of each token's sequence, and 0 on padding.

        Without it, each row is one sequence, which ends at the row's largest position.
        """
        forwards = {module: partial(self._embed, module.forward, lengths) for module in self._embeddings}
        return attached("forward", forwards)

    def _embed(
        self,
        forward: Callable[..., Any],
        lengths: IntArray | None,
        x: Tensor,
        position_ids: Tensor,
        *more: Any,
        **named: Any,
    ) -> Any:
        if lengths is None:
            lengths = position_ids.reshape(-1, *position_ids.shape[-2:]).amax((0, 2)).cpu().numpy()[:, None] + 1
        distinct, inverse = np.unique(lengths, return_inverse=True)
        scales = np.array(list(map(self.scaled_for, distinct.tolist())))[inverse].reshape(lengths.shape)
        positions = position_ids * (position_ids < upload(lengths, position_ids.device))
        origin, joined = torch.zeros_like(positions[..., :1]), None
        forward(x, origin, *more, **named)  # a short input makes dynamic scaling forget any longer one
        for scale in np.unique(scales).tolist():
            own = upload(scales == scale, positions.device)
            # One more position tells the model how long the sequence is, since its last tokens may not be computed.
            embedded = forward(x, torch.cat([positions * own, origin + max(scale - 1, 0)], -1), *more, **named)
            embedded = tree_map(lambda table: table[..., :-1, :], embedded)
            joined = embedded if joined is None else tree_map(partial(torch.where, own[..., None]), embedded, joined)
        forward(x, origin, *more, **named)
        return joined


def _rules(module: Any) -> set[tuple[int, bool]]:
    """List the threshold of each kind of layer that this module scales, and whether the scale keeps growing past it."""
    kinds, rules = getattr(module, "rope_type", None), set[tuple[int, bool]]()
    if not hasattr(module, "original_max_seq_len"):
        return rules
    for layer, kind in kinds.items() if isinstance(kinds, dict) else [(None, kinds)]:
        if kind == "dynamic":
            rules.add((module.original_max_seq_len, True))
        elif kind == "longrope":
            parameters = module.config.rope_parameters
            rules.add(((parameters[layer] if layer else parameters)["original_max_position_embeddings"], False))
    return rules


def stated_threshold(config: Any) -> float:
    """Return the length past which the config asks for such scaling, whatever code the model has for it."""
    parameters = getattr(config, "rope_parameters", None) or {}
    if parameters.get("rope_type") not in ("dynamic", "longrope"):
        return math.inf
    return parameters.get("original_max_position_embeddings") or config.max_position_embeddings
