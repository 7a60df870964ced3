"""`/v1/responses`, through OpenAI's client, and against its types."""

import openai
import pytest
import pytest_asyncio
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from kvrelay.config.settings import AccessSettings
from kvrelay.errors import Unavailable
from tests.router.harness import MODEL_NAME, ROUTE, error_of, running_router
from tests.support.security import handing_over

pytestmark = pytest.mark.asyncio(loop_scope="module")

PATH = "/v1/responses"
ASK = {"model": MODEL_NAME, "input": "Hi"}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "name": name, "parameters": SCHEMA} for name in ("weather", "time")]
ARGUMENTS = '{"city": "Zürich 🌧"}'
CALL = f'<tool_call>\n{{"name": "weather", "arguments": {ARGUMENTS}}}\n</tool_call>'
EVENT = TypeAdapter(ResponseStreamEvent)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def client(shared_router):
    http = openai.DefaultAsyncHttpxClient(trust_env=False)
    url = f"{shared_router.http.base_url}/v1"
    async with openai.AsyncOpenAI(
        base_url=url, api_key="none", max_retries=0, http_client=http
    ) as client:
        yield client


def without_ids(response):
    varying = dict.fromkeys(("id", "created_at", "completed_at"), True)
    return response.model_dump(exclude={**varying, "output": {"__all__": {"id", "call_id"}}})


async def events_of(client, **fields):
    stream = await client.responses.create(**ASK | fields, stream=True)
    events = [EVENT.validate_python(event.to_dict(), strict=True) async for event in stream]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    return events


async def both_ways(client, router, **fields):
    """The response, which is valid, and the same as a valid stream's deltas, items and end."""
    whole = Response.model_validate(await router.post(PATH, **ASK | fields), strict=True)
    created, in_progress, *middle, last = await events_of(client, **fields)
    assert (created.type, in_progress.type) == ("response.created", "response.in_progress")
    assert last.type == f"response.{whole.status}"
    assert without_ids(last.response) == without_ids(whole)
    indices = [event.output_index for event in middle]
    assert indices == sorted(indices)
    for index, item in enumerate(last.response.output):
        added, *inner, done = (event for event in middle if event.output_index == index)
        assert (added.type, added.item.id, done.item) == (
            "response.output_item.added",
            item.id,
            item,
        )
        assert {event.item_id for event in inner} == {item.id}
        text = item.arguments if item.type == "function_call" else item.content[0].text
        assert "".join(event.delta for event in inner if event.type.endswith(".delta")) == text
    return whole


@pytest.mark.parametrize("step", [1, 3, 7, 1000])
async def test_items_keep_their_order_streamed_or_not(client, router, say, tokenizer, step):
    ids = say(f"<think>\nTwo calls.\n</think>\n\nLooking 🌧.\n{CALL}\n{CALL}\nDone.", step)
    response = await both_ways(client, router, tools=TOOLS, metadata={"a": "b"})
    reasoning, before, first, second, after = response.output
    texts = [item.content[0].text.strip() for item in (reasoning, before, after)]
    assert (reasoning.type, texts) == ("reasoning", ["Two calls.", "Looking 🌧.", "Done."])
    assert (first.name, first.arguments, second.arguments) == ("weather", ARGUMENTS, ARGUMENTS)
    assert first.call_id != second.call_id
    assert (response.status, response.metadata) == ("completed", {"a": "b"})
    usage, prompt = response.usage, router.cluster.requests[0].prompt
    assert (usage.input_tokens, usage.output_tokens) == (len(prompt), len(ids))
    assert usage.input_tokens_details.cached_tokens == ROUTE.cached_tokens
    assert usage.output_tokens_details.reasoning_tokens == len(tokenizer.encode("Two calls.").ids)


async def test_a_response_that_is_cut_short_is_incomplete(client, router, say):
    say("one two")
    response = await both_ways(client, router, max_output_tokens=1)
    assert (response.status, response.output[0].status) == ("incomplete", "incomplete")
    assert (response.output_text, response.incomplete_details.reason) == (
        "one",
        "max_output_tokens",
    )


async def test_structured_output_through_the_sdks_stream(client, router, say):
    class Place(BaseModel):
        city: str

    say(ARGUMENTS)
    async with client.responses.stream(**ASK, text_format=Place) as stream:
        response = await stream.get_final_response()
    assert response.output_parsed == Place(city="Zürich 🌧")
    assert response.text.format.schema_["required"] == ["city"]
    assert "city" in repr(router.cluster.requests[0].sampling.grammar)


async def test_a_stored_conversation_makes_the_prompt_of_the_same_chat(client, router, say):
    say(f"<think>\nHm.\n</think>\n\nLooking.\n{CALL}")
    first = (await events_of(client, tools=TOOLS, instructions="Forgotten."))[-1].response
    call_id = first.output[-1].call_id
    result = {"type": "function_call_output", "call_id": call_id, "output": "Rain", "own": 2**70}
    say("Wet.")
    second = await client.responses.create(input=[result], previous_response_id=first.id)
    await client.responses.delete(first.id)
    await client.responses.create(input="So?", previous_response_id=second.id, instructions="Go.")
    hi, so = ({"role": "user", "content": text} for text in ("Hi", "So?"))
    items = [{"role": "developer", "content": "Go."}, hi, *first.output, result, *second.output, so]
    await client.responses.create(input=items, store=False)
    call = {"id": call_id, "function": {"name": "weather", "arguments": ARGUMENTS}}
    messages = [
        {"role": "system", "content": "Go."},
        hi,
        {
            "role": "assistant",
            "content": "Looking.",
            "reasoning_content": "Hm.",
            "tool_calls": [call],
        },
        {"role": "tool", "tool_call_id": call_id, "content": "Rain"},
        {"role": "assistant", "content": "Wet."},
        so,
    ]
    await router.post("/v1/chat/completions", messages=messages)
    *_, stored, sent_whole, chat = router.cluster.requests
    assert stored.prompt == sent_whole.prompt == chat.prompt


async def test_only_a_stored_response_can_be_read_or_continued(client):
    kept = await client.responses.create(**ASK)
    assert await client.responses.retrieve(kept.id) == kept
    await client.responses.delete(kept.id)
    for gone in (kept, await client.responses.create(**ASK, store=False)):
        for call in (client.responses.retrieve, client.responses.delete):
            with pytest.raises(openai.NotFoundError, match=gone.id):
                await call(gone.id)
        with pytest.raises(openai.NotFoundError) as refusal:
            await client.responses.create(**ASK, previous_response_id=gone.id)
        assert refusal.value.param == "previous_response_id"


async def test_a_stored_response_is_for_its_own_key(agent_folder):
    alice, bob = ({"Authorization": f"Bearer {key}"} for key in ("alice", "bob"))
    with handing_over(AccessSettings(["alice", "bob"], "admin")):
        async with running_router(agent_folder) as router:
            http = router.http
            kept = (await http.post(PATH, json=ASK, headers=alice)).json()
            url, follow_up = f"{PATH}/{kept['id']}", ASK | {"previous_response_id": kept["id"]}
            for key, status in ((bob, 404), (alice, 200)):
                assert (await http.get(url, headers=key)).status_code == status
                assert (await http.post(PATH, json=follow_up, headers=key)).status_code == status
                assert (await http.delete(url, headers=key)).status_code == status


async def test_an_answer_that_cannot_be_stored_is_sent_and_says_so(router, say, monkeypatch):
    async def refuse(*_):
        raise Unavailable("No worker.")

    say("one")
    assert (await router.post(PATH, **ASK))["store"] is True
    monkeypatch.setattr(router.cluster.responses, "put", refuse)
    response = await router.post(PATH, **ASK)
    assert (response["store"], response["output"][0]["content"][0]["text"]) == (False, "one")


async def test_a_failure_in_mid_stream_is_the_last_event(client, router):
    router.cluster.script = [[100], Unavailable("Gone.")]
    last = (await events_of(client))[-1]
    assert (last.type, last.response.error.message) == ("response.failed", "Gone.")
    assert not router.cluster.responses


async def test_options_reach_the_template_and_harmless_ones_are_taken(client, router, last_prompt):
    allowed = {
        "type": "allowed_tools",
        "mode": "auto",
        "tools": [{"type": "function", "name": "time"}],
    }
    await both_ways(
        client,
        router,
        tools=TOOLS,
        tool_choice=allowed,
        reasoning={"effort": "low", "summary": "auto"},
        include=["reasoning.encrypted_content"],
        text={"verbosity": "low"},
        prompt_cache_key="k",
        background=False,
    )
    assert last_prompt().endswith("[low](user)Hi(assistant)")
    assert '"time"' in last_prompt()
    assert "weather" not in last_prompt()


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"input": []}, "input"),
        ({"background": True}, "background"),
        ({"conversation": "c"}, "previous_response_id"),
        ({"max_tokens": 5}, "max_output_tokens"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"include": ["message.output_text.logprobs"]}, "logprobs"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "name": "absent"}}, "absent"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format"),
        ({"input": [{"type": "item_reference", "id": "x"}]}, "item_reference"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input_file"),
    ],
)
async def test_what_is_not_supported_is_refused_by_name(router, fields, named):
    assert named in error_of(await router.http.post(PATH, json=ASK | fields), 400)["message"]
