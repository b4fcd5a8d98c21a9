"""Runs Python on a card that computes nothing: python null_cuda.py CARD PYTHON ARGUMENTS...

CARD is T4, A100, 4080, 4090, H100 or 5090, and PYTHON has a CUDA 13 build of torch. No GPU or driver is used.
Processes that it starts see the same card. NULL_CUDA_HOST_GIB is how much memory the host has to pin, by default 256.
"""

import hashlib
import os
import platform
import re
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
SOURCE = HERE / "null_cuda.c"
LIBRARY = "libcuda.so.1"


def output_of(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def torch_site(python):
    """The folder that holds this interpreter's torch, with Triton and NVIDIA's libraries beside it."""
    origin = output_of(python, "-c", "import importlib.util; print(importlib.util.find_spec('torch').origin)")
    site = Path(origin.strip()).resolve().parents[1]
    if not (site / "nvidia/cu13").is_dir():
        sys.exit(f"The torch in {site} is not built for CUDA 13. `make test-cuda-paths` installs two that are.")
    return site


def other_calls(site):
    """C code in which every call to the runtime, the driver or cuBLAS succeeds, unless null_cuda.c defines it."""
    libraries = [
        site / f"torch/lib/lib{name}.so" for name in ("c10_cuda", "torch_cuda", "torch_python", "caffe2_nvrtc")
    ]
    names = set(re.findall(r" ((?:(?:__)?cuda[A-Z]|cublas)\w+)", output_of("nm", "-D", "--undefined-only", *libraries)))
    for name in re.findall(r"CUDAAPI (cu\w+)", (site / "nvidia/cu13/include/cuda.h").read_text()):
        names |= {name, f"{name}_v2"}
    names -= {"cudaGetErrorName", "cudaGetErrorString"}  # the real ones need no card
    return "".join(f"__attribute__((weak)) int {name}(void) {{ return 0; }}\n" for name in sorted(names))


def build(site):
    """The folder of the library, which is built once for each torch and each version of its source."""
    folder = site / "null_cuda" / hashlib.sha256(SOURCE.read_bytes()).hexdigest()[:16]
    if not (folder / LIBRARY).exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:  # another process may be building it too
            rest, built, link = (Path(scratch, name) for name in ("rest.c", LIBRARY, "libcuda.so"))
            rest.write_text(other_calls(site))
            headers = [f"-I{site / path}" for path in ("nvidia/cu13/include", "triton/backends/nvidia/include")]
            output_of("gcc", "-shared", "-fPIC", f"-Wl,-soname,{LIBRARY}", *headers, SOURCE, rest, "-o", built)
            link.symlink_to(LIBRARY)
            for file in (link, built):
                file.replace(folder / file.name)
    return folder


def environment(card, folder):
    return os.environ | {
        "NULL_CUDA": card,
        "LD_PRELOAD": str(folder / LIBRARY),
        "TRITON_LIBCUDA_PATH": str(folder),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(HERE / "startup"), os.environ.get("PYTHONPATH")])),
        # What is tuned on a card that takes no time must never reach the caches of a real one.
        "TORCHINDUCTOR_CACHE_DIR": str(folder.parent / "inductor"),
        "TRITON_CACHE_DIR": str(folder.parent / "triton"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    }


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        sys.exit("The stand-in for CUDA needs Linux on x86-64.")
    card, python, *arguments = sys.argv[1:]
    os.execvpe(python, [python, *arguments], environment(card, build(torch_site(python))))
