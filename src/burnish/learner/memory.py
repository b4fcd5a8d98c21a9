"""Follows a learner's memory plan."""

import math

import numpy as np
import torch
from torch import Tensor

from burnish.distributed.world import ALONE, World
from burnish.errors import InputError
from burnish.model import budgets
from burnish.model.layers import ActivationSavings
from burnish.model.parallel.shards import local
from burnish.model.policy import Policy
from burnish.objectives.loss import Head
from burnish.runtime.serialization import State
from burnish.sequence import Sequence

_PROBE_TOKENS = 64


class MicroBatchBudget:
    """Tracks how many tokens go into a micro-batch, and how many layers must then recompute their activations."""

    def __init__(self, policy: Policy, budget: int | None, checkpointing: bool | None, world: World = ALONE) -> None:
        self._policy = policy
        self._layers = len(policy.layers)
        self._checkpointing = checkpointing
        per_token = policy.bytes_per_token or _bytes_per_token(policy)
        self._capacity = budgets.activation_tokens(policy.spare_memory, max(world.gather(per_token)))
        usual, most = budgets.micro_batch_tokens(self._capacity, policy.device, checkpointing=bool(checkpointing))
        self.budget, self.most = budget or usual, budget or most  # the second is for sequences with a long prefix

    def savings(self, tokens: int) -> ActivationSavings:
        """Return how a pass over this many tokens is to save memory. Without gradients it has nothing to recompute."""
        return ActivationSavings(self._layers_to_recompute(tokens) if torch.is_grad_enabled() else 0)

    def _layers_to_recompute(self, tokens: int) -> int:
        if self._checkpointing is not None:
            return self._layers if self._checkpointing else 0
        return math.ceil(self._layers * max(0.0, 1 - self._capacity / tokens))

    def state_dict(self) -> State:
        """Return the sizes that decide the order of summation. How much is recomputed changes no bit."""
        return {"tokens": self.budget, "tokens_with_prefix": self.most, "head_rows": self._policy.chunk_rows}

    def load_state_dict(self, state: State) -> None:
        self.budget, self.most = state["tokens"], state["tokens_with_prefix"]
        self._policy.chunk_rows = state["head_rows"]

    def shrink(self, tokens: int, *, divisible: bool) -> bool:
        """Plan for less after `tokens` did not fit. False when there is nothing left to give up."""
        recomputed = self._layers_to_recompute(tokens)
        self._capacity = min(self._capacity, tokens) // 2
        self.most = 0
        chunk_rows = self._policy.chunk_rows
        self._policy.chunk_rows = max(chunk_rows // 2, min(chunk_rows, budgets.FEWEST_TOKENS))
        if divisible:
            self.budget = max(1, min(self.budget, tokens) // 2)
        can_recompute = self._checkpointing is None and recomputed < self._layers
        return divisible or can_recompute or self._policy.chunk_rows < chunk_rows


def require_budget(tokens: int | None) -> None:
    if tokens is not None and tokens < 1:
        raise InputError(f"micro_batch_tokens={tokens} must be positive, or unset to choose itself.")


def _bytes_per_token(policy: Policy) -> float:
    """Measure what a short forward pass keeps for the backward pass, leaving out the weights."""
    kept: dict[int, Tensor] = {}

    def keep(tensor: Tensor) -> None:
        part = getattr(local(tensor), "elem", local(tensor))  # the result of a collective comes wrapped
        if not part.is_sparse:  # as the update of some adapters is, which does not grow with the tokens
            kept[part.untyped_storage().data_ptr()] = part.detach()

    length = min(_PROBE_TOKENS, policy.max_positions or _PROBE_TOKENS)
    probe = Sequence(np.ones(length, dtype=np.int64), np.array([length - 1]), np.array([0]))
    with policy.running(), torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(keep, lambda _: _):
        policy.score([probe], Head())
        for parameter in policy.model.parameters():
            kept.pop(local(parameter).untyped_storage().data_ptr(), None)
    return max(1, sum(tensor.untyped_storage().nbytes() for tensor in kept.values()) / length)
