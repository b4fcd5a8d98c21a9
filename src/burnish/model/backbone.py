"""Runs a model's real forward pass, but stops short of the [tokens, vocabulary] logits."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from burnish.errors import InputError
from burnish.kernels.attention import attending
from burnish.kernels.head import Projection
from burnish.model.layouts import Inputs
from burnish.model.load import base_model, has_scalar_head
from burnish.model.rope import RopeScaling

_TINY, _HUGE = 2.0**-20, 2.0**20


class Backbone:
    """A model split at its head. Where that cannot be done exactly, the "hidden states" are the full logits."""

    scalar = False

    def __init__(self, model: Any) -> None:
        self.model, self._rope = model, RopeScaling(model)
        self._head = model.get_output_embeddings()
        projection, self.vocab_size = _probe_head(model, self._head)
        self.has_router_loss = hasattr(model.config.get_text_config(), "output_router_logits") and (
            _run(model, output_router_logits=True).get("aux_loss") is not None
        )
        self.splits = projection is not None
        self.project = projection or Projection(nn.Identity())

    def __call__(self, inputs: Inputs, *, router_loss: bool = False) -> tuple[Tensor, Tensor | None]:
        """Return [B * T, H] hidden states, and the router's load-balancing loss if it is asked for."""
        options: dict[str, Any] = {"output_router_logits": True} if router_loss else {}
        kept: list[Tensor] = []

        def keep(_: nn.Module, args: tuple[Tensor]) -> Tensor:
            kept.append(args[0])
            return args[0][..., :0, :]

        with self._head.register_forward_pre_hook(keep) if self.splits else nullcontext():
            output = self._forward(inputs, **options)
        hidden = kept[0] if self.splits else output.logits
        return hidden.flatten(0, -2), output.aux_loss if router_loss else None

    def _forward(self, inputs: Inputs, **options: Any) -> Any:
        if inputs.positions is not None:
            options["position_ids"] = inputs.positions
        options |= inputs.extra
        scaling = nullcontext() if inputs.lengths is None else self._rope.by_sequence(inputs.lengths)
        with attending(inputs.attention), inputs.embedded_by(self.model), scaling:
            # The router's loss weighs tokens by `attention_mask`, so a shared token counts once per sequence.
            # With a cache, even models that honour the layout would attend across sequences.
            return self.model(input_ids=inputs.tokens, attention_mask=inputs.counts, use_cache=False, **options)

    def plain(self, tokens: Tensor) -> Tensor:
        """[B, T] ids -> [B * T, V], the model's own outputs."""
        return self.model(input_ids=tokens, use_cache=False).logits.flatten(0, 1)


class ScalarBackbone(Backbone):
    """A classifier with one label, read at every position. Its "hidden states" are those numbers."""

    scalar = True

    def __init__(self, model: Any) -> None:
        self.model, self._rope = model, RopeScaling(model)
        self._head = base_model(model).score
        self.vocab_size = model.get_input_embeddings().weight.shape[0]
        self.has_router_loss = self.splits = False
        self.project = Projection(nn.Identity())

    def __call__(self, inputs: Inputs, *, router_loss: bool = False) -> tuple[Tensor, Tensor | None]:
        scores: list[Tensor] = []
        config = self.model.config.get_text_config()
        pad, config.pad_token_id = getattr(config, "pad_token_id", None), 0  # for the pooling, whose result is unused
        try:
            with self._head.register_forward_hook(lambda _, args, output: scores.append(output)):
                self._forward(inputs)
        finally:
            config.pad_token_id = pad
        if not scores:
            name = type(self.model).__name__
            raise InputError(f"{name} does not score tokens with its `score` layer. Use another model.")
        return scores[0].flatten(0, -2), None

    def plain(self, tokens: Tensor) -> Tensor:
        return self(Inputs(tokens, torch.ones_like(tokens)))[0]


def backbone_of(model: Any) -> Backbone:
    return ScalarBackbone(model) if has_scalar_head(model) else Backbone(model)


@torch.no_grad()
def _run(model: Any, **options: Any) -> Any:
    tokens = torch.ones(1, 2, dtype=torch.long, device=model.device)
    return model(input_ids=tokens, attention_mask=tokens, use_cache=False, **options)


def _probe_head(model: Any, head: nn.Module | None) -> tuple[Projection | None, int]:
    """Swap the head's output for a known ramp, and see what the model makes of it. Config names are unreliable."""
    ramps: list[Tensor] = []

    def swap(_: nn.Module, args: object, output: Tensor) -> Tensor:
        ramp = torch.linspace(-60, 60, output.shape[-1], device=output.device)
        ramp[0], ramp[1] = _TINY, _HUGE
        ramps.append(ramp)
        return ramp.expand_as(output).clone()

    with nullcontext() if head is None else head.register_forward_hook(swap):
        logits = _run(model).logits[0, -1].float()
    if head is None or len(ramps) != 1 or ramps[0].shape != logits.shape:
        return None, len(logits)
    scale, top = float(logits[0]) / _TINY, float(logits[1])
    projection = Projection(head, scale, top if top < scale * _HUGE / 2 else None)
    exact = torch.allclose(projection.finish(ramps[0]), logits, rtol=1e-5, atol=1e-6)
    return (projection if exact else None), len(logits)
