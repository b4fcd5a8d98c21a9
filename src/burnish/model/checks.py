"""Finds out by experiment what a model can do, on the model itself and on a small copy of it."""

import copy
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from burnish.errors import InputError
from burnish.kernels.attention import Attention, Scoring, Unsupported, routed
from burnish.kernels.sdpa import BlockAttention
from burnish.kernels.tree import build_tree
from burnish.model.backbone import Backbone, backbone_of
from burnish.model.layouts import LAYOUTS, Layout, tree_inputs
from burnish.model.load import base_model

WINDOW = 8
VOCABULARY = 64
_MOST_PARAMETERS = 50_000_000
# Sizes that no other setting has to agree with.
_LIMITS = {
    "vocab_size": VOCABULARY,
    "vocab_size_per_layer_input": VOCABULARY,
    "pad_token_id": 0,
    "sliding_window": WINDOW,
    "attention_chunk_size": WINDOW,
}
_WIDTHS = ("intermediate_size", "intermediate_size_mlp", "n_inner", "ffn_dim", "ffn_hidden_size", "lora_rank")
_FAR = 8704  # tokens; past the point at which any known model starts to scale by a token's index in its row
_CPU = torch.device("cpu")
_value_checks: dict[tuple[type, str, Layout], str | None] = {}


@dataclass(frozen=True)
class AttentionSpec:
    """One attention layer, and the shape of what it would cache for a token."""

    module: nn.Module
    heads: int
    key_size: int
    value_size: int
    dtype: torch.dtype


@dataclass(frozen=True)
class Capabilities:
    """What a model can do, whichever layout the user has asked for."""

    fastest_layout: Layout  # it computes this one exactly, and so every slower one
    obstacles: dict[Layout, str] = field(default_factory=dict)  # why it cannot use each faster one
    attention: list[AttentionSpec] = field(default_factory=list)  # empty unless the model itself was seen to attend

    @property
    def supports_paged_cache(self) -> bool:
        """Tell whether the sampling engine can run it: requests share prefixes, and each layer has one cache."""
        return self.fastest_layout == "tree" and 0 < len(self.attention) == len({s.module for s in self.attention})

    def require(self, layout: Layout | None) -> None:
        if layout is not None and layout not in LAYOUTS:
            raise InputError(f"layout={layout!r} is unknown: use one of {', '.join(LAYOUTS)}, or leave it unset.")
        if layout in self.obstacles:
            raise InputError(
                f"This model cannot use layout={layout!r}, as {self.obstacles[layout]}. Leave layout unset."
            )


def check_model(backbone: Backbone) -> Capabilities:
    """Try each layout on the model, from the fastest on, until one gives the numbers of its plain forward pass."""
    obstacles: dict[Layout, str] = {}
    for layout in LAYOUTS[:-1]:
        try:
            specs = _check_isolation(backbone, layout)
            _check_values(base_model(backbone.model), layout)
            return Capabilities(layout, obstacles, specs)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a model that was not written for this may fail in any way
            obstacles[layout] = str(error) if isinstance(error, Unsupported) else f"it rejects our attention ({error})"
    return Capabilities("rows", obstacles)


def check_miniature(model: Any) -> Capabilities:
    """Check a small copy in place of a model that cannot be run by one rank alone."""
    try:
        small = backbone_of(miniature(model))
    except Exception as error:  # a copy that runs may still fail when its head or its router is tried
        return Capabilities("rows", dict.fromkeys(LAYOUTS[:-1], str(error)))
    return replace(check_model(small), attention=[])


class _Recorder(Attention):
    def __init__(self, inner: Attention, specs: list[AttentionSpec]) -> None:
        self._inner, self._sites = inner, specs

    def __call__(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        self._sites.append(AttentionSpec(module, key.shape[1], key.shape[-1], value.shape[-1], value.dtype))
        return self._inner(module, query, key, value, scoring)


@torch.enable_grad()
def _check_isolation(backbone: Backbone, layout: Layout) -> list[AttentionSpec]:
    """Check on the real model that every layer attends through us, and that nothing passes between sequences."""
    model, specs, embeddings = backbone.model, list[AttentionSpec](), list[Tensor]()
    tree = build_tree([np.array([1, 2, token, token]) for token in (3, 4, 5)], share=layout == "tree")
    inputs = tree_inputs(tree, model.device, lambda *arguments: _Recorder(BlockAttention(*arguments), specs))

    def watch(_: nn.Module, args: object, output: Tensor) -> Tensor:
        embeddings.append(output.detach().requires_grad_())
        return embeddings[-1].clone()

    with routed(model), model.get_input_embeddings().register_forward_hook(watch):
        hidden, _ = backbone(inputs)
    layers = model.config.get_text_config().num_hidden_layers
    if len(specs) < layers:
        raise Unsupported(f"{layers - len(specs)} of its {layers} layers mix tokens by other means than attention")
    # Exactly zero: a short convolution can leak less than any tolerance would notice.
    (gradient,) = torch.autograd.grad(hidden[tree.paths[1]].float().sin().sum(), embeddings[0])
    if gradient[0, np.setdiff1d(np.arange(len(tree)), tree.paths[1])].any():
        raise Unsupported("tokens reach each other outside attention")
    return specs


def _check_values(model: Any, layout: Layout) -> None:
    key = (type(model), model.config.to_json_string(), layout)
    if key not in _value_checks:
        _value_checks[key] = _compare_miniature(miniature(model), layout)
    if reason := _value_checks[key]:
        raise Unsupported(reason)


@torch.no_grad()
def _compare_miniature(model: Any, layout: Layout) -> str | None:
    """Compare branches longer than the window, at the far end of a long row, with the plain forward pass."""
    rng = np.random.default_rng(0)
    filler = list(rng.integers(1, VOCABULARY - 1, (_FAR // 32, 34)))
    prefix = np.full(WINDOW + 3, VOCABULARY - 1)  # the largest id sorts last
    probes = [np.concatenate([prefix, branch]) for branch in rng.integers(1, VOCABULARY, (2, 2 * WINDOW + 1))]
    tree = build_tree(filler + probes, share=layout == "tree")
    backbone = backbone_of(model)
    with routed(model):
        hidden, _ = backbone(tree_inputs(tree, _CPU))
    found = backbone.project(hidden[np.concatenate(tree.paths[-2:])])
    expected = backbone.plain(torch.tensor(np.stack(probes)))
    error = float((found - expected).abs().max() / expected.abs().max())
    return None if error < 1e-4 else f"its logits change by {error:.2%} with a sequence's place in the row"


def miniature(model: Any) -> Any:
    """Build a random model of the same kind, as small as can be. Not all can be made narrow or shallow."""
    failure: Exception = Unsupported("it stays too large")
    for shallow, narrow in ((True, True), (False, True), (True, False), (False, False)):
        try:
            config = _shrink(model.config, shallow, narrow)
            with torch.device("meta"):
                if type(model)(config).num_parameters() > _MOST_PARAMETERS:
                    continue
            return _build(type(model), config)
        except Exception as error:  # anything can go wrong in a model given sizes that its authors never tried
            failure = error
    raise Unsupported(f"no small copy of it could be built to check ({type(failure).__name__}: {failure})")


def _shrink(original: Any, shallow: bool, narrow: bool) -> Any:
    config = copy.deepcopy(original)
    text = config.get_text_config()
    _limit(text, _LIMITS)
    if shallow:
        _keep_each_kind_of_layer(text)
    if narrow:
        _keep_two_heads(text)
    for name in config.sub_configs:  # towers that text never reaches
        if (tower := getattr(config, name, None)) is not None and tower is not text:
            _limit(tower, {"num_hidden_layers": 1, "depth": 1})
            if narrow:
                _keep_two_heads(tower)
    config._attn_implementation = "eager"
    return config


def _limit(config: Any, limits: dict[str, int]) -> None:
    for name, value in list(vars(config).items()):
        if type(value) is int and (name in limits or name.endswith(_WIDTHS)):
            setattr(config, name, min(value, limits.get(name, 32)))


def _keep_each_kind_of_layer(config: Any) -> None:
    depth = config.num_hidden_layers
    per_layer = {name: value for name, value in vars(config).items() if isinstance(value, list) and len(value) == depth}
    kinds = [repr([value[layer] for value in per_layer.values()]) for layer in range(depth)]
    last_new = max(kinds.index(kind) for kind in kinds)
    config.num_hidden_layers = keep = min(depth, max(2, last_new + 1))
    for name, value in per_layer.items():
        setattr(config, name, value[:keep])


def _keep_two_heads(config: Any) -> None:
    name = next((name for name in ("num_attention_heads", "num_heads") if hasattr(config, name)), None)
    if name is None:
        return
    heads, settings = getattr(config, name), vars(config)
    config.hidden_size = 2 * (settings.get("head_dim") or config.hidden_size // heads)
    setattr(config, name, 2)
    if settings.get("num_key_value_heads"):
        config.num_key_value_heads = 2 if settings["num_key_value_heads"] == heads else 1


@torch.no_grad()
def _build(model_class: Any, config: Any) -> Any:
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(0)
        model = model_class(config).float().eval()
        # The usual small initial weights make attention nearly uniform, which would hide a wrong position.
        for parameter in model.parameters():
            if parameter.ndim > 1:
                parameter.normal_(std=config.get_text_config().hidden_size ** -0.5)
    model(input_ids=torch.ones(1, 2, dtype=torch.long), use_cache=False)
    return model
