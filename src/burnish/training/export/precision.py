"""Chooses the dtype of an exported model, and reports what rounding to it loses. Checkpoints are never rounded."""

import logging
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from burnish.errors import InputError
from burnish.model.load import has_adapter
from burnish.model.parallel.shards import local
from burnish.model.policy import Policy
from burnish.model.saving import saved_dtype
from burnish.runtime.logs import log
from burnish.runtime.serialization import dtype_name

_SAMPLE = 1021  # about this many numbers from each tensor, at an odd stride that does not settle on one column
_LARGE_ERROR = 0.1  # of the change


def given_dtype(model: Any, came_in: torch.dtype | None, options: Mapping[str, Any]) -> torch.dtype | None:
    """Return the dtype that the user chose: the one that a model object `came_in`, or that of its loading options."""
    if came_in is not None or not (options.get("dtype") or options.get("torch_dtype")):
        return came_in
    found = model.config.dtype  # where transformers has resolved "auto"
    return getattr(torch, found) if isinstance(found, str) else found


class ExportPrecision:
    """Keeps a sample of the trained weights as they were at first, against which to measure rounding."""

    def __init__(self, policy: Policy, given: torch.dtype | None) -> None:
        self._policy, self._given = policy, given
        self._initial = {name: _sample(master) for name, master in policy.weights.named_masters().items()}

    def dtype_of(self, model: Any, asked: str | None, *, is_trained: bool) -> torch.dtype | None:
        """Return the dtype to export in, or None for the model's own. As in TRL, an adapter keeps its own."""
        if asked is not None:
            # It may have been assigned since the config was checked.
            if asked not in ("float32", "bfloat16", "float16"):
                raise InputError(f"save_dtype is {asked!r}. Give 'float32', 'bfloat16' or 'float16'.")
            return getattr(torch, asked)
        return self._given if is_trained and not has_adapter(model) else None

    def report(self, model: Any, dtype: torch.dtype | None) -> None:
        """Say what exporting this model in `dtype` has lost, if anything."""
        is_trained = model is self._policy.model
        if dtype is None or dtype == torch.float32 or (not is_trained and model.dtype == dtype):
            return
        error = self._error(dtype) if is_trained else None
        size = "" if error is None else f", with an error of {error:.1%} of what training changed"
        log.log(
            logging.WARNING if (error or 0) > _LARGE_ERROR else logging.INFO,
            f"The saved weights are rounded to {dtype_name(dtype)}{size}. Set save_dtype to float32 to save them "
            "exactly, as checkpoints do.",
        )

    def _error(self, dtype: torch.dtype) -> float | None:
        """Estimate the norm of the rounding error over the norm of the weights' change, from this rank's shards."""
        error = change = 0.0
        masters = self._policy.weights.named_masters()
        for name, initial in self._initial.items():
            now, weight = _sample(masters[name]), local(masters[name]).numel() / max(len(initial), 1)
            error += weight * float((now.to(saved_dtype(self._policy.model, name, dtype)) - now).square().sum())
            change += weight * float((now - initial).square().sum())
        return math.sqrt(error / change) if change else None


def _sample(master: Tensor) -> Tensor:
    values = local(master).flatten()
    return values[:: len(values) // _SAMPLE | 1].to("cpu", copy=True)
