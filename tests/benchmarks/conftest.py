import os
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent


@pytest.fixture(autouse=True)
def benchmarks(monkeypatch):
    """The scripts' folder. It and this one can be imported from, here and in the processes that a test starts."""
    for folder in (HERE, scripts := HERE.parents[1] / "benchmarks"):
        monkeypatch.syspath_prepend(folder)
        monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    return scripts
