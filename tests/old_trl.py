"""Calls a test's function in a process that imports an old release of TRL, for methods that later ones dropped."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

TESTS = Path(__file__).parent
RELEASES = TESTS.parent / ".venv" / "oracles"
_CALL = """
import runpy, sys, torch, trl
release, source, name, exchange = sys.argv[1:]
assert trl.__version__ == release, trl.__version__
torch.save(runpy.run_path(source)[name](*torch.load(exchange, weights_only=False)), exchange)
"""


def in_old_trl(release, function, *arguments):
    """`function(*arguments)`. It is a top-level function that imports `trl` itself; plain data and tensors travel."""
    assert (RELEASES / release).is_dir(), f"TRL {release} is missing: `make test-oracles` installs it."
    path = os.pathsep.join(map(str, [RELEASES / release, TESTS]))
    environment = os.environ | {"PYTHONPATH": path, "HF_HUB_DISABLE_TELEMETRY": "1", "TRL_EXPERIMENTAL_SILENCE": "1"}
    with tempfile.TemporaryDirectory() as folder:
        exchange = Path(folder) / "exchange.pt"
        torch.save(arguments, exchange)
        command = [sys.executable, "-c", _CALL, release, function.__code__.co_filename, function.__name__, exchange]
        done = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr[-4000:]
        return torch.load(exchange, weights_only=False)
