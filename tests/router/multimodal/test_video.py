"""One film by every way in, against the frames that a model's family makes of it."""

import asyncio

import pytest

import kvrelay
from kvrelay_router.core.media import MediaFile
from kvrelay_router.multimodal import pool
from tests.router.harness import running_router
from tests.router.multimodal.pictures import b64
from tests.router.multimodal.preprocess.files import film
from tests.support.preparing import JobsHere, prepare_here
from tests.support.vision_families import CASES
from tests.support.vision_models import TEXT_SHAPE

pytestmark = pytest.mark.asyncio(loop_scope="module")


async def test_http_the_client_and_a_program_send_the_same_frames(tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "JobRunner", lambda setup, _: JobsHere(setup))
    CASES["llava-next-video"].save(tmp_path)
    data, text, options = film(), "a<video>b", {"num_frames": 2}

    @kvrelay.function
    def program(s):
        s += "a" + kvrelay.video(data, num_frames=2) + "b" + kvrelay.gen()

    async with running_router(tmp_path) as router:
        router.cluster.script = [[TEXT_SHAPE["eos_token_id"]]]
        await router.post("/generate", text=text, video_data=b64(data), media_options=options)
        with kvrelay.Client(f"127.0.0.1:{router.settings.grpc_port}") as client:
            await asyncio.to_thread(client.generate, text, video_data=data, media_options=options)
            await asyncio.to_thread(program.run, backend=client)
        tokens = router.engine.model.tokenizer.encode(text)
    monkeypatch.undo()
    films = [MediaFile("video", data, "video_data")]
    expected = prepare_here(tmp_path, tokens, films, options)
    assert expected.media != prepare_here(tmp_path, tokens, films).media
    sent = [(work.prompt, work.media) for work in router.cluster.requests]
    assert sent == [(expected.tokens, expected.media)] * 3
