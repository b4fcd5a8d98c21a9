"""Folds an adapter into its base, and checks on some tokens that the model still computes the same."""

import copy
from typing import Any

import torch
from torch import nn

from burnish.errors import InputError, first_line
from burnish.model.load import base_model
from burnish.model.saving import cast_weight, embeddings, saved_dtype

_NUM_PROBES = 32
_TOLERANCE = 1e-3  # of the largest logit; fp32 rounding stays far below it


@torch.no_grad()
def merged(model: Any, dtype: torch.dtype, trained: torch.Tensor | None = None) -> tuple[Any, float]:
    """Merge and use up an fp32 peft model. Returns the plain model in `dtype`, and how far any logit has moved.

    `trained` is the `probe` of the model that was trained, if that was quantized.
    """
    expected = probe(model)
    _untie(model)
    try:
        plain = model.merge_and_unload(safe_merge=True)
    except (NotImplementedError, ValueError) as error:
        raise InputError(f"peft cannot merge this adapter: {first_line(error)}") from error
    _retie(plain)
    if not (drift := _drift(plain, expected)) <= _TOLERANCE * max(1, float(expected.abs().max())):
        raise InputError(f"Merging this adapter would move logits by {drift:.2g}. Serve it unmerged, on its base.")
    expected = expected if trained is None else trained
    if dtype == torch.float32:
        return plain, _drift(plain, expected)
    for name, parameter in plain.named_parameters():
        parameter.copy_(cast_weight(plain, name, parameter, dtype))
    drift = _drift(plain, expected)  # computed in fp32, so that it shows the rounding of the weights alone
    for name, parameter in plain.named_parameters():
        parameter.data = parameter.data.to(saved_dtype(plain, name, dtype))
    for name in plain.config.sub_configs:
        if (part := getattr(plain.config, name)) is not None:
            part.dtype = dtype
    return plain, drift


def adapted_modules(model: nn.Module) -> dict[str, Any]:
    """Find the outermost modules that peft has put in the place of the model's own, by path."""
    found: dict[str, nn.Module] = {}
    for path, module in model.named_modules():
        is_wrapper = hasattr(module, "base_layer") or hasattr(module, "unload_and_optionally_merge_module")
        if is_wrapper and not any(path.startswith(f"{outer}.") for outer in found):
            found[path] = module
    return found


@torch.no_grad()
def folded(module: Any, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Merge a copy of an adapted module that has these tensors, and return the plain module's fp32 parameters."""
    own = dict(module.named_parameters())
    if own.keys() != tensors.keys():
        raise InputError("peft cannot merge this adapter a layer at a time, since layers share its weights. Use LoRA.")
    filled = {id(own[name]): nn.Parameter(tensor.to(torch.float32, copy=True)) for name, tensor in tensors.items()}
    copied = copy.deepcopy(module, filled).to(next(iter(tensors.values())).device).eval()
    try:
        if hasattr(copied, "unload_and_optionally_merge_module"):
            return dict(copied.unload_and_optionally_merge_module(True, False, None).named_parameters())
        copied.merge()
    except (NotImplementedError, ValueError) as error:
        raise InputError(f"peft cannot merge this adapter: {first_line(error)}") from error
    return dict(copied.get_base_layer().named_parameters())


@torch.no_grad()
def probe(model: Any) -> torch.Tensor:
    """Return the logits for ids from all over the vocabulary, through the last, which is where new tokens are."""
    config = model.config.get_text_config()
    ids = torch.linspace(0, config.vocab_size - 1, _NUM_PROBES, device=model.device).round().long()
    return base_model(model.eval())(input_ids=ids[None], use_cache=False).logits.float()


def _drift(model: Any, expected: torch.Tensor) -> float:
    return float((probe(model) - expected).abs().max())


def _untie(model: Any) -> None:
    """Give the head its own weight, since what is merged into one of two tied tables must not reach the other."""
    source, *heads = embeddings(model)
    shared = {parameter.data_ptr() for parameter in source.parameters()}
    for module in (module for head in heads for module in head.modules()):
        weight = dict(module.named_parameters(recurse=False, remove_duplicate=False)).get("weight")
        if weight is not None and weight.data_ptr() in shared:
            module.weight = nn.Parameter(weight.clone(), requires_grad=False)
            _declare_tied(model, False)


def _retie(model: Any) -> None:
    """Tie tables that are still equal."""
    source, *heads = embeddings(model)
    for head in heads:
        is_tied = torch.equal(head.weight, source.weight)
        if is_tied:
            head.weight = source.weight
        _declare_tied(model, is_tied)


def _declare_tied(model: Any, is_tied: bool) -> None:
    """A loader drops the head of a model whose config says that it is tied."""
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = is_tied
