"""Finds the MLPs and norms that can run in tiles, by trying the modules of a small copy of the model."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from burnish.kernels.selection import disagreement
from burnish.model.checks import VOCABULARY, miniature
from burnish.model.layers import decoder_layers

_Kind = tuple[str, type]  # what a module's parent calls it, and its class


@dataclass(frozen=True)
class TokenwiseModules:
    """Modules that turn one tensor into another of its shape, each row by itself."""

    mlps: list[nn.Module]  # children of the decoder's layers, with several matrices
    norms: list[nn.Module]  # anywhere else in the decoder, with vectors as their only weights


def tokenwise_modules(model: Any) -> TokenwiseModules:
    """Return those of a model without peft's wrapper. It is not run, so it may be sharded or on the meta device."""
    try:
        mlp_kinds, norm_kinds = _passing_kinds(miniature(model))
    except Exception:  # a small copy may fail in any way
        return TokenwiseModules([], [])
    mlps = [m for layer in decoder_layers(model) for name, m in layer.named_children() if (name, type(m)) in mlp_kinds]
    inside = {module for mlp in mlps for module in mlp.modules()}
    return TokenwiseModules(mlps, [m for m, kind in _kinds(model).items() if kind in norm_kinds and m not in inside])


def _kinds(model: Any) -> dict[nn.Module, _Kind]:
    return {module: (path.rpartition(".")[2], type(module)) for path, module in model.get_decoder().named_modules()}


@torch.no_grad()
def _passing_kinds(small: Any) -> tuple[set[_Kind], set[_Kind]]:
    """Return the kinds of MLP and of norm of which every module passes the trial, on the input that it really gets."""
    kinds, children = _kinds(small), {child for layer in decoder_layers(small) for child in layer.children()}
    mlps = {m for m in children if sum(p.ndim > 1 for p in m.parameters()) > 1}
    norms = {m for m in kinds if {p.ndim for p in m.parameters()} == {1}}
    calls: dict[nn.Module, tuple[Any, Any]] = {}

    def note(module: nn.Module, args: Any, kwargs: Any) -> None:
        calls[module] = args, kwargs

    handles = [module.register_forward_pre_hook(note, with_kwargs=True) for module in mlps | norms]
    small(input_ids=torch.arange(1, 15).view(2, 7) % VOCABULARY, use_cache=False)
    for handle in handles:
        handle.remove()
    failed = {kinds[m] for m in mlps | norms if m not in calls or not _is_tokenwise(m, *calls[m])}
    return {kinds[m] for m in mlps} - failed, {kinds[m] for m in norms} - failed


def _is_tokenwise(module: nn.Module, args: Any, kwargs: Any) -> bool:
    if kwargs or len(args) != 1 or not isinstance(args[0], Tensor):
        return False
    whole = args[0]
    try:
        with _Choices() as choices:
            expected = module(whole.clone())
        rows = whole.reshape(1, -1, whole.shape[-1])
        found = torch.cat([module(tile.clone()) for tile in rows.split(3, 1)], 1).reshape(whole.shape)
        return not choices.made and expected.shape == whole.shape and disagreement(found, expected) < 1e-5
    except Exception:  # it wants another shape, or returns more than a tensor
        return False


class _Choices(TorchFunctionMode):
    """Notices a router, by its indices. A mixture's balancing loss and its experts' capacity span all its tokens."""

    made = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        self.made |= any(isinstance(each, Tensor) and each.dtype == torch.int64 for each in tree_leaves(result))
        return result
