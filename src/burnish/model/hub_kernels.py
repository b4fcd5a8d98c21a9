"""Keeps transformers and bitsandbytes from fetching kernels from the hub, unless the user asks for them.

A hub kernel is code that nobody here has chosen, and it cannot be had offline.
"""

import importlib
import logging
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import transformers
from torch import nn
from transformers.integrations import hub_kernels
from transformers.quantizers import AutoQuantizationConfig

from burnish.errors import InputError
from burnish.model.layers import attached
from burnish.runtime.logs import warn_once

_ALLOW = "To allow that, set use_kernels=True in model_init_kwargs."
_IMPLEMENTATIONS = ("attn_implementation", "experts_implementation")
_BUILT_IN = (None, "eager", "sdpa", "flex_attention", "auto", "batched_mm", "grouped_mm")
# transformers multiplies in these quantized formats with hub kernels. It can unpack the first three instead.
_UNPACKABLE = ("mxfp4", "fp8", "mxfp8")
_PACKED = ("eetq", "fbgemm_fp8", "nvfp4", "metal")


def asks_for_kernels(options: Mapping[str, Any]) -> bool:
    return bool(options.get("use_kernels") or options.get("kernel_config"))


@contextmanager
def fetching_nothing(auto: Any, config: Any, options: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield options under which `auto.from_pretrained` fetches only the kernels that `options` name."""
    if asks_for_kernels(options):
        yield options
        return
    # A few models fetch a kernel as they are built, whatever the options, and do without it if that fails.
    fetch = hub_kernels.get_kernel
    named = repr([options.get(key) for key in _IMPLEMENTATIONS])

    def fetch_if_named(name: str, *arguments: Any, **settings: Any) -> Any:
        if name not in named:
            raise InputError(f"This model needs the kernel {name}, which would be fetched from the hub. {_ALLOW}")
        return fetch(name, *arguments, **settings)

    with attached("get_kernel", {hub_kernels: fetch_if_named}):
        yield _safe_options(auto, config, options)


def settle_kernels(model: nn.Module, *, asked: bool = False) -> None:
    """Fix the code of a model that is on its device. transformers would choose anew at each `train()` and `eval()`.

    Where transformers turns hub kernels on by default, their being on does not show that the user asked for them.
    """
    for part in model.modules():
        if not (isinstance(part, transformers.PreTrainedModel) and part.use_kernels):
            continue
        on_by_default = hasattr(part, "reset_kernels")  # which came in the same releases
        if on_by_default and not asked and getattr(part, "kernel_config", None) is None:
            part.reset_kernels()
        else:
            mode = importlib.import_module("kernels").Mode.TRAINING  # without dropout, burnish trains in eval mode
            part.set_use_kernels(True, mode=mode)
            part._use_kernels = False  # the setter would take them out again


def import_bitsandbytes() -> None:
    """Import it before peft or transformers does, since on some CPUs that fetches a kernel which we never use."""
    if "bitsandbytes" in sys.modules or not transformers.utils.is_bitsandbytes_available():
        return
    logging.getLogger("bitsandbytes.backends.cpu.ops").addFilter(lambda record: "kernels" not in record.getMessage())
    modules: dict[str, Any] = sys.modules
    kernels, modules["kernels"] = modules.get("kernels"), None
    try:
        importlib.import_module("bitsandbytes")
    finally:
        del modules["kernels"]
        if kernels is not None:
            modules["kernels"] = kernels


def _safe_options(auto: Any, config: Any, options: dict[str, Any]) -> dict[str, Any]:
    safe: dict[str, Any] = {"use_kernels": False}
    parts = [config, *(getattr(config, name, None) for name in config.sub_configs)]
    for key in _IMPLEMENTATIONS:
        if key not in options and any(getattr(part, f"_{key}", None) not in _BUILT_IN for part in parts):
            safe[key] = None  # the model's files chose it, and the user did not
    if "attn_implementation" in options:
        model_class = auto._model_mapping.get(type(config), None)
        safe["attn_implementation"] = _installed_attention(options["attn_implementation"], model_class)
    if stored := getattr(config, "quantization_config", None):
        import_bitsandbytes()
        if options.get("quantization_config") is None:
            safe |= _unpacking(stored)
    return options | safe


def _installed_attention(name: Any, model_class: Any) -> Any:
    """transformers swaps a FlashAttention that is missing, or does not suit the model, for one from the hub."""
    if isinstance(name, dict):  # one for each part of the model
        return {part: _installed_attention(value, model_class) for part, value in name.items()}
    if not (flash := re.fullmatch(r"(?:paged\|)?(flash_attention_(\d))", name or "")):
        return name
    is_installed = getattr(transformers.utils, f"is_flash_attn_{flash[2]}_available", bool)
    suited = getattr(model_class, "_compatible_flash_implementations", None)
    if is_installed() and (suited is None or flash[1] in suited):
        return name
    warn_once(f"attn_implementation={name!r} is not used, since it would be fetched from the hub. {_ALLOW}")
    return None


def _unpacking(stored: dict[str, Any]) -> dict[str, Any]:
    method = stored.get("quant_method")
    if method in _PACKED:
        raise InputError(f"Weights in {method} need kernels that would be fetched from the hub. {_ALLOW}")
    if method not in _UNPACKABLE:
        return {}
    warn_once(f"The {method} weights are unpacked, since their kernels would be fetched from the hub. {_ALLOW}")
    return {"quantization_config": AutoQuantizationConfig.from_dict(stored | {"dequantize": True})}
