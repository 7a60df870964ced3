"""Each vision family's tiny checkpoint against transformers, across a page transfer."""

import base64
import functools

import pytest
import torch
from safetensors.torch import save

from kvrelay.config.settings import ModelSettings
from kvrelay_router.core.media import MediaFile
from kvrelay_router.entrypoints.server import serve_entrypoints
from kvrelay_router.multimodal.registry import media_support
from kvrelay_router.serving import media as intake
from tests.router.harness import clients_of, router_settings
from tests.support import grid_families, qwen3_gemma_families, vision_families
from tests.support.in_process import in_process_cluster
from tests.support.preparing import pool_here, prepare_in
from tests.support.vision_models import attached, distributions, film, picture, processed

CASES = {**vision_families.CASES, **grid_families.CASES, **qwen3_gemma_families.CASES}
QUICK = ("smolvlm", "llava-next", "mllama", "gemma3")
OVER_HTTP = {name: CASES[name] for name in (*vision_families.CASES, "qwen3.5", "gemma3", "gemma4")}
CHUNK = 7  # shorter than any image
TOLERANCE = 0.005


def cases(chosen):
    def marks(name, case):
        if case.needs_torchvision:
            return [pytest.mark.torchvision]
        return [] if name in QUICK else [pytest.mark.slow]

    return [pytest.param(name, marks=marks(name, case)) for name, case in chosen.items()]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @functools.cache
    def saved(name):
        CASES[name].save(folder := tmp_path_factory.mktemp(name))
        return folder

    return saved


def prompts(case):
    yield f"<s>What is {case.image} of?", [picture(1)]
    yield f"<s>What is {case.image} of?", [picture(2)]
    yield f"A big one: {case.image}.", [picture(3, 131, 140)]
    yield (
        f"{case.image}{case.image} or\n{case.image}?",
        [picture(4, 30, 90), picture(5), picture(1)],
    )
    if case.video:
        yield f"What happens in {case.video}?", [film(1)]
        yield f"{case.video}, {case.image} and {case.video}:", [film(2), picture(6), film(3)]


async def prepared(pool, folder, text, attachments):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(list(media_support(folder).new_tokens), special_tokens=True)
    has_video = any(each.kind == "video" and not each.is_processed for each in attachments)
    options = {"num_frames": len(film(1))} if has_video else None
    tokens = tokenizer.encode(pool.support.with_margins(text))
    return await prepare_in(pool, tokens, attachments, options)


async def checked_answer(cluster, folder, prompt, inputs):
    """Transformers' logprobs of the whole vocabulary, at the first output token."""
    answer = await cluster.generate(prompt.tokens, 6, media=prompt.media, seed=1)
    expected = distributions(folder, inputs, [token.id for token in answer.tokens])
    wanted = [row[token.id].item() for row, token in zip(expected, answer.tokens, strict=True)]
    assert [token.logprob for token in answer.tokens] == pytest.approx(wanted, abs=TOLERANCE)
    assert answer.route.transferred_tokens > 0
    return expected[0]


def as_attachments(inputs, media):
    """The processor's whole output, once for each kind that it holds."""
    data = save({name: x.contiguous() for name, x in inputs.items() if torch.is_tensor(x)})
    kinds = {attached(each).kind for each in media}
    return [MediaFile(kind, data, f"{kind}_data", is_processed=True) for kind in sorted(kinds)]


def as_part(media):
    file = attached(media)
    url = f"data:;base64,{base64.b64encode(file.data).decode()}"
    return {"type": f"{file.kind}_url", f"{file.kind}_url": {"url": url}}


@pytest.mark.parametrize("name", cases(CASES))
async def test_images_and_videos_give_transformers_logprobs(name, folder_of):
    case, folder, firsts = CASES[name], folder_of(name), []
    await (pool := pool_here(folder)).start()
    async with in_process_cluster(folder, dtype="float32", chunked_prefill_size=CHUNK) as cluster:
        for text, media in prompts(case):
            text = case.opening + text
            inputs = processed(folder, text, media, **case.video_options)
            prompt = await prepared(pool, folder, text, [attached(each) for each in media])
            assert len(prompt.tokens) == inputs["input_ids"].shape[1]
            if name in qwen3_gemma_families.CASES:  # these have text in their expansions
                expanded = inputs["input_ids"][0].tolist()
                again = await prepare_in(pool, expanded, [attached(each) for each in media])
                assert prompt.tokens == again.tokens == expanded
                assert prompt.media.layout == again.media.layout
            firsts.append(await checked_answer(cluster, folder, prompt, inputs))
            if len(media) > 1:
                ready_made = await prepared(pool, folder, text, as_attachments(inputs, media))
                assert ready_made.tokens == prompt.tokens
                await checked_answer(cluster, folder, ready_made, inputs)
    assert (firsts[0] - firsts[1]).abs().mean() > 10 * TOLERANCE  # so the image matters


@pytest.mark.parametrize("name", cases(OVER_HTTP))
async def test_a_chat_over_http_gives_transformers_logprobs(name, folder_of, monkeypatch):
    case, folder = CASES[name], folder_of(name)
    media = [picture(1), *([film(1)] if case.video else [])]
    parts = [as_part(each) for each in media] + [{"type": "text", "text": "What is it?"}]
    options = {"media_options": {"num_frames": len(film(1))}} if case.video else {}
    settings = router_settings()
    monkeypatch.setattr(intake, "MediaPool", lambda at, _, limits, *rest: pool_here(at, limits))
    async with (
        in_process_cluster(folder, dtype="float32") as cluster,
        serve_entrypoints(cluster.dispatcher, ModelSettings(str(folder)), settings),
        clients_of(cluster.dispatcher, settings) as router,
    ):
        messages = [{"role": "user", "content": parts}]
        options |= {"max_tokens": 1, "temperature": 0, "logprobs": True}
        reply = await router.post("/v1/chat/completions", messages=messages, **options)

    # A template for text alone has each placeholder on a line of its own.
    end = "\n" if name.startswith("original") else ""
    placeholders = "".join(each + end for each in (case.image, case.video) if each)
    text = f"user: {placeholders}What is it?</s>assistant:"
    inputs = processed(folder, text, media, **case.video_options)
    [token] = reply["choices"][0]["logprobs"]["content"]
    assert reply["usage"]["prompt_tokens"] == inputs["input_ids"].shape[1]
    likeliest = distributions(folder, inputs, [0]).max().item()
    assert token["logprob"] == pytest.approx(likeliest, abs=TOLERANCE)
