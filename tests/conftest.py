import os

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import pytest
from hypothesis import settings

from burnish import notices

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _forget_warnings():
    notices._said.clear()


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the tests marked `device` run")


@pytest.fixture(scope="session")
def device(request):
    return request.config.getoption("--device")
