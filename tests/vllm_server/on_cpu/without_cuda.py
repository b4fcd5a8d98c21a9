"""Loaded into a real server's workers, so that vLLM's own NCCL engine runs on a CPU, over `nccl.c`."""

from contextlib import nullcontext
from types import SimpleNamespace

import torch
from vllm.distributed.device_communicators import pynccl, pynccl_wrapper

_USED = "ncclCommInitRank ncclAllReduce ncclBroadcast ncclCommAbort ncclGetVersion ncclGetErrorString"
_STREAM = SimpleNamespace(cuda_stream=0, synchronize=lambda: None)

_library = pynccl_wrapper.NCCLLibrary
_library.exported_functions = [each for each in _library.exported_functions if each.name in _USED.split()]
pynccl.current_stream = torch.cuda.current_stream = lambda *_: _STREAM
torch.accelerator.current_device_index = lambda: torch.device("cpu")
torch.accelerator.device_index = nullcontext
torch.accelerator.synchronize = lambda *_: None


class Extension:
    pass
