"""Pictures in Messages and Responses reach the cluster as those of the same chat do."""

import pytest

from tests.router.multimodal.pictures import FIRST, FIRST_URL, SECOND_URL, b64, png

pytestmark = pytest.mark.asyncio(loop_scope="module")


def asking(first, second, text_type="text"):
    return [{"role": "user", "content": [first, {"type": text_type, "text": "or"}, second]}]


async def test_every_api_makes_the_same_prompt_of_the_same_pictures(router):
    urls = (FIRST_URL, SECOND_URL)
    chat = asking(*({"type": "image_url", "image_url": url} for url in urls))
    await router.post("/v1/chat/completions", messages=chat)
    items = asking(*({"type": "input_image", "image_url": url} for url in urls), "input_text")
    stored = await router.post("/v1/responses", input=items)
    sources = (
        {"type": "base64", "media_type": "image/png", "data": b64(png(FIRST))},
        {"type": "url", "url": SECOND_URL},
    )
    messages = asking(*({"type": "image", "source": source} for source in sources))
    await router.post("/v1/messages", messages=messages, max_tokens=8)
    await router.post("/v1/responses", input="Why?", previous_response_id=stored["id"])

    expected, *others, continued = router.cluster.requests
    assert len(expected.media.tensors) == 2
    for work in others:
        assert (work.prompt, work.media) == (expected.prompt, expected.media)
    assert continued.media.tensors == expected.media.tensors
    counted = await router.post("/v1/messages/count_tokens", messages=messages)
    assert counted == {"input_tokens": len(expected.prompt)}
