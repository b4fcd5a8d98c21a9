"""Masters and snapshots that are spread over ranks. FSDP2 makes the working copies, a layer at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from burnish.errors import InputError
from burnish.model.parallel.shards import local
from burnish.model.weights import Weights


class ShardedWeights(Weights):
    """A snapshot is in fp32 and sharded like the masters. To compute with it, the two trade their contents."""

    def __init__(self, model: Any, *, frozen: bool = False) -> None:
        masters = [] if frozen else [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._hold(model, {master: master for master in masters})

    @contextmanager
    def using(self, name: str) -> Iterator[None]:
        swaps = self._named(name)
        _swap_contents(swaps)
        try:
            yield
        finally:
            _swap_contents(swaps)

    def commit_gradients(self) -> None:
        """FSDP2 has put them on the masters."""

    def discard_gradients(self) -> None:
        """There are no working copies here."""

    def refresh(self, *, frozen: bool = False) -> None:
        self._note_change(frozen=frozen)


@torch.no_grad()
def _swap_contents(swaps: dict[nn.Parameter, nn.Parameter]) -> None:
    for master, other in swaps.items():
        if other is not master:
            kept = local(master).clone()
            local(master).copy_(local(other))
            local(other).copy_(kept)


class _NoExchange:
    """In place of FSDP2's all-gather and reduce-scatter: it fills the result with this rank's own numbers."""

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, *_: object, **__: object) -> None:
        part = input_tensor[: len(output_tensor)].clone()  # the two may overlap
        output_tensor.view(-1, len(part)).copy_(part)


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

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Within this, passes that are not a step's last run the same code and need no other rank.

        They compute with this rank's shards, repeated, so their numbers and gradients are not the model's.
        """
        usual = [(group, group._all_gather_comm, group._reduce_scatter_comm) for group in self._groups]
        for group, _, _ in usual:
            group._all_gather_comm = group._reduce_scatter_comm = _NoExchange()
        try:
            yield
        finally:
            for group, gather, scatter in usual:
                group._all_gather_comm, group._reduce_scatter_comm = gather, scatter

    @property
    def _groups(self) -> list[Any]:
        parts = [module for module in self._model.modules() if hasattr(module, "_get_fsdp_state")]
        return list(filter(None, (part._get_fsdp_state()._fsdp_param_group for part in parts)))

    def end_pass(self) -> None:
        """After an error. FSDP2 would take the next pass for the rest of this one, and never reduce its gradients."""
        if self._state._is_root and hasattr(self._model, "reset_iter_state"):
            self._model.reset_iter_state()

    def discard_gradients(self) -> None:
        """Those that FSDP2 holds whole, to be reduced with the last micro-batch's."""
        self.end_pass()
        if self._state._state_ctx.post_backward_final_callback_queued:
            raise InputError("This torch cannot go on after an error in a sharded backward pass. Use 2.13 or newer.")
        for group in self._groups:
            group._partial_reduce_output = None
            for held in group.fsdp_params:
                held.unsharded_accumulated_grad = None
                if hasattr(held, "_unsharded_param"):
                    held.unsharded_param.grad = None
