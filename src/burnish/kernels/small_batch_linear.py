"""Multiplies a handful of rows on a CPU, where BLAS spends longer repacking the weights than multiplying."""

import ctypes
import logging
import os
import subprocess
import tempfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor, nn

from burnish.kernels.selection import Forwards, require_close, select_fast_path, tolerance

Product = Callable[[Tensor, Tensor], Tensor]  # [..., K] inputs and [N, K] weights, both contiguous -> [..., N]
_STREAMED_FROM = 2**16  # numbers in a weight; a smaller one stays in the cache, and is not worth a compiler's time
_LANES = 16
_MOST_BF16_ROWS = 32  # torch is as fast with more
_WORD = 4  # bytes
_INSTRUCTIONS = {torch.float32: ["-mavx2", "-mfma"], torch.bfloat16: ["-mavx512bf16", "-mavx512vl"]}


def small_batch_forwards(model: nn.Module) -> Forwards:
    """Return faster forwards for the linear layers of `model`, chosen for the weights that it holds now."""
    plain = [m for m in model.modules() if type(m) is nn.Linear and "forward" not in vars(m)]
    return {module: partial(_linear, _product_for(module.weight), module) for module in plain}


def _linear(product: Product, module: nn.Linear, inputs: Tensor) -> Tensor:
    """The weight is read at each call, since peft may have put an adapted one in its place for that long."""
    outputs, bias = product(inputs.contiguous(), module.weight.contiguous()), module.bias
    return outputs if bias is None else outputs.add_(bias)


def _product_for(weight: Tensor) -> Product:
    fits = weight.is_contiguous() and weight.shape[1] * weight.itemsize % (8 * _WORD) == 0
    return streaming_product(weight.dtype) if fits and weight.numel() >= _STREAMED_FROM else transposed_product


def transposed_product(inputs: Tensor, weight: Tensor) -> Tensor:
    """Compute (W x')' rather than x W', since BLAS spends most on repacking its second operand."""
    if weight.dtype != torch.float32:  # which is not done by BLAS
        return nn.functional.linear(inputs, weight)
    outputs = torch.mm(weight, inputs.view(-1, weight.shape[1]).t()).t().contiguous()
    return outputs.view(*inputs.shape[:-1], len(weight))


@cache
def streaming_product(dtype: torch.dtype) -> Product:
    """Return the kernel in small_batch_linear.c if this machine can build it, and otherwise its plain twin."""
    if not has_instructions(dtype):
        return transposed_product

    def verify(product: Product) -> None:
        inputs, weight = torch.randn(72, 48, generator=torch.Generator().manual_seed(0)).to(dtype).split([19, 53])
        require_close("its products", product(inputs, weight), transposed_product(inputs, weight), tolerance(dtype))

    message = "Sampling is slower, since its CPU kernel could not be built. It needs a C compiler with OpenMP."
    return select_fast_path(
        lambda: partial(_stream, _build(dtype)), verify, plain=transposed_product, message=message, level=logging.INFO
    )


def has_instructions(dtype: torch.dtype) -> bool:
    if dtype == torch.bfloat16:
        return torch.cpu._is_avx512_bf16_supported()
    return dtype == torch.float32 and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def _build(dtype: torch.dtype) -> Callable[..., None]:
    flags = ["-O3", *_INSTRUCTIONS[dtype], "-fopenmp", "-shared", "-fPIC"]
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_suffix(".c"), f"{folder}/small_batch_linear.so"
        subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", library], check=True, capture_output=True)
        kernel = ctypes.CDLL(library).linear
    kernel.argtypes, kernel.restype = [*[ctypes.c_void_p] * 4, *[ctypes.c_long] * 3, ctypes.c_int], None
    return kernel


def _stream(kernel: Callable[..., None], inputs: Tensor, weight: Tensor) -> Tensor:
    size, depth = weight.shape
    rows = inputs.numel() // depth
    if inputs.dtype != weight.dtype or inputs.shape[-1] != depth or not rows:  # the kernel trusts its pointers
        return transposed_product(inputs, weight)
    if weight.dtype == torch.bfloat16 and rows > _MOST_BF16_ROWS:
        return transposed_product(inputs, weight)
    outputs, panels = inputs.new_empty(*inputs.shape[:-1], size), inputs.new_empty(rows + _LANES, depth)
    pointers = inputs.data_ptr(), weight.data_ptr(), outputs.data_ptr(), panels.data_ptr()
    kernel(*pointers, rows, size, depth * weight.itemsize // _WORD, torch.get_num_threads())
    return outputs
