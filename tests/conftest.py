import os
import signal

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["BURNISH_CACHE"] = "off"  # for fixtures that outlive a test; each test gets a cache of its own

import pytest
from hypothesis import settings

from burnish.runtime import logs, redaction

collect_ignore = ["cuda_paths"]  # they need the environments of `make test-cuda-paths`

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts its background jobs with Ctrl-C ignored
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _forget_warnings_and_secrets():
    logs._said.clear()
    redaction._known.clear()


@pytest.fixture(autouse=True)
def _own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("BURNISH_CACHE", str(tmp_path_factory.mktemp("cache")))


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the tests marked `device` run")


@pytest.fixture(scope="session")
def device(request):
    return request.config.getoption("--device")
