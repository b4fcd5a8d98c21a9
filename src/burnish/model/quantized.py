"""Supports frozen quantized weights under an adapter. transformers and its backends do the quantizing."""

import copy
import logging
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from burnish.errors import InputError
from burnish.runtime.logs import warn_once
from burnish.runtime.serialization import dtype_name

NEEDS_ADAPTER = (
    "Quantized weights cannot be trained themselves. Add an adapter with peft_config (--use_peft), "
    "or load the model without quantization_config."
)


def asks_to_quantize(init_kwargs: Mapping[str, Any]) -> bool:
    """Some quantization configs do the opposite, and unpack a checkpoint into plain weights."""
    config = init_kwargs.get("quantization_config")
    return config is not None and not (config if isinstance(config, Mapping) else vars(config)).get("dequantize")


def keep_trainable(model: nn.Module) -> None:
    """See that the packed weights stay as they are, and that gradients pass through them."""
    for module in model.modules():
        # On some CPUs, bitsandbytes repacks a layer for good at its first pass without gradients, for a kernel
        # that has no backward. Sampling and the reference make such passes.
        if getattr(module, "support_avx512bf16_for_cpu", False):
            vars(module)["support_avx512bf16_for_cpu"] = False
    logging.getLogger("bitsandbytes.autograd._functions").addFilter(_is_informative)


def store_as_bytes(model: Any) -> None:
    """Hold 4-bit weights in uint8, bit for bit, whatever `bnb_4bit_quant_storage` says.

    That option makes them look like floats for FSDP's sake, and a change of precision would then spoil them.
    """
    layers = [m for m in model.modules() if vars(m).get("quant_storage", torch.uint8) != torch.uint8]
    for layer in layers:
        weight = layer.weight
        size = (weight.quant_state.shape.numel() + 1) // 2
        weight.data = weight.data.reshape(-1).view(torch.uint8)[:size, None]
        layer.quant_storage = weight.quant_storage = torch.uint8
    if layers:  # what is saved must describe the weights as they are now, and the given config is the user's
        quantizer = model.hf_quantizer
        quantizer.quantization_config = model.config.quantization_config = copy.copy(quantizer.quantization_config)
        quantizer.quantization_config.bnb_4bit_quant_storage = torch.uint8


def unpack(model: Any) -> None:
    """Dequantize to fp32. An adapter has learned around the error of the packed weights, so merging must keep it."""
    try:
        model.dequantize(torch.float32).float()
    except NotImplementedError as error:
        raise InputError(
            "The adapter's base is quantized in a way that transformers cannot undo, so its weights cannot hold the "
            "sum. Serve the adapter unmerged, on that base."
        ) from error


def quantized_like(packed: Any, weight: torch.Tensor) -> torch.Tensor:
    """Pack `weight` as bitsandbytes would in the place of one of its parameters."""
    state = getattr(packed, "quant_state", None)
    if state is None:
        return type(packed)(weight.clone(), requires_grad=False, has_fp16_weights=False).to(packed.device)
    options = {name: getattr(packed, name) for name in ("blocksize", "quant_type", "quant_storage")}
    return type(packed)(weight.to(state.dtype, copy=True), requires_grad=False, **options).to(packed.device)


def warn_of_slow_products(model: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """transformers has 4-bit layers multiply in fp32 unless told otherwise, and a GPU is much slower at that."""
    in_fp32 = any(getattr(module, "compute_dtype", None) == torch.float32 for module in model.modules())
    if in_fp32 and device.type == "cuda" and dtype != torch.float32:
        name = dtype_name(dtype)
        warn_once(f'4-bit weights are multiplied in fp32, which is slow. Set bnb_4bit_compute_dtype="{name}".')


def _is_informative(record: logging.LogRecord) -> bool:
    """In 8 bits, bitsandbytes reports at every product that it casts the inputs, as it always does."""
    return "inputs will be cast" not in record.getMessage()
