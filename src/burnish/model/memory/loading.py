"""Has transformers read weights to their device without a second copy, and says so clearly when they do not fit."""

import gc
import os
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from safetensors import safe_open
from transformers import modeling_utils

from burnish.errors import InputError
from burnish.model.device_map import too_large
from burnish.model.hub_kernels import asks_for_kernels
from burnish.model.layers import attached
from burnish.model.quantized import asks_to_quantize

_NO_THREADS = "HF_DEACTIVATE_ASYNC_LOAD"


def load_onto(device: torch.device, load: Callable[..., Any], config: Any, options: dict[str, Any]) -> Any:
    """Call a `from_pretrained` under `straight_onto`. Weights that the files lack start as they would on a CPU."""
    on_cpu, on_gpu = torch.get_rng_state(), torch.cuda.get_rng_state(device) if device.type == "cuda" else None
    with straight_onto(device, config, options) as placed:
        model = load(**placed)
    if on_gpu is None or placed is options:
        return model
    # Some models draw numbers for weights that they have loaded. On a CPU that shifts the draws for a new head.
    if any(p.is_cpu for p in model.parameters()) and not torch.equal(on_gpu, torch.cuda.get_rng_state(device)):
        del model
        gc.collect()
        torch.set_rng_state(on_cpu)
        torch.cuda.set_rng_state(on_gpu, device)
        model = load(**options)
    return model.to(device)


@contextmanager
def straight_onto(device: torch.device, config: Any, options: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield options under which `from_pretrained` copies each weight from its file to the device.

    Buffers, and the weights that the files lack, are still made on the CPU. So call `to(device)` afterwards.
    """
    is_packed = asks_to_quantize({"quantization_config": getattr(config, "quantization_config", None)} | options)
    # A quantizer places its weights itself, and hub kernels would be chosen at once, for inference.
    if is_packed or asks_for_kernels(options):
        yield options
        return
    if device.type == "cpu":
        with _one_tensor_at_a_time() if _is_converted(config, options.get("dtype")) else nullcontext():
            yield options
        return
    with (
        # A new head must be drawn as it is for a sharded model, or neither could resume the other's checkpoints.
        attached("get_device", {modeling_utils: lambda *_, **__: torch.device("cpu")}),
        # It would put all weights in one block, of which the allocator can hand back no part once they are offloaded.
        attached("caching_allocator_warmup", {modeling_utils: lambda *_, **__: None}),
    ):
        yield options | {"device_map": {"": device}}


@contextmanager
def refusing_too_large(
    source: Any,
    device: torch.device,
    *,
    has_device_map: bool = False,
    quantized: bool = False,
    remedy: str | None = None,
) -> Iterator[None]:
    """Turn a lack of memory on the GPU, while `source` is loaded, into an `InputError`."""
    before = _num_failed_allocations(device)
    try:
        yield
    except RuntimeError as error:
        # transformers reports whatever went wrong in converting a weight as an error of its own.
        if not isinstance(error, torch.OutOfMemoryError) and _num_failed_allocations(device) == before:
            raise
        traceback.clear_frames(error.__traceback__)  # a notebook keeps the error, and with it half of the model
        name = (getattr(source, "name_or_path", "") or "The model") if isinstance(source, torch.nn.Module) else source
        if has_device_map:
            raise too_large(str(name), device, quantized=quantized) from error
        smaller = "Use a smaller model" if quantized else "Use LoRA on 4 bits (load_in_4bit), or shard over more GPUs"
        raise InputError(
            f"{name} does not fit on {device}: memory ran out as it was loaded. {remedy or smaller}, or free what "
            "other models and programs hold there."
        ) from error


def _is_converted(config: Any, dtype: Any) -> bool:
    wanted = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    return None not in (wanted, config.dtype) and wanted != config.dtype


@contextmanager
def _one_tensor_at_a_time() -> Iterator[None]:
    """All pages of a mapped file would stay until the last was converted, and each thread would keep what it freed."""

    def open_file(*arguments: Any, **settings: Any) -> Any:
        return safe_open(*arguments, **settings | {"backend": "pread"})

    is_users = _NO_THREADS in os.environ
    os.environ.setdefault(_NO_THREADS, "1")
    try:
        with attached("safe_open", {modeling_utils: open_file}):
            yield
    finally:
        if not is_users:
            del os.environ[_NO_THREADS]


def _num_failed_allocations(device: torch.device) -> int:
    return torch.cuda.memory_stats(device).get("num_ooms", 0) if device.type == "cuda" else 0
