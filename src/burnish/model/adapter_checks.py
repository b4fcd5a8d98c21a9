"""Checks that an adapter acts on each token by itself, and that it can learn to write the stop tokens."""

import copy
import warnings
from collections.abc import Collection
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from burnish.errors import InputError
from burnish.model.adapter_base import stops_of
from burnish.runtime.logs import log

_TOLERANCE = 0.02  # of the adapter's own effect
_ROUNDING = 1e-6  # of the layer's output: a smaller effect is none
# Shares of a typical row's length. SmolLM2-135M's <|im_end|> is 0.02 from another row, its instruct model's 0.14, and
# ordinary tokens' over 0.4.
_NEAR, _NEAR_IF_LEARNED = 0.3, 0.05
_CHUNK_ROWS = 8192


def require_supported(model: Any) -> None:
    from peft.tuners import lora
    from peft.tuners.tuners_utils import BaseTunerLayer

    if any(config.is_prompt_learning for config in model.peft_config.values()):
        raise InputError("Adapters that insert virtual tokens are not supported: use LoraConfig.")
    kinds = {}
    for layer in model.modules():
        if isinstance(layer, BaseTunerLayer) and any(p.requires_grad for p in layer.parameters()):
            variants = tuple(map(type, getattr(layer, "lora_variant", {}).values()))
            if variants or "forward" in vars(layer) or not isinstance(layer, lora.LoraLayer):
                kinds[type(layer), variants] = layer
    for (kind, variants), layer in kinds.items():
        if not _acts_on_each_token(layer):
            name = variants[0].__name__ if variants else f"{kind.__module__}.{kind.__name__}"
            raise InputError(
                f"This adapter is not supported: what its {name} does to a token depends on the other tokens of a "
                "batch, or on more than the tokens. Use LoraConfig without alora_invocation_tokens."
            )


def train_indistinct_stops(inner: Any, name: str, stops: Collection[int], *, by_lora: bool) -> None:
    """Train the head's rows for stops that it cannot tell from other tokens, or with `by_lora` the whole head."""
    from peft.utils.other import TrainableTokensWrapper, set_additional_trainable_modules

    head, table = inner.get_output_embeddings(), inner.get_input_embeddings()
    has_rows = isinstance(head, TrainableTokensWrapper)
    if head is None or not (has_rows or (type(head) is torch.nn.Linear and not head.weight.requires_grad)):
        return
    config = inner.peft_config[name]
    trained = list(head.token_adapter.token_indices[name]) if has_rows else []
    if not (rows := [stop for stop in _indistinct(head.weight, stops, stops_of(inner)) if stop not in trained]):
        return
    paths = {module: path for path, module in inner.named_modules()}
    log.info(
        "The head cannot tell the stop (id %s) from other tokens, so its row is trained with the adapter.", rows[0]
    )
    if by_lora:
        _adapt_head(inner, name, paths[head])
        return
    if not hasattr(config, "trainable_token_indices"):
        config.modules_to_save = [*(config.modules_to_save or ()), paths[head]]
        added: dict[str, Any] = {"modules_to_save": [paths[head]]}
    else:
        # peft trains tied rows through the embedding. Where something else has wrapped that, the head goes alone.
        shared = has_rows and head.token_adapter.tied_adapter
        owner = table if shared or (isinstance(table, torch.nn.Embedding) and table.weight is head.weight) else head
        given = config.trainable_token_indices or {}
        given = given if isinstance(given, dict) else {paths[table]: given}
        others = {path: ids for path, ids in given.items() if not any(paths[m].endswith(path) for m in (owner, head))}
        config.trainable_token_indices = others | {paths[owner]: trained + rows}
        if has_rows:
            _add_rows(owner.token_adapter, name, trained + rows)
            return
        added = {"trainable_token_indices": {paths[owner]: rows}}
    set_additional_trainable_modules(
        inner, SimpleNamespace(inference_mode=False, **added), inner.config.to_dict(), name
    )


@torch.no_grad()
def _acts_on_each_token(layer: Any) -> bool:
    """Try a copy with other weights. If those change nothing, the adapter is waiting to be told where it applies."""
    base = layer.get_base_layer()
    if not isinstance(base, nn.Linear | Conv1D):
        return not list(base.children())  # an embedding or a norm, as against a whole block
    copied, generator = copy.deepcopy(layer).float().eval(), torch.Generator().manual_seed(0)
    width = base.nx if isinstance(base, Conv1D) else base.in_features
    inputs = torch.randn(2, 3, width, generator=generator).to(base.weight.device)
    try:
        with torch.random.fork_rng(devices=[]):
            before = copy.deepcopy(copied)(inputs)
            for parameter in (parameter for parameter in copied.parameters() if parameter.requires_grad):
                parameter += 0.1 * torch.randn(parameter.shape, generator=generator).to(parameter.device)
            together = copied(inputs)
            apart = torch.cat([copied(token) for token in inputs.view(-1, 1, 1, width)]).view_as(together)
    except (TypeError, ValueError):  # it needs an argument that only its own model passes
        return False
    size, effect, error = (float(each.norm()) for each in (before, together - before, together - apart))
    return effect >= _ROUNDING * size and error <= _TOLERANCE * effect


@torch.no_grad()
def _indistinct(weight: torch.Tensor, stops: Collection[int], learned: Collection[int]) -> list[int]:
    """Find the stops whose row is near another's, or near their mean, as that of a new token is."""
    ids = sorted(stop for stop in stops if stop < len(weight))
    rows, distances, lengths = weight[ids].float(), [], []
    total = rows.new_zeros(1, weight.shape[1])
    for chunk in map(torch.Tensor.float, weight.split(_CHUNK_ROWS)):
        distances.append(torch.cdist(rows, chunk))
        lengths.append(chunk.norm(dim=1))
        total += chunk.sum(0)
    distance = torch.cat([*distances, torch.cdist(rows, total / len(weight))], 1)
    distance[:, ids] = torch.inf  # one stop does as well as another
    shares = (distance.min(1).values / torch.cat(lengths).median()).tolist()
    return [i for i, share in zip(ids, shares, strict=True) if share < (_NEAR_IF_LEARNED if i in learned else _NEAR)]


def _adapt_head(inner: Any, name: str, path: str) -> None:
    import peft

    configs, alone = inner.peft_config, copy.copy(config := inner.peft_config[name])
    alone.target_modules, alone.layers_to_transform, alone.layers_pattern = {path}, None, None
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of a second adapter, and of a tied head
        peft.inject_adapter_in_model(alone, inner, name)
    configs[name], config.layers_to_transform, config.layers_pattern = config, None, None
    inner.peft_config = configs
    config.target_modules = {path for path, module in inner.named_modules() if hasattr(module, "lora_A")}


@torch.no_grad()
def _add_rows(layer: Any, name: str, ids: list[int]) -> None:
    before = layer.trainable_tokens_delta[name]
    layer.update_layer(name, token_indices=ids)
    layer.trainable_tokens_delta[name][: len(before)] = before
