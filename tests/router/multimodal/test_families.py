"""From HTTP to real workers. The answer is that of the same prompt, prepared and run directly."""

from contextlib import asynccontextmanager
from unittest import mock

import pytest

from kvrelay.config.settings import ModelSettings
from kvrelay_router.entrypoints.server import serve_entrypoints
from kvrelay_router.serving import media as intake
from tests.router.harness import clients_of, error_of, router_settings
from tests.router.multimodal.pictures import b64
from tests.support import vision_families
from tests.support.grid_families import GridModel, generate
from tests.support.in_process import in_process_cluster
from tests.support.preparing import pool_here
from tests.support.vision_models import attached, film, picture

GREEDY = {"temperature": 0, "ignore_eos": True}


@asynccontextmanager
async def served(folder):
    settings = router_settings()
    with mock.patch.object(intake, "MediaPool", lambda at, *rest: pool_here(at)):
        async with (
            in_process_cluster(folder, max_running_requests=2) as cluster,
            serve_entrypoints(cluster.dispatcher, ModelSettings(str(folder)), settings),
            clients_of(cluster, settings) as router,
        ):
            yield router


def part(media):
    item = attached(media)
    return {"type": f"{item.kind}_url", f"{item.kind}_url": {"url": b64(item.data)}}


async def chat(router, *media, **fields):
    content = [{"type": "text", "text": "See "}, *map(part, media)]
    asked = {"max_tokens": 4, "logprobs": True, **GREEDY, **fields}
    return await router.post(
        "/v1/chat/completions", messages=[{"role": "user", "content": content}], **asked
    )


@pytest.mark.parametrize(
    ("name", "marks", "media", "options"),
    [
        ("qwen2.5-vl", "#@", (film(0), picture(1)), {"num_frames": 2}),
        ("mllama", "@", (picture(1),), {}),
    ],
)
async def test_a_chat_with_a_video_or_cross_attention(tmp_path, name, marks, media, options):
    model = GridModel(name, tmp_path)
    prompt = model.prepare(f"user: See {marks}</s>assistant:", *media, **options)
    async with served(tmp_path) as router:
        reply = await chat(router, *media, media_options=options)
        expected = await generate(router.cluster, prompt, 4, temperature=0.0)
    logprobs = [each["logprob"] for each in reply["choices"][0]["logprobs"]["content"]]
    assert logprobs == [token.logprob for token in expected.tokens]
    assert reply["usage"]["prompt_tokens"] == len(prompt.tokens)


async def test_a_target_grid_is_answered_with_its_tokens_and_no_text(tmp_path):
    model = GridModel("glm-image", tmp_path)
    prompt = model.prepare("A cat")
    grids = [{"image_grid_thw": [[1, 3, 5], [1, 12, 20]]}]
    sampling = {"sampling_params": {"temperature": 1, "sampling_seed": 3, "ignore_eos": True}}
    async with served(tmp_path) as router:
        by_size = await router.post(
            "/generate", text="A cat", media_options=model.options, **sampling
        )
        by_grids = await router.post(
            "/generate", input_ids=prompt.tokens, image_data=grids, **sampling
        )
        expected = await generate(router.cluster, prompt, 3 * 5 + 12 * 20)
        stops = {"text": "A cat", "sampling_params": {"stop": "a"}}
        assert error_of(await router.http.post("/generate", json=stops), 400)["param"] == "stop"
    for reply in (by_size, by_grids):
        assert (reply["output_ids"], reply["text"]) == ([each.id for each in expected.tokens], "")


async def test_llavas_original_layout_sees_the_picture_of_a_chat(tmp_path):
    vision_families.CASES["original-llama"].save(tmp_path)
    async with served(tmp_path) as router:
        replies = [await chat(router, picture(seed)) for seed in (0, 0, 1)]
    first, again, other = (reply["choices"][0]["logprobs"] for reply in replies)
    assert first == again != other
