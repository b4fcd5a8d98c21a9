"""Sharded weights whose working copies FSDP2 makes, and what it keeps of a pass that has not ended."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from burnish.errors import InputError
from burnish.model.sharded_weights import ShardedWeights


class FsdpWeights(ShardedWeights):
    def __init__(self, model: Any, device: torch.device, *, frozen: bool = False) -> None:
        super().__init__(model, frozen=frozen)
        self._model, self._state = model, model._get_fsdp_state()
        self._offloaded_from = device if any(master.device.type != device.type for master in self.masters) else None

    @contextmanager
    def using(self, name: str) -> Iterator[None]:
        self._await_uploads(name)
        with super().using(name):
            try:
                yield
            finally:
                self._await_uploads(name)

    def _await_uploads(self, name: str) -> None:
        """The GPU reads offloaded shards in its own time, and must be done before the CPU trades them."""
        if self._offloaded_from is not None and name != "policy":
            torch.cuda.synchronize(self._offloaded_from)

    def end_pass(self) -> None:
        """After an error. FSDP2 would take the next pass for the rest of this one, and never reduce its gradients."""
        if self._state._is_root and hasattr(self._model, "reset_iter_state"):
            self._model.reset_iter_state()

    def discard_gradients(self) -> None:
        """Those that FSDP2 holds whole, to be reduced with the last micro-batch's."""
        self.end_pass()
        if self._state._state_ctx.post_backward_final_callback_queued:
            raise InputError("This torch cannot go on after an error in a sharded backward pass. Use 2.13 or newer.")
        for group in filter(None, (state._fsdp_param_group for state in self._state._state_ctx.all_states)):
            for held in group.fsdp_params:
                held.unsharded_accumulated_grad = None
                if hasattr(held, "_unsharded_param"):
                    held.unsharded_param.grad = None
