"""Prints a line of JSON about the card and the software: python -m gpu_cases.machine [--cpu]"""

import json
import os
import platform
import sys
from contextlib import suppress
from importlib import metadata

import torch
from floor import copy_rate, rates

PACKAGES = "transformers triton peft accelerate datasets trl liger-kernel flash-attn bitsandbytes vllm"


def versions():
    found = {"python": platform.python_version(), "torch": torch.__version__, "cuda": torch.version.cuda}
    for name in PACKAGES.split():
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def main():
    on_gpu = torch.cuda.is_available()
    if not on_gpu and "--cpu" not in sys.argv:
        sys.exit(f"There is no GPU that torch {torch.__version__} can use, so nothing was checked.")
    device, card, dtype = torch.device("cuda" if on_gpu else "cpu"), None, torch.float32
    if on_gpu:
        own = torch.cuda.get_device_properties()
        card = {"name": own.name, "gib": round(own.total_memory / 2**30, 1), "capability": f"{own.major}.{own.minor}"}
        card["count"] = torch.cuda.device_count()
        dtype = torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else dtype
    measured = {
        "copy_gb_per_s": round(copy_rate(device) / 1e9, 1),
        "matmul_tflop_per_s": round(rates(device, dtype)[0] / 1e12, 2),
        "matmul_dtype": str(dtype).removeprefix("torch."),
    }
    print(json.dumps({"versions": versions(), "card": card, "rates": measured}), flush=True)
    os._exit(0)  # some releases of torch abort as the interpreter shuts down


if __name__ == "__main__":
    main()
