import pytest
from object_store import ObjectStore
from seaweed import running_seaweed


@pytest.fixture(scope="session")
def seaweed(tmp_path_factory):
    with running_seaweed(tmp_path_factory.mktemp("seaweed")) as server:
        yield server


@pytest.fixture
def store(cli, seaweed):
    with ObjectStore(cli, seaweed) as opened:
        yield opened
