"""Exports a policy's weights as a checkpoint of the plain model has them: a layer at a time, with adapters merged."""

from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from burnish.distributed.world import World
from burnish.model.layers import decoder_layers
from burnish.model.load import base_model
from burnish.model.merging import adapted_modules, folded
from burnish.model.parallel.gathering import read_on_first
from burnish.model.policy import Policy
from burnish.model.saving import embeddings

LayerWeights = dict[str, Tensor]


def stream_to_first_rank(policy: Policy, world: World, take: Callable[[Iterator[LayerWeights]], None]) -> None:
    """Give each layer's weights to `take` on the first rank, as copies on the CPU. All ranks call this together."""
    tensors = exported(policy)
    read_on_first(world, tensors, lambda: take(_parts(policy, tensors)))


def exported(policy: Policy, *, frozen: bool = True) -> Iterator[tuple[str, Tensor]]:
    """Yield what `Policy.export` does, under the names that the tensors have inside any peft wrapper."""
    prefix = next(path for path, module in policy.model.named_modules() if module is base_model(policy.model))
    for name, tensor in policy.export(frozen=frozen):
        yield name.removeprefix(prefix).lstrip("."), tensor


def tied_head(policy: Policy) -> tuple[str, str] | None:
    """Return the names that the head and the embeddings would have in a checkpoint, if they are one tensor."""
    model = base_model(policy.unsharded_model)
    table, *heads = embeddings(model)
    stored = [getattr(module, "token_adapter", module).weight for module in (table, *heads)]  # without trained rows
    if not heads or stored[0] is not stored[1]:
        return None
    paths = {module: path for path, module in model.named_modules()}
    (head,), (source,) = (
        revert_weight_conversion(model, {f"{paths[module]}.weight": torch.empty(0)}) for module in (heads[0], table)
    )
    return head, source


def _parts(policy: Policy, tensors: Iterator[tuple[str, Tensor]]) -> Iterator[LayerWeights]:
    model = base_model(policy.unsharded_model)
    layers, adapted = set(decoder_layers(model)), adapted_modules(model)
    paths = [f"{path}." for path, module in model.named_modules() if module in layers]
    for _, named in groupby(tensors, lambda pair: next(filter(pair[0].startswith, paths), None)):
        part = dict(named)
        for path, module in adapted.items():
            if own := {name.removeprefix(f"{path}."): part.pop(name) for name in list(part) if _is_in(name, path)}:
                part |= {f"{path}.{name}": tensor.to(policy.dtype) for name, tensor in folded(module, own).items()}
        yield _as_saved(model, part)
    if buffers := _saved_buffers(base_model(policy.model), adapted):
        yield _as_saved(model, buffers)


def _is_in(name: str, path: str) -> bool:
    return name.startswith(f"{path}.")


def _saved_buffers(model: Any, adapted: dict[str, nn.Module]) -> LayerWeights:
    computed = dict(model.named_non_persistent_buffers(remove_duplicate=False))
    buffers = {name: buffer for name, buffer in model.named_buffers() if name not in computed}
    return {name: buffer for name, buffer in buffers.items() if not any(_is_in(name, path) for path in adapted)}


def _as_saved(model: Any, part: LayerWeights) -> LayerWeights:
    """Undo how transformers renames and fuses some tensors as it loads them, such as a mixture's experts."""
    saved = revert_weight_conversion(model, part)
    return {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in saved.items()}
