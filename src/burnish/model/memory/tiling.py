"""Runs a module that treats each token by itself on a tile of tokens at a time, and keeps only its input."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from burnish.runtime.randomness import preserve_rng, random_state, set_random_state


class TiledForward:
    """Stands in for a module's `forward`. A tile has up to `numbers` of the input's numbers, in whole rows."""

    def __init__(self, module: nn.Module, numbers: int, *, compiled: bool) -> None:
        own = module.forward
        self.module, self._numbers = module, numbers
        self.plain: Callable[..., Any] = own.plain if isinstance(own, TiledForward) else own
        self._compiled = compiled

    @torch.compiler.disable  # a compiled layer stops here, or it would be compiled anew for each number of tiles
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1:
            return self.plain(*args, **kwargs)
        [whole] = args
        trained = [parameter for parameter in self.module.parameters() if parameter.requires_grad]
        if not (torch.is_grad_enabled() and (whole.requires_grad or trained)):
            return self._joined(whole, self._run)
        # The input is saved before any tile runs, so a layer that is being recomputed can stop here.
        link = _RecomputeTiles.apply(self, whole, *trained)
        # The tiles run just as they will in the backward pass, so that compiled dropout draws the same numbers.
        with torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: _):
            output = self._joined(whole, lambda tile: self._run(tile.requires_grad_(whole.requires_grad)).detach())
        return output.add_(link)

    def gradients(self, whole: Tensor, of_output: Tensor, trained: list[Tensor]) -> list[Tensor | None]:
        """Run each tile again, and return the gradients of the input and of `trained`. Tiles are summed in fp32."""
        of_input = whole.new_empty(whole.shape) if whole.requires_grad else None
        sums: dict[Tensor, Tensor] = {}
        targets = [] if of_input is None else self._tiles(of_input)
        for index, (tile, incoming) in enumerate(zip(self._tiles(whole), self._tiles(of_output), strict=True)):
            with torch.enable_grad():
                output = self._run(tile.requires_grad_(whole.requires_grad))
            wanted = [*trained, tile] if targets else trained
            found = list(torch.autograd.grad(output, wanted, incoming, allow_unused=True))
            if targets:
                targets[index].copy_(found.pop())
            _accumulate(sums, trained, found)
            del output, found
        return [of_input, *(sums.pop(p).to(p.dtype) if p in sums else None for p in trained)]

    @cached_property
    def _run(self) -> Callable[[Tensor], Tensor]:
        return torch.compile(self.plain, dynamic=True) if self._compiled else self.plain

    def _joined(self, whole: Tensor, run: Callable[[Tensor], Tensor]) -> Tensor:
        output, targets = None, []
        for index, tile in enumerate(self._tiles(whole)):
            result = run(tile)
            if output is None:
                targets = self._tiles(output := result.new_empty(whole.shape))
            targets[index].copy_(result)
        assert output is not None
        return output

    def _tiles(self, whole: Tensor) -> list[Tensor]:
        """[..., W] -> [1, n, W] each. They are even, since a last one of a single row would be compiled by itself."""
        rows = whole.detach().reshape(1, -1, whole.shape[-1])
        count = -(-rows.shape[1] // max(1, self._numbers // rows.shape[2]))
        return [tile.detach() for tile in rows.tensor_split(max(1, count), 1)]


class _RecomputeTiles(torch.autograd.Function):
    """Returns zeros that take no memory. The output that they are added to gets the module's backward pass."""

    @staticmethod
    def forward(ctx: Any, tiled: TiledForward, whole: Tensor, *trained: Tensor) -> Tensor:
        kind = whole.device.type
        ctx.tiled, ctx.trained, ctx.randomness = tiled, list(trained), random_state(whole.device)
        ctx.autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        ctx.save_for_backward(whole)
        return whole.new_zeros(()).expand(whole.shape)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, of_output: Tensor) -> tuple[Tensor | None, ...]:
        [whole] = ctx.saved_tensors
        assert set(ctx.trained) <= set(ctx.tiled.module.parameters()), "the weights were swapped during a pass"
        with preserve_rng(whole.device), torch.autocast(*ctx.autocast):
            set_random_state(ctx.randomness, whole.device)
            return None, *ctx.tiled.gradients(whole, of_output, ctx.trained)


def _accumulate(sums: dict[Tensor, Tensor], parameters: list[Tensor], parts: Iterable[Tensor | None]) -> None:
    for parameter, part in zip(parameters, parts, strict=True):
        if part is not None:
            sums[parameter] = sums[parameter].add_(part) if parameter in sums else part.to(torch.float32, copy=True)
