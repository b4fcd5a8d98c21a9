"""Counts what decides a model's memory, from its modules and its config. The model may be on the meta device."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from burnish.model.layers import decoder_layers
from burnish.model.load import base_model, has_adapter, has_scalar_head
from burnish.model.parallel.shards import local

LORA_RANK = 16  # of the adapter that a refusal offers


@dataclass(frozen=True)
class Widths:
    """How many numbers a layer has for each token."""

    hidden: int
    queries: int
    keys: int
    inner: int  # in the MLP, or in all the experts that a token visits
    experts: int  # that a token visits, or 0 without any

    @classmethod
    def of(cls, config: Any, hidden: int) -> Self:
        def stated(*names: str, default: int) -> int:
            """Return the largest value of the first of these names that is set. It may differ from layer to layer."""
            layers = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]
            values = (np.max([getattr(layer, name, None) or 0 for layer in layers]) for name in names)
            return int(next(filter(None, values), default))

        heads = stated("num_attention_heads", default=1)
        head_size = stated("head_dim", default=hidden // heads)
        inner = stated("intermediate_size", "n_inner", "ffn_dim", default=4 * hidden)
        if experts := stated("num_experts_per_tok", default=0):
            shared = stated("shared_expert_intermediate_size", default=0)
            inner = experts * stated("moe_intermediate_size", default=inner) + shared
        return cls(hidden, heads * head_size, stated("num_key_value_heads", default=heads) * head_size, inner, experts)


@dataclass(frozen=True)
class ModelSize:
    """Counts are of numbers unless they are named bytes, and of this rank's share where the model is sharded."""

    dtype: torch.dtype  # that it computes in
    widths: Widths
    num_layers: int
    vocab_size: int  # 0 under a head that gives one score
    parameters: int  # on all ranks
    in_layers: int  # those of them that are in the decoder's layers
    all_trained: int  # on all ranks
    trained: int
    widened: int  # frozen, and yet also held in fp32: beside weights that are trained in full, or given so
    frozen_bytes: float
    linear: int  # in the layers' linear modules, which can be quantized and adapted
    linear_widths: int  # the sum of those modules' inputs and outputs
    largest_linear: int
    trains_layers: bool  # their own weights, rather than an adapter's
    trains_embeddings: bool  # or the head
    is_tied: bool
    has_head_norms: bool  # whether attention normalises its queries and keys
    has_adapter_dropout: bool
    bits: int | None = None  # of the linear modules' weights, if they are quantized
    is_sharded: bool = False

    @classmethod
    def of(cls, model: Any, dtype: torch.dtype, quantization: Any = None) -> Self:
        """`quantization` is the config under which a model on the meta device is going to be loaded."""
        inner = base_model(model)
        layers, embeddings, head = decoder_layers(inner), inner.get_input_embeddings(), inner.get_output_embeddings()
        table = max(embeddings.parameters(), key=torch.numel)  # `weight` may be a copy that an adapter has merged
        tables = [p for module in (embeddings, head) if module for p in module.parameters() if p.shape == table.shape]
        weights = _linear_weights(layers)
        shapes = [getattr(getattr(weight, "quant_state", None), "shape", weight.shape) for weight in weights]
        packed = [parameter for parameter in model.parameters() if not parameter.is_floating_point()]
        plain = [parameter for parameter in model.parameters() if parameter.is_floating_point()]
        trained = sum(local(parameter).numel() for parameter in plain if parameter.requires_grad)
        frozen = sum(local(parameter).numel() for parameter in plain) - trained
        given_wide = sum(p.numel() for p in plain if p.itemsize == 4 and not (p.requires_grad or p.is_meta))
        widths, linear = Widths.of(inner.config.get_text_config(), table.shape[-1]), sum(s.numel() for s in shapes)
        size = cls(
            dtype=dtype,
            widths=widths,
            num_layers=len(layers),
            vocab_size=0 if has_scalar_head(model) else table.shape[0],
            parameters=sum(parameter.numel() for parameter in plain) + linear * bool(packed),
            all_trained=sum(parameter.numel() for parameter in plain if parameter.requires_grad),
            trained=trained,
            widened=0 if dtype == torch.float32 else frozen if trained and not has_adapter(model) else given_wide,
            frozen_bytes=frozen * dtype.itemsize + sum(parameter.nbytes for parameter in packed),
            in_layers=sum(parameter.numel() for layer in layers for parameter in layer.parameters()),
            linear=linear,
            linear_widths=sum(map(sum, shapes)),
            largest_linear=max((shape.numel() for shape in shapes), default=0),
            trains_layers=any(weight.requires_grad for weight in weights),
            trains_embeddings=any(parameter.requires_grad for parameter in tables),
            is_tied=len(set(tables)) < len(tables),
            has_head_norms=any(p.ndim == 1 and len(p) < widths.hidden / 2 for m in layers[:1] for p in m.parameters()),
            has_adapter_dropout=any(
                ".lora_dropout." in name and getattr(m, "p", 0) for name, m in model.named_modules()
            ),
            bits=round(8 * sum(parameter.nbytes for parameter in packed) / linear) if packed and linear else None,
            is_sharded=any(local(parameter) is not parameter for parameter in plain),
        )
        return size if quantization is None else size._under(quantization, layers)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def table(self) -> int:
        """The numbers in the embeddings, and so in the head."""
        return self.vocab_size * self.widths.hidden

    @property
    def master_bytes(self) -> int:
        """What the masters take beside the working copies. In fp32 they are the same tensors."""
        return 0 if self.itemsize == 4 or self.is_sharded else 4 * (self.trained + self.widened)

    @property
    def copy_bytes(self) -> int:
        """What the weights that are trained take as the model computes with them, and so what a snapshot takes."""
        return (4 if self.is_sharded else self.itemsize) * self.trained

    @property
    def weight_bytes(self) -> float:
        return self.frozen_bytes + self.copy_bytes + self.master_bytes

    @property
    def cache_bytes_per_token(self) -> int:
        return 2 * self.num_layers * self.widths.keys * self.itemsize

    def frozen(self) -> Self:
        frozen = replace(self, frozen_bytes=self.frozen_bytes + self.itemsize * self.trained)
        return replace(frozen, all_trained=0, trained=0, widened=0, trains_layers=False, trains_embeddings=False)

    def with_lora(self) -> Self:
        """Return the size under an adapter on all linear modules."""
        return replace(self.frozen(), all_trained=(trained := LORA_RANK * self.linear_widths), trained=trained)

    def quantized(self, bits: int, numbers: int | None = None, *, nested: bool = False) -> Self:
        """Return the size with the linear modules packed. Each block of 64 weights in 4 bits has a scale."""
        scales = 0 if bits > 4 else (1.016 if nested else 4) / 64
        saved = (self.itemsize - bits / 8 - scales) * (self.linear if numbers is None else numbers)
        return replace(self, frozen_bytes=self.frozen_bytes - saved, bits=bits)

    def sharded(self, ranks: int) -> Self:
        return replace(self, is_sharded=True, trained=self.trained // ranks, frozen_bytes=self.frozen_bytes / ranks)

    def _under(self, quantization: Any, layers: list[nn.Module]) -> Self:
        settings = quantization if isinstance(quantization, Mapping) else quantization.to_dict()
        if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
            nested = bool(settings.get("bnb_4bit_use_double_quant"))
            return self.quantized(4 if settings.get("load_in_4bit") else 8, nested=nested)
        # Other methods pack experts too. Without a stated width, the least is assumed, so as to refuse no run in error.
        matrices = sum(p.numel() for layer in layers for p in layer.parameters() if p.ndim > 1 and not p.requires_grad)
        return self.quantized(settings.get("bits") or 4, matrices, nested=True)


def _linear_weights(layers: list[nn.Module]) -> list[Any]:
    """Return the weights of the layers' own linear modules, without those of an adapter."""
    named = (each for layer in layers for each in layer.named_modules())
    return [module.weight for name, module in named if isinstance(module, nn.Linear | Conv1D) and ".lora_" not in name]
