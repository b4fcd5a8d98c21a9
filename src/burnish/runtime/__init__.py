"""What every layer needs around its own work: versions, logs, the terminal, threads, stored state and the hub."""

import importlib.metadata
import os

VERSION = "0.1.0"  # the build reads it from here, so it is known when burnish runs from source too


def version_of(library: str) -> str:
    try:
        return VERSION if library == "burnish" else importlib.metadata.version(library)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def num_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
