import pytest
from docs.manual import reading, save_models


@pytest.fixture(scope="session")
def hub_models(tmp_path_factory):
    return save_models(tmp_path_factory.mktemp("hub"))


@pytest.fixture
def reader(tmp_path, hub_models):
    with reading(tmp_path, hub_models) as reader:
        yield reader
