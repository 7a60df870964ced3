import asyncio

import pytest
import pytest_asyncio

import kvrelay
from tests.router.harness import running_router


class InThreads:
    """A blocking client behind coroutines, so that the router in this loop can answer it."""

    def __init__(self, client):
        self._client = client

    def __getattr__(self, name):
        method = getattr(self._client, name)
        return lambda *args, **kwargs: asyncio.to_thread(method, *args, **kwargs)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared_router(real_model):
    async with running_router(real_model) as router:
        yield router


@pytest.fixture
def cluster(shared_router):
    shared_router.cluster.reset()
    return shared_router.cluster


@pytest.fixture
def target(shared_router, cluster):
    return f"127.0.0.1:{shared_router.settings.grpc_port}"


@pytest_asyncio.fixture(params=["Client", "AsyncClient"], loop_scope="module")
async def client(request, target):
    """Each of the two clients, with methods to await."""
    if request.param == "AsyncClient":
        async with kvrelay.AsyncClient(target, timeout=30) as client:
            yield client
    else:
        with kvrelay.Client(target, timeout=30) as client:
            yield InThreads(client)
