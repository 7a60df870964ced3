"""Models with grids or leads, from an HTTP request through real workers."""

import base64
from contextlib import asynccontextmanager
from unittest import mock

import pytest

from kvrelay.config.settings import ModelSettings
from kvrelay_router.serving import media
from tests.router.harness import clients_of, router_settings, serve_entrypoints
from tests.support.grid_families import GridModel
from tests.support.in_process import in_process_cluster
from tests.support.preparing import pool_here
from tests.support.vision_models import attached, distributions, film, oracle, picture, processed

PICTURE = picture(0)
URL = f"data:image/png;base64,{base64.b64encode(attached(PICTURE).data).decode()}"


@asynccontextmanager
async def served(folder):
    settings = router_settings()
    with mock.patch.object(media, "MediaPool", lambda at, _, limits, *rest: pool_here(at, limits)):
        async with (
            in_process_cluster(folder, dtype="float32", max_running_requests=4) as cluster,
            serve_entrypoints(cluster.dispatcher, ModelSettings(str(folder)), settings),
            clients_of(cluster.dispatcher, settings) as router,
        ):
            yield router


async def test_glm_image_answers_with_a_code_for_each_cell(tmp_path):
    glm, sizes = GridModel("glm-image", tmp_path), {"target_h": 96, "target_w": 160}
    text, sampling = glm.text("@ in blue"), {"temperature": 0, "ignore_eos": True}
    inputs = oracle(glm.folder)[0]([[PICTURE]], [text], return_tensors="pt", **sizes)
    as_sglang = {
        "input_ids": inputs["input_ids"][0].tolist(),
        "image_data": [URL, {"image_grid_thw": inputs["image_grid_thw"].tolist()}],
    }
    async with served(glm.folder) as router:
        for body in ({"text": text, "image_data": URL, "media_options": sizes}, as_sglang):
            reply = await router.http.post("/generate", json=body | {"sampling_params": sampling})
            codes = reply.json()["output_ids"]
            assert len(codes) == 3 * 5
            assert distributions(glm.folder, inputs, codes).argmax(-1).tolist() == codes


async def test_callers_of_mllama_never_see_its_cross_attention_prefix(tmp_path):
    mllama = GridModel("mllama", tmp_path)
    parts = [{"type": "image_url", "image_url": {"url": URL}}, {"type": "text", "text": "<s>What?"}]
    body = {"messages": [{"role": "user", "content": parts}], "n": 2, "temperature": 0}
    body |= {"max_tokens": 1, "logprobs": True}
    inputs = processed(mllama.folder, "user: <|image|><s>What?</s>assistant:", [PICTURE])
    async with served(mllama.folder) as router:
        reply = (await router.http.post("/v1/chat/completions", json=body)).json()
    assert reply["usage"]["prompt_tokens"] == inputs["input_ids"].shape[1]
    expected = distributions(mllama.folder, inputs, [0]).max().item()
    logprobs = [choice["logprobs"]["content"][0]["logprob"] for choice in reply["choices"]]
    assert logprobs == pytest.approx([expected] * 2, abs=0.005)


async def test_the_default_length_leaves_room_for_a_videos_clock(tmp_path):
    GridModel("qwen2.5-vl", tmp_path)
    url = f"data:;base64,{base64.b64encode(attached(film(1, 48)).data).decode()}"
    messages = [{"role": "user", "content": [{"type": "video_url", "video_url": {"url": url}}]}]
    asked = {"regex": "ab", "media_options": {"num_frames": 4}}
    async with served(tmp_path) as router:
        reply = await router.post("/v1/chat/completions", messages=messages, **asked)
    assert reply["choices"][0]["message"]["content"] == "ab"
