import pytest
import pytest_asyncio

from kvrelay.config.hub import model_folder
from kvrelay.config.settings import DEFAULT_MODEL
from tests.router.harness import running_router


@pytest.fixture(scope="session")
def tokenizer_folder():
    return model_folder(DEFAULT_MODEL, weights=False)


@pytest.fixture(scope="session")
def oracle(tokenizer_folder):
    """The tokenizer as transformers itself gives it."""
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(tokenizer_folder)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared_router(tokenizer_folder):
    async with running_router(tokenizer_folder) as router:
        yield router


@pytest.fixture
def router(shared_router):
    shared_router.cluster.reset()
    return shared_router
