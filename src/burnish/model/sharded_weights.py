"""Masters and snapshots that are spread over ranks. FSDP2 makes the working copies, a layer at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from burnish.model.shards import local
from burnish.model.weights import Weights


class ShardedWeights(Weights):
    """A snapshot is in fp32 and sharded like the masters. To compute with it, the two trade their contents."""

    def __init__(self, model: Any, *, frozen: bool = False) -> None:
        masters = [] if frozen else [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._hold(model, {master: master for master in masters})

    @contextmanager
    def using(self, name: str) -> Iterator[None]:
        swaps = self._named(name)
        _trade(swaps)
        try:
            yield
        finally:
            _trade(swaps)

    def commit_gradients(self) -> None:
        """FSDP2 has put them on the masters."""

    def discard_gradients(self) -> None:
        """There are no working copies here."""

    def refresh(self, *, frozen: bool = False) -> None:
        self._note_change(frozen=frozen)


@torch.no_grad()
def _trade(swaps: dict[nn.Parameter, nn.Parameter]) -> None:
    for master, other in swaps.items():
        if other is not master:
            kept = local(master).clone()
            local(master).copy_(local(other))
            local(other).copy_(kept)
