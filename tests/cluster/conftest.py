import pytest

from tests.support.processes import serving


@pytest.fixture(scope="session")
def shared_cluster(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("served"), "--max-total-tokens", 16384) as served:
        yield served


@pytest.fixture
def served(shared_cluster):
    """`kvrelay serve` with the real model. After each test, no page may be in use."""
    yield shared_cluster
    shared_cluster.wait_until_idle()
