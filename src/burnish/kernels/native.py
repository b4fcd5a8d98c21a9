"""Compiles a small source file of this package with the machine's own compiler, and loads it."""

import ctypes
import os
import subprocess
import tempfile
from pathlib import Path

_COMPILERS = {".c": ("CC", "cc"), ".cpp": ("CXX", "c++")}  # the variable that names each, and its usual name


def build_library(source: Path, flags: list[str]) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        compiler, library = os.environ.get(*_COMPILERS[source.suffix]), f"{folder}/{source.stem}.so"
        subprocess.run([compiler, "-shared", "-fPIC", source, *flags, "-o", library], check=True, capture_output=True)
        return ctypes.CDLL(library)
