"""A router with SmolVLM's tokenizer and template, and small tiles, before a scripted cluster."""

import json
import shutil
from contextlib import asynccontextmanager
from dataclasses import replace
from unittest import mock

import pytest
import pytest_asyncio

from kvrelay.config.hub import model_folder
from kvrelay_router.serving import media
from tests.router.harness import LIMITS, running_router
from tests.router.multimodal.pictures import file_server
from tests.support.preparing import pool_here


@pytest.fixture(scope="session")
def vision_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vision")
    for file in model_folder("HuggingFaceTB/SmolVLM-256M-Instruct", weights=False).glob("*.json"):
        shutil.copy(file, folder)
    sizes = {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 64}}
    for name, fields in (("preprocessor", sizes), ("processor", {"image_seq_len": 4})):
        path = folder / f"{name}_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    return folder


@pytest.fixture(scope="session")
def processor(vision_folder):
    from transformers import AutoProcessor

    return AutoProcessor.from_pretrained(vision_folder, backend="pil")


@pytest.fixture(scope="session")
def open_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("open")


@asynccontextmanager
async def _vision_router(folder, **flags):
    with mock.patch.object(media, "MediaPool", lambda at, _, limits, *rest: pool_here(at, limits)):
        async with running_router(folder, **flags) as router:
            yield router


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared_router(vision_folder, open_folder):
    flags = {"max_media_items": 3, "max_media_mb": 12, "media_memory_mb": 64}
    allowed = {"allowed_media_hosts": ["127.0.0.1"], "allowed_media_folders": [str(open_folder)]}
    async with _vision_router(vision_folder, **flags, **allowed) as router:
        yield router


@pytest.fixture
def router(shared_router):
    shared_router.cluster.reset()
    shared_router.cluster.current_limits = replace(LIMITS, vocab_size=49280)
    shared_router.cluster.script = [[504], [49279]]
    yield shared_router
    assert shared_router.engine.media.memory.held_bytes == 0


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def files():
    async with file_server() as server:
        yield server
