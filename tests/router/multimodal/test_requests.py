"""What reaches the cluster is compared with what transformers' processor makes."""

import asyncio
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import kvrelay
from kvrelay.core.media_layout import MediaLayout
from kvrelay.core.media_tensors import unpack
from kvrelay.errors import InvalidRequest, TooLarge
from kvrelay_router.serving import media as intake
from tests.router.harness import STALL, error_of, rpc_failure, running_router, until
from tests.router.multimodal.pictures import (
    FILE,
    FIRST,
    FIRST_URL,
    SECOND,
    SECOND_URL,
    b64,
    image_part,
    picture,
    png,
)

pytestmark = pytest.mark.asyncio(loop_scope="module")

CHAT = "/v1/chat/completions"
TEXT = "User:<image>What is it?"


def text_part(text):
    return {"type": "text", "text": text}


def conversation(first, second):
    return [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [first, text_part("What is it? 🙂")]},
        {"role": "assistant", "content": "Noise."},
        {"role": "user", "content": [text_part("And é "), second, text_part(" too?")]},
    ]


def assert_as_processed(work, processor, text, images):
    expected = processor(text=text, images=[images], return_tensors="pt")
    assert work.prompt == expected["input_ids"][0].tolist()
    media = work.media
    digests = dict.fromkeys(run.digest for run in media.layout.runs)
    pixels = torch.cat([unpack(media.tensors[digest])["pixel_values"] for digest in digests])
    assert torch.equal(pixels, expected["pixel_values"][0])


def assert_is_conversation(work, processor):
    messages = conversation({"type": "image"}, {"type": "image"})
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    assert_as_processed(work, processor, text, [FIRST, SECOND])


def client_of(router, kind=kvrelay.AsyncClient):
    return kind(f"127.0.0.1:{router.settings.grpc_port}")


async def test_a_chats_pictures_keep_their_places_and_count_as_tokens(router, processor, files):
    first = {"type": "image_url", "image_url": {"url": files.url("file"), "detail": "low"}}
    messages = conversation(first, {"type": "image_url", "image_url": SECOND_URL})
    reply = await router.post(CHAT, messages=messages, n=2)
    for work in router.cluster.requests:
        assert_is_conversation(work, processor)
    assert (len(reply["choices"]), reply["usage"]["prompt_tokens"]) == (2, len(work.prompt))
    assert (await router.post("/tokenize", messages=messages))["tokens"] == work.prompt
    assert await router.metric("kvrelay_media_items_total", kind="image") >= 4


async def test_a_chat_of_text_has_no_media(router, processor):
    messages = [{"role": "user", "content": [text_part("Hello")]}]
    await router.post(CHAT, messages=messages)
    [work] = router.cluster.requests
    expected = processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=True)
    assert ([work.prompt], work.media) == (expected, None)


async def test_every_form_of_image_data_gives_the_same_work(router, processor, open_folder):
    (open_folder / "first.png").write_bytes(FILE)
    output = processor(text=TEXT, images=[FIRST], return_tensors="np")
    ready = {name: array.tolist() for name, array in output.items()} | {
        "format": "processor_output"
    }
    forms = [FIRST_URL, [b64(FILE)], {"url": FIRST_URL}, str(open_folder / "first.png"), [ready]]
    for form in forms:
        await router.post("/generate", text=TEXT, image_data=form)
        await router.post("/generate", input_ids=ready["input_ids"][0], image_data=form)
    await router.post("/encode", text=TEXT, image_data=FIRST_URL)
    works = [*router.cluster.requests, *router.cluster.pooled]
    assert len(works) == 2 * len(forms) + 1
    for work in works:
        assert_as_processed(work, processor, TEXT, [FIRST])


async def test_a_batch_shares_one_picture_or_lists_an_entry_for_each_prompt(router, processor):
    texts = ["<image>a", "b", "<image><image>c"]
    await router.post(
        "/generate", text=texts, image_data=[SECOND_URL, None, [FIRST_URL, SECOND_URL]]
    )
    one, none, two = router.cluster.requests
    assert_as_processed(one, processor, texts[0], [SECOND])
    assert_as_processed(two, processor, texts[2], [FIRST, SECOND])
    assert none.media is None
    await router.post("/generate", text=[TEXT, TEXT], image_data=FIRST_URL)
    for work in router.cluster.requests[3:]:
        assert_as_processed(work, processor, TEXT, [FIRST])


async def test_what_a_batch_shares_is_read_and_counted_once(router, processor, files, monkeypatch):
    files.seen.clear()
    await router.post("/generate", text=[TEXT] * 3, image_data=files.url("file"))
    await router.post("/encode", text=[TEXT] * 3, image_data=files.url("file"))
    assert len(files.seen) == 2
    output = processor(text=TEXT, images=[FIRST], return_tensors="np")
    ready = {name: output[name].tolist() for name in ("pixel_values", "input_ids")}
    monkeypatch.setattr(router.engine.media.memory, "max_bytes", 4 * output.pixel_values.nbytes)
    await router.post(
        "/generate", text=[TEXT] * 8, image_data=ready | {"format": "processor_output"}
    )
    for work in (*router.cluster.requests, *router.cluster.pooled):
        assert_as_processed(work, processor, TEXT, [FIRST])


async def test_a_null_option_is_its_default(router, processor):
    await router.post("/generate", text=TEXT, image_data=FIRST_URL, media_options={"fps": None})
    assert_as_processed(router.cluster.requests[0], processor, TEXT, [FIRST])


@pytest.mark.parametrize(("text", "offsets"), [("abc", (2, 1)), ("<image>b", (8, None))])
async def test_a_picture_never_takes_the_place_of_another(router, text, offsets):
    items = [{"url": FILE, "text_offset": at} for at in offsets]
    async with client_of(router) as client:
        with pytest.raises(InvalidRequest, match="text_offset"):
            await client.generate(text, image_data=items)


async def test_a_batch_does_not_pass_over_an_empty_file(router):
    async with client_of(router) as client:
        await client.embed([TEXT, "b"], image_data=[FILE, None])
        with pytest.raises(InvalidRequest, match="is empty"):
            await client.generate_batch(["a"], image_data=[b""])


async def test_a_call_that_can_never_fit_is_too_large_over_grpc(router, monkeypatch):
    monkeypatch.setattr(router.engine.media.memory, "max_bytes", len(FILE) // 2)
    async with client_of(router) as client:
        with pytest.raises(TooLarge, match="--media-memory-mb"):
            await client.generate(TEXT, image_data=FILE)


async def test_prompt_logprobs_cover_the_expanded_prompt(router, processor):
    asked = {"return_logprob": True, "logprob_start_len": 0}
    reply = await router.post("/generate", text=TEXT, image_data=FIRST_URL, **asked)
    [score] = router.cluster.scored
    assert_as_processed(score, processor, TEXT, [FIRST])
    assert [entry[1] for entry in reply["meta_info"]["input_token_logprobs"]] == score.prompt


async def test_a_photo_may_be_larger_than_a_body_of_text(router):
    large = png(picture(3, 2000, 1500))
    assert len(large) > 8 * 2**20
    await router.post("/generate", text=TEXT, image_data=b64(large))
    async with client_of(router) as client:
        await client.generate(TEXT, image_data=large)
    over_http, over_grpc = router.cluster.requests
    assert over_http.media == over_grpc.media
    await router.post(CHAT, messages=[{"role": "user", "content": [image_part(b64(large))]}])
    async with client_of(router) as client:
        await client.chat([{"role": "user", "content": [text_part("a"), image_part(large)]}])
        await client.embed([TEXT], image_data=[large])
    response = await router.http.post("/generate", content=bytes(27 * 2**20))
    assert "--max-media-mb" in error_of(response, 413)["message"]


@pytest.mark.parametrize("is_result", [False, True])
async def test_responses_and_messages_take_as_large_a_photo_as_a_chat(router, is_result):
    data = b64(png(picture(3, 40, 30)).ljust(12 * 2**20, b"\0"))  # a decoder ignores the padding
    part = {"type": "input_image", "image_url": f"data:image/png;base64,{data}"}
    block = {"type": "image", "source": {"type": "base64", "data": data}}
    item = {"role": "user", "content": [part]}
    if is_result:
        item = {"type": "function_call_output", "call_id": "1", "output": [part]}
        block = {"type": "tool_result", "tool_use_id": "1", "content": [block]}
    assert not (await router.post("/v1/responses", input=[item]))["store"]  # over 16 MiB
    await router.post("/v1/messages", messages=[{"role": "user", "content": [block]}], max_tokens=4)
    first, second = router.cluster.requests
    assert first.media.tensors
    assert first.media == second.media
    text = await router.http.post("/v1/responses", json={"input": data})
    assert "Without its images" in error_of(text, 413)["message"]


async def test_the_allowance_for_photos_does_not_cover_other_fields(router):
    long, messages = "a" * (8 * 2**20 + 1), [{"role": "user", "content": [image_part(FIRST_URL)]}]
    for more in ({"user": long}, {"chat_template_kwargs": {"image_url": long}}):
        response = await router.http.post(CHAT, json={"messages": messages, **more})
        assert "Without its images" in error_of(response, 413)["message"]
    async with client_of(router) as client:
        with pytest.raises(TooLarge, match="Without its images"):
            await client.chat([*messages, {"role": "user", "content": long}])
    generate = router.channel.unary_stream("/kvrelay.v1.Inference/Generate")
    for raw, words in ((b"\xff", "not a valid protobuf"), (b"\x12\x00", "300000 messages")):
        assert words in (await rpc_failure(generate(raw * len(long))))[2]


@pytest.mark.parametrize(
    ("body", "field", "words"),
    [
        ({"image_data": b64(b"no picture")}, "image_data", "image"),
        ({"image_data": [FIRST_URL] * 2}, "image_data[0]", "placeholder"),
        ({"image_data": [FIRST_URL] * 4}, "image_data[3]", "--max-media-items"),
        ({}, "text", "no image"),
        ({"video_data": FIRST_URL}, "video_data", "only text and images"),
        ({"image_data": [7]}, "image_data[0]", "a string or an object"),
        ({"image_data": {"format": "precomputed_embedding"}}, "image_data", "processor_output"),
        ({"image_data": {"format": "processor_output", "a": [[1], 2]}}, "image_data", "rectang"),
        ({"text": [TEXT] * 2, "image_data": [FIRST_URL]}, "image_data", "each of 2 prompts"),
        ({"text": None, "input_ids": [2**70], "image_data": FIRST_URL}, "input_ids", "token ids"),
        (
            {"text": None, "input_embeds": [[0] * 4], "image_data": FIRST_URL},
            "image_data",
            "embeds",
        ),
    ],
)
async def test_bad_media_are_refused_by_name(router, body, field, words):
    error = error_of(await router.http.post("/generate", json={"text": TEXT, **body}), 400)
    assert (error["param"], router.cluster.requests) == (field, [])
    assert words in error["message"]


async def test_a_model_of_text_refuses_a_picture_without_fetching_it(tokenizer_folder, files):
    files.seen.clear()
    async with running_router(tokenizer_folder, allowed_media_hosts=["127.0.0.1"]) as router:
        response = await router.http.post(
            "/generate", json={"text": "a", "image_data": files.url("file")}
        )
    assert "takes only text" in error_of(response, 400)["message"]
    assert not files.seen


async def test_tokens_that_hold_the_medias_kv_count_against_the_context(router, monkeypatch):
    prepare = intake.MediaProcessor.prepare

    async def with_cross_prefix(*arguments):
        prompt = await prepare(*arguments)
        return replace(prompt, media=replace(prompt.media, layout=MediaLayout(cross_prefix=400)))

    monkeypatch.setattr(intake.MediaProcessor, "prepare", with_cross_prefix)
    await router.post(CHAT, messages=[{"role": "user", "content": [image_part(FIRST_URL)]}])
    [work] = router.cluster.requests
    assert 400 + len(work.prompt) + work.sampling.max_new_tokens == 512


async def test_an_abort_or_a_deadline_ends_a_download(router, files):
    body = {"text": TEXT, "image_data": files.url("stall"), "rid": "slow"}
    call = asyncio.create_task(router.post("/generate", **body))
    await until(lambda: files.stalled)
    await router.http.post("/abort_request", json={"rid": "slow"})
    assert (await call)["meta_info"]["finish_reason"]["type"] == "abort"
    late = await router.http.post("/generate", json=body, headers={"X-Request-Timeout": "0.1"})
    error_of(late, 504)
    await until(lambda: not files.stalled)
    assert not router.cluster.requests


async def test_hanging_up_on_tokenize_ends_its_download(router, files):
    messages = [{"role": "user", "content": [image_part(files.url("stall"))]}]
    call = asyncio.create_task(router.post("/tokenize", messages=messages))
    await until(lambda: files.stalled)
    call.cancel()
    await until(lambda: not files.stalled and not router.engine.media.memory.held_bytes)


async def test_tensors_are_counted_once_until_their_requests_end(router, monkeypatch, files):
    memory, router.cluster.script = router.engine.media.memory, [STALL]
    body = {"text": TEXT, "image_data": files.url("file")}
    calls = [asyncio.create_task(router.post("/generate", **body)) for _ in range(3)]
    await until(lambda: router.cluster.running == 3)
    [tensors] = router.cluster.requests[0].media.tensors.values()
    assert len(tensors) < await router.metric("kvrelay_media_held_bytes") < len(tensors) + 200

    other = {"text": TEXT, "image_data": SECOND_URL}
    monkeypatch.setattr(memory, "max_bytes", len(tensors) * 3 // 2)
    response = await router.http.post("/generate", json=other)
    assert error_of(response, 429) and response.headers["Retry-After"]
    await router.http.post("/abort_request", json={"abort_all": True})
    await asyncio.gather(*calls)
    monkeypatch.setattr(memory, "max_bytes", len(tensors) // 2)
    response = await router.http.post("/generate", json=other)
    assert "--media-memory-mb" in error_of(response, 413)["message"]


async def test_the_client_sends_paths_bytes_images_and_tensors(router, processor, tmp_path):
    path = tmp_path / "first.png"
    path.write_bytes(FILE)
    output = processor(text=TEXT, images=[FIRST], return_tensors="pt")
    forms = [path, str(path), FILE, FIRST, FIRST_URL, b64(FILE), output]
    async with client_of(router) as client:
        await client.generate_batch([TEXT] * len(forms), image_data=forms)
        ids = await client.tokenize(TEXT, image_data=FIRST)
        await client.generate(ids, image_data=[dict(output, format="processor_output")])
        await client.embed([TEXT, TEXT], image_data=[FILE, path])
        for work in [*router.cluster.requests, *router.cluster.pooled]:
            assert_as_processed(work, processor, TEXT, [FIRST])
        await client.chat(conversation(image_part(path), {"type": "image", "image": SECOND}))
        assert_is_conversation(router.cluster.requests[-1], processor)
        with pytest.raises(InvalidRequest, match="may not read"):  # so the client did not either
            await client.chat([{"role": "user", "content": [image_part(str(path))]}])
        with pytest.raises(InvalidRequest, match="cannot be read"):
            await client.generate(TEXT, image_data="missing.png")


async def test_a_program_puts_pictures_in_its_turns_or_its_text(router, processor):
    @kvrelay.function
    def turns(s):
        s += kvrelay.system("Be brief.") + kvrelay.user(kvrelay.image(FILE) + "What is it? 🙂")
        s += kvrelay.assistant("Noise.") + kvrelay.user("And é " + kvrelay.image(SECOND) + " too?")
        s += kvrelay.assistant(kvrelay.gen())

    @kvrelay.function
    def plain(s):
        s += "User:" + kvrelay.image(FIRST) + "What is it?" + kvrelay.select("it", [" Noise"])
        s += kvrelay.gen()

    with client_of(router, kvrelay.Client) as client:
        for program in (turns, plain):
            await asyncio.to_thread(program.run, backend=client)
    assert_is_conversation(router.cluster.requests[0], processor)
    for work in (*router.cluster.scored, router.cluster.requests[1]):
        assert_as_processed(work, processor, f"{TEXT} Noise", [FIRST])


async def run_python(*arguments, lines=""):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), asyncio.subprocess.PIPE)
    process = await asyncio.create_subprocess_exec(sys.executable, *arguments, **pipes)
    output, errors = await process.communicate(lines.encode())
    assert process.returncode == 0, errors
    return output.decode()


async def test_the_chat_command_attaches_pictures_and_keeps_them(router, processor, tmp_path):
    first, second = tmp_path / "first.png", tmp_path / "the second.png"
    FIRST.save(first)
    SECOND.save(second)
    command = [Path(sys.executable).with_name("kvrelay"), "chat", "--image", first]
    await run_python(
        *command, "--url", str(router.http.base_url), lines=f"a\n/image '{second}'\nb\n"
    )
    end = "<end_of_utterance>\nAssistant:"
    text = f"<|im_start|>User:<image>a{end} The<end_of_utterance>\nUser:<image>b{end}"
    assert_as_processed(router.cluster.requests[1], processor, text, [FIRST, SECOND])


async def test_the_example_asks_twice_about_one_picture(router):
    example = Path(__file__).parents[3] / "examples" / "picture.py"
    output = await run_python(example, f"127.0.0.1:{router.settings.grpc_port}")
    first, second = router.cluster.requests
    assert first.media.tensors and first.media == second.media
    assert f"The\n[1 of {len(second.prompt)} prompt tokens were cached]" in output
