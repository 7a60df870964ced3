"""The tokens of a picture come from the tokenizer, wherever that is kept."""

import shutil

import pytest

from kvrelay.errors import SetupError
from kvrelay_router.multimodal import pool
from tests.router.harness import running_router
from tests.router.multimodal.pictures import FIRST_URL
from tests.support.preparing import JobsHere
from tests.support.vision_families import save_smolvlm
from tests.support.vision_models import TEXT_SHAPE, save_tokenizer

pytestmark = pytest.mark.asyncio(loop_scope="module")

IMAGE = 259
SKIP = {"skip_tokenizer_init": True}


@pytest.fixture(autouse=True)
def _jobs_here(monkeypatch):
    monkeypatch.setattr(pool, "JobRunner", lambda setup, _: JobsHere(setup))


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return save_smolvlm(tmp_path_factory.mktemp("whole"))


@pytest.fixture
def bare(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))


async def test_ids_get_their_pictures_when_the_tokenizer_is_skipped_and_elsewhere(whole, bare):
    async with running_router(bare, str(whole), SKIP) as router:
        router.cluster.script = [[TEXT_SHAPE["eos_token_id"]]]
        await router.post("/generate", input_ids=[1, IMAGE, 3], image_data=FIRST_URL)
    assert router.cluster.requests[0].prompt.count(IMAGE) == 5 * 4


async def test_a_missing_tokenizer_or_another_models_stops_the_start(bare, tmp_path):
    save_tokenizer(tmp_path / "text", [])
    for path, words in [(None, "holds none"), (str(tmp_path / "text"), "has no token")]:
        with pytest.raises(SetupError, match=f"{words}.*--tokenizer-path"):
            async with running_router(bare, path, SKIP):
                pass
