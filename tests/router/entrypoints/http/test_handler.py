"""An API with its own event names, terminator and error format needs only a route and a reply."""

import json

import pytest
import pytest_asyncio

from kvrelay.config.settings import AccessSettings
from kvrelay.errors import Unavailable
from kvrelay_router.entrypoints.http import schemas
from kvrelay_router.entrypoints.http.app import PROMPT_ROUTES
from kvrelay_router.entrypoints.http.handler import GenerationRoute, Reply
from kvrelay_router.entrypoints.http.openai.requests import CompletionBody
from kvrelay_router.entrypoints.http.serialization import sse_event
from tests.router.harness import EOS, running_router
from tests.support.security import handing_over

pytestmark = pytest.mark.asyncio(loop_scope="module")

PATH = "/v1/other"
KEY = "a-key-that-is-long-enough"


class OtherReply(Reply):
    def __init__(self, body, requests, model, meter):
        pass

    def whole(self, answers):
        return {"said": answers[0].text}

    def events(self, delta):
        return sse_event({"said": delta.text}, "piece")

    def end_of_stream(self):
        return sse_event({}, "stop")

    def stream_error(self, error):
        return sse_event(self.error_body(error), "error")

    @staticmethod
    def error_body(error):
        return {"failed": error.status}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def other(tokenizer_folder):
    route = GenerationRoute(PATH, "Another API", CompletionBody, schemas.Status, OtherReply)
    with pytest.MonkeyPatch.context() as patch, handing_over(AccessSettings(api_key=[KEY])):
        patch.setitem(PROMPT_ROUTES, PATH, route)
        async with running_router(tokenizer_folder) as router:
            router.http.headers["Authorization"] = f"Bearer {KEY}"
            yield router


async def named_events(router):
    response = await router.http.post(PATH, json={"prompt": "Hi", "stream": True})
    events = [event.split("\n") for event in response.text.removesuffix("\n\n").split("\n\n")]
    return [(name, json.loads(data.removeprefix("data: "))) for name, data in events]


async def test_the_reply_frames_and_ends_its_stream(other, oracle):
    other.cluster.script = [oracle.encode(" one"), oracle.encode(" two"), [EOS]]
    pieces = [("event: piece", {"said": text}) for text in (" one", " two", "")]
    assert await named_events(other) == [*pieces, ("event: stop", {})]
    assert await other.post(PATH, prompt="Hi") == {"said": " one two"}


async def test_the_reply_reports_a_failure_in_mid_stream(other, oracle):
    other.cluster.script = [oracle.encode(" one"), Unavailable("No worker is left.")]
    expected = [("event: piece", {"said": " one"}), ("event: error", {"failed": 503})]
    assert await named_events(other) == expected


@pytest.mark.parametrize(
    ("method", "options", "status"),
    [
        ("POST", {"json": {"prompt": "Hi"}}, 503),
        ("POST", {"content": b"no JSON"}, 400),
        ("POST", {"headers": {"Authorization": "Bearer wrong"}}, 401),
        ("GET", {}, 405),
    ],
)
async def test_every_refusal_has_the_replys_error_body(other, method, options, status):
    other.cluster.script = [Unavailable("No worker is left.")]
    response = await other.http.request(method, PATH, **options)
    assert (response.status_code, response.json()) == (status, {"failed": status})
