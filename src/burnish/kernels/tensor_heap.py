"""Gives large CPU tensors a heap of their own, so that a process needs little more memory than its live tensors.

Under malloc, small objects settle between tensors and outlive them. The gaps then neither join nor fit an aligned
tensor of the same size again, and the heap grows with every micro-batch. tensor_heap.cpp puts nothing else among them.
"""

import ctypes
import logging
import platform
import subprocess
from functools import cache
from pathlib import Path

import psutil
import torch
from torch import nn

from burnish.kernels.attention import Unsupported
from burnish.kernels.native import build_library
from burnish.kernels.selection import select_fast_path

_FEWEST_PARAMETERS = 2**25  # a smaller model is not worth a second of the compiler's time


def use_tensor_heap(model: nn.Module) -> None:
    """Allocate from the heap from now on, if this model that has just been loaded is large enough to gain."""
    is_large = sum(parameter.numel() for parameter in model.parameters()) >= _FEWEST_PARAMETERS
    if is_large and platform.libc_ver()[0] == "glibc" and heap_addresses():
        ctypes.CDLL(None).malloc_trim(0)  # no large tensor will take what loading has freed


@cache
def heap_addresses() -> range:
    """Install the heap for the rest of the process, and return its addresses. There are none if it cannot be built."""

    def verify(addresses: range) -> None:
        if torch.empty(2**20, device="cpu").data_ptr() not in addresses:
            raise Unsupported("torch does not use it")

    message = "Training takes more memory, since its allocator could not be set up: {reason}. It needs a C++ compiler."
    return select_fast_path(_install, verify, plain=range(0), message=message, level=logging.INFO)


def _install() -> range:
    home, abi = Path(torch.__file__).parent, int(torch.compiled_with_cxx11_abi())
    flags = ["-O1", "-std=c++20", f"-D_GLIBCXX_USE_CXX11_ABI={abi}", f"-I{home}/include", f"-L{home}/lib", "-lc10"]
    try:
        install = build_library(Path(__file__).with_suffix(".cpp"), flags).install
    except subprocess.CalledProcessError as error:
        raise Unsupported("the compiler failed") from error
    install.argtypes, install.restype = [ctypes.c_size_t], ctypes.c_void_p
    size = psutil.virtual_memory().total
    if not (start := install(size)):
        raise Unsupported("its addresses could not be reserved")
    return range(start, start + size)
