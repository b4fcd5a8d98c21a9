"""Takes over a model's attention through transformers' own interfaces, without replacing any of its code.

transformers asks a registered mask function for a mask once per forward pass, and hands the answer to every
attention layer. Ours answers with an `Attention` object that knows the layout. It travels with each layer's
arguments, so a layer that is recomputed during the backward pass sees it too.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

_NAME = "burnish"


class Unsupported(Exception):
    """The model does something that a fast path would get wrong. The message says what."""


@dataclass(frozen=True)
class Window:
    """How far back a layer looks: over the last `size` tokens, within chunks of `size`, or without limit."""

    size: int | None = None
    chunked: bool = False

    def first(self, positions: Any) -> Any:
        """Return the earliest position that each of `positions` (an array or a tensor) may see. It can be negative."""
        if self.size is None:
            return positions * 0
        return positions - (positions % self.size if self.chunked else self.size - 1)


@dataclass(frozen=True)
class Scoring:
    """How a layer turns dot products into weights."""

    scale: float
    dropout: float = 0.0
    softcap: float | None = None
    sinks: Tensor | None = None  # [H], a logit for each head that takes weight and gives nothing

    def weights(self, products: Tensor, bias: Tensor) -> Tensor:
        """[B, KV heads, heads per KV head, ..., K] dot products -> weights. `bias` is -inf where a key is hidden."""
        logits = products.float() * self.scale
        if self.softcap is not None:
            logits = torch.tanh(logits / self.softcap) * self.softcap
        logits = logits + bias
        if self.sinks is None:
            weights = logits.softmax(-1)
        else:
            sinks = self.sinks.float().view(1, *logits.shape[1:3], *[1] * (logits.ndim - 3))
            weights = (logits - torch.logaddexp(logits.logsumexp(-1, keepdim=True), sinks)).exp()
        return (nn.functional.dropout(weights, self.dropout) if self.dropout else weights).to(products.dtype)


class Attention(ABC):
    """Computes attention for one forward pass, whose layout it knows. Layers receive it in place of a mask."""

    @abstractmethod
    def __call__(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """[B, H, T, D] queries, and keys and values with their own number of heads -> [B, T, H, D]."""


AttentionFactory = Callable[[Window], Attention]
_factory: ContextVar[AttentionFactory] = ContextVar("attention_factory")


@contextmanager
def routed(model: Any, implementation: str = _NAME) -> Iterator[None]:
    """Send the language model's attention through burnish, and give it back afterwards."""
    config = model.config.get_text_config()
    original = config._attn_implementation
    config._attn_implementation = implementation
    try:
        yield
    finally:
        config._attn_implementation = original


def present_attention(model: Any) -> AbstractContextManager[None]:
    """Return a block in which, whenever it is entered, the model has the attention that it has now."""
    return routed(model, model.config.get_text_config()._attn_implementation)


@contextmanager
def attending(factory: AttentionFactory | None) -> Iterator[None]:
    """Set what a routed model gets when it asks for its masks."""
    token = _factory.set(factory) if factory else None
    try:
        yield
    finally:
        if token:
            _factory.reset(token)


def _mask(config: Any, local_size: int | None = None, use_vmap: bool = False, **_: Any) -> Attention:
    """Answer a request for a mask. The model's own would count places in the row, not positions in a sequence."""
    if use_vmap:
        raise Unsupported("it adds rules of its own to the causal mask")
    chunked = local_size is not None and local_size == getattr(config, "attention_chunk_size", None)
    return _factory.get()(Window(local_size, chunked))


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, Attention):
        raise Unsupported("it builds its attention masks by itself")
    scoring = Scoring(query.shape[-1] ** -0.5 if scaling is None else scaling, dropout, softcap, s_aux)
    return attention_mask(module, query, key, value, scoring), None


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, _mask)
