"""Tests of the CUDA paths, on a card that computes nothing. `make test-cuda-paths` runs them all, or by hand:

    python tests/cuda_paths/null_cuda.py H100 PYTHON -m pytest tests/cuda_paths

Triton chooses between its compiler and its interpreter when it is imported. So the tests marked `interpreted` run
only with TRITON_INTERPRET=1, and the others only without it.

Each test runs in a fork, made before CUDA starts. It has a card and a compiler of its own, pays for no imports, and
harms no other test if it spoils its process. So no fixture is shared, and a module must not use CUDA as it is imported.
"""

import gc
import importlib
import logging
import os
import pickle
import re
import sys
import traceback
from pathlib import Path

import pytest
import torch
from _pytest.runner import runtestprotocol

sys.path.append(str(Path(__file__).resolve().parents[2] / "benchmarks"))  # for its shapes and its cases

_MARKERS = (
    "card(*names): runs on each of these cards, and otherwise on the one given to null_cuda.py",
    "host(gib): the host has this much memory to pin, and otherwise 256 GiB",
    "interpreted: runs under Triton's interpreter, where Triton's kernels compute real numbers",
    "warns(*patterns): burnish must log warnings that match these; any other warning fails a test",
    "slow: runs only in `make test-cuda-paths-full`",
)
# These are imported on first use, which would be once in every fork.
_SLOW_IMPORTS = ("burnish.trainers.grpo", "burnish.kernels.flex", "peft", "torch._inductor.compile_fx")


def pytest_configure(config):
    if "NULL_CUDA" not in os.environ:
        raise pytest.UsageError("These tests need the stand-in for CUDA. Run `make test-cuda-paths`.")
    for marker in _MARKERS:
        config.addinivalue_line("markers", marker)


def pytest_generate_tests(metafunc):
    if marker := metafunc.definition.get_closest_marker("card"):
        metafunc.parametrize("card", marker.args, indirect=True)


def pytest_collection_modifyitems(config, items):
    interpreting = "TRITON_INTERPRET" in os.environ
    others = [item for item in items if bool(item.get_closest_marker("interpreted")) != interpreting]
    config.hook.pytest_deselected(items=others)
    items[:] = [item for item in items if item not in others]


def pytest_collection_finish(session):
    for name in _SLOW_IMPORTS:
        importlib.import_module(name)
    if torch.cuda.is_initialized():
        raise pytest.UsageError("A test module used CUDA as it was imported. Move that into its tests.")
    session.config._tmp_path_factory.getbasetemp()  # or each fork would make its own
    gc.freeze()  # or each fork's first collection would copy every page


@pytest.fixture(autouse=True)
def card(request, monkeypatch):
    """The card's name. `pytest.param(..., marks=pytest.mark.card("T4"))` gives one case a card of its own."""
    marker = request.node.get_closest_marker("card")
    name = getattr(request, "param", marker.args[0] if marker else os.environ["NULL_CUDA"])
    monkeypatch.setenv("NULL_CUDA", name)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", f"{os.environ['TORCHINDUCTOR_CACHE_DIR']}/{name}")
    return name


@pytest.fixture(autouse=True)
def _host(request, monkeypatch):
    if marker := request.node.get_closest_marker("host"):
        monkeypatch.setenv("NULL_CUDA_HOST_GIB", str(marker.args[0]))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """burnish warns whenever it falls back to a slower path, so a test that passes took the fast ones."""
    logged = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: logged.append(record.getMessage())
    logging.getLogger("burnish").addHandler(handler)
    result = yield
    patterns = [pattern for marker in item.iter_markers("warns") for pattern in marker.args]
    if unexpected := [text for text in logged if not any(re.search(pattern, text) for pattern in patterns)]:
        pytest.fail(f"burnish warned: {unexpected}", pytrace=False)
    if missing := [pattern for pattern in patterns if not any(re.search(pattern, text) for text in logged)]:
        pytest.fail(f"burnish did not warn: {missing}", pytrace=False)
    return result


def pytest_runtest_protocol(item):
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    for report in _reports_from_fork(item):
        item.ihook.pytest_runtest_logreport(report=report)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
    return True


def _reports_from_fork(item):
    config = item.config
    file = config._tmp_path_factory.getbasetemp() / "reports.pickle"
    file.unlink(missing_ok=True)
    if not (child := os.fork()):
        try:
            reports = runtestprotocol(item, log=False)
            data = [config.hook.pytest_report_to_serializable(config=config, report=report) for report in reports]
            file.write_bytes(pickle.dumps(data))
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if not file.exists():
        output = config.pluginmanager.getplugin("capturemanager").read_global_capture() if _captures(config) else ()
        reason = "\n".join([f"The test's process ended with status {status}.", *output])
        return [pytest.TestReport(item.nodeid, item.location, {}, "failed", reason, "call")]
    data = pickle.loads(file.read_bytes())
    return [config.hook.pytest_report_from_serializable(config=config, data=report) for report in data]


def _captures(config):
    return config.getoption("capture") != "no"
