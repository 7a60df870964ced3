"""Every route and RPC of a router, as the app and the descriptors list them."""

import asyncio
import contextlib
import re
from importlib.metadata import version
from unittest import mock

import grpc
import httpx
import pytest
import pytest_asyncio
from grpc_health.v1 import health_pb2, health_pb2_grpc

import kvrelay
from kvrelay.config.settings import AccessSettings, ModelSettings, SecuritySettings
from kvrelay.errors import Unauthorized
from kvrelay_router.entrypoints import server
from kvrelay_router.entrypoints.grpc import inference
from tests.router.harness import ScriptedCluster, clients_of, router_settings
from tests.support.security import REFLECTION, every_method, handing_over, status_of

pytestmark = pytest.mark.asyncio(loop_scope="module")

ALICE, BOB, ADMIN, SCRAPER = "alice-key", "bob-key", "admin-key", "scraper-key"
WRONG = [None, "alice-ke", "alice-key2", "ALICE-KEY", "the-cluster-token"]
OPEN_PATHS = {"/health", "/ready"}
ADMIN_PATHS = {
    *("/flush_cache", "/start_profile", "/stop_profile", "/update_weights_from_disk"),
    *("/load_lora_adapter", "/unload_lora_adapter", "/added-later"),
}
METHODS = [each for each in every_method() if each.split("/")[1] in inference.SERVICES]
ADMIN_METHODS = [each for each in METHODS if ".Admin/" in each and "ListWorkers" not in each]
REFUSED = grpc.StatusCode.UNAUTHENTICATED


@contextlib.asynccontextmanager
async def guarded_router(folder, *groups):
    cluster, settings, apps = ScriptedCluster(), router_settings(), []

    def build_and_extend(*parts, build=server.build_app):
        apps.append(build(*parts))
        apps[0].post("/added-later")(lambda: "done")
        return apps[0]

    async with contextlib.AsyncExitStack() as stack:
        with handing_over(*groups), mock.patch.object(server, "build_app", build_and_extend):
            model = ModelSettings(str(folder), load_format="dummy")
            await stack.enter_async_context(server.serve_entrypoints(cluster, model, settings))
        router = await stack.enter_async_context(clients_of(cluster, settings))
        router.routes = routes_of(apps[0])
        yield router


def routes_of(app):
    described = {(verb, path) for path, verbs in app.openapi()["paths"].items() for verb in verbs}
    plain = {(verb, each.path) for each in app.routes for verb in getattr(each, "methods", ())}
    return sorted({(verb.upper(), re.sub("{.*}", "x", path)) for verb, path in described | plain})


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def router(tiny_model):
    security = SecuritySettings("the-cluster-token", SCRAPER)
    async with guarded_router(tiny_model, AccessSettings([ALICE, BOB], ADMIN), security) as router:
        yield router


def bearer(key):
    return {"Authorization": f"Bearer {key}"} if key else {}


async def refused_paths(router, key):
    answers = [
        (path, await router.http.request(verb, path, headers=bearer(key), content=b"["))
        for verb, path in router.routes
    ]
    refused = {path for path, answer in answers if answer.status_code == 401}
    assert not refused & {path for path, answer in answers if answer.status_code != 401}
    return refused


@pytest.mark.parametrize("key", WRONG)
async def test_without_a_key_only_probes_are_answered(router, key):
    paths = {path for _, path in router.routes}
    assert paths > {*OPEN_PATHS, *ADMIN_PATHS, "/generate", "/metrics", "/docs", "/openapi.json"}
    assert await refused_paths(router, key) == paths - OPEN_PATHS
    assert len(METHODS) > 10
    for method in (*METHODS, REFLECTION):
        assert await status_of(router.channel, method, key) == REFUSED, method
    health = await health_pb2_grpc.HealthStub(router.channel).Check(health_pb2.HealthCheckRequest())
    assert health.status == health.SERVING


async def test_each_key_opens_its_own_calls(router):
    assert await refused_paths(router, BOB) == ADMIN_PATHS
    assert await refused_paths(router, ADMIN) == set()
    paths = {path for _, path in router.routes}
    assert await refused_paths(router, SCRAPER) == paths - OPEN_PATHS - {"/metrics"}
    for key, closed in ((BOB, ADMIN_METHODS), (ADMIN, []), (SCRAPER, [*METHODS, REFLECTION])):
        codes = {m: await status_of(router.channel, m, key) for m in (*METHODS, REFLECTION)}
        assert [method for method, code in codes.items() if code == REFUSED] == closed


@pytest.mark.parametrize(
    "path", ["/flush_cache/", "//flush_cache", "/%66lush_cache", "/v1/models/%2e%2e/flush_cache"]
)
async def test_no_other_spelling_of_an_admin_route_lets_a_user_in(router, path):
    flushes = router.cluster.flushes
    url = f"http://127.0.0.1:{router.settings.port}{path}"
    answer = await router.http.get(url, headers=bearer(BOB), follow_redirects=True)
    assert answer.status_code in (401, 404)
    assert router.cluster.flushes == flushes


async def test_only_a_caller_with_a_key_learns_what_is_not_there(router):
    assert (await router.http.get("/absent", headers=bearer(BOB))).status_code == 404
    assert (await router.http.get("/generate", headers=bearer(BOB))).status_code == 405
    answer = await router.http.get("/absent", headers={"Authorization": b"Bearer \xff"})
    assert (answer.status_code, answer.json()["error"]["type"]) == (401, "authentication_error")
    assert answer.headers["www-authenticate"].startswith("Bearer")


async def test_a_refusal_does_not_wait_for_the_body(router):
    reader, writer = await asyncio.open_connection("127.0.0.1", router.settings.port)
    with contextlib.closing(writer):
        writer.write(b"POST /generate HTTP/1.1\r\nHost: x\r\nContent-Length: 1000\r\n\r\n")
        assert b" 401 " in await reader.readline()
    silent = router.channel.stream_stream("/kvrelay.v1.Inference/Generate")(timeout=30)
    assert await silent.code() == REFUSED


async def test_a_browser_may_give_the_key_as_a_password_only_for_the_docs(router):
    assert (await router.http.get("/docs")).headers["www-authenticate"].startswith("Basic")
    for path, key, status in (("/docs", BOB, 200), ("/docs", "no", 401), ("/workers", BOB, 401)):
        assert (await router.http.get(path, auth=httpx.BasicAuth("", key))).status_code == status


async def test_each_key_has_its_own_cache_on_both_fronts_and_every_router(router, tiny_model):
    async def salts(router, key):
        body = {"input_ids": [5, 6], "sampling_params": {"max_new_tokens": 1}}
        (await router.http.post("/generate", json=body, headers=bearer(key))).raise_for_status()
        async with kvrelay.AsyncClient(f"127.0.0.1:{router.settings.grpc_port}", api_key=key) as to:
            await to.generate([5, 6], max_new_tokens=1)
        return {request.cache_salt for request in router.cluster.requests[-2:]}

    (of_alice,), (of_bob,) = await salts(router, ALICE), await salts(router, BOB)
    assert of_alice != of_bob
    assert ALICE not in of_alice
    async with guarded_router(tiny_model, AccessSettings([ALICE])) as other:
        assert await salts(other, ALICE) == {of_alice}


async def test_a_client_sends_the_key_that_each_call_needs(router, monkeypatch):
    target = f"127.0.0.1:{router.settings.grpc_port}"
    monkeypatch.setenv("KVRELAY_API_KEY", f"{ALICE} {BOB}")
    async with kvrelay.AsyncClient(target) as client:
        assert await client.workers()
        with pytest.raises(Unauthorized, match="admin key"):
            await client.flush_cache()
    with kvrelay.Client(target, api_key="wrong", admin_api_key=ADMIN) as client:
        await asyncio.to_thread(client.flush_cache)
        with pytest.raises(Unauthorized, match="not valid"):
            await asyncio.to_thread(client.generate, [5])


async def test_with_no_key_all_is_open_except_to_other_sites_pages(tiny_model):
    async with guarded_router(tiny_model) as router:
        assert await refused_paths(router, None) == set()
        own = f"127.0.0.1:{router.settings.port}"
        for headers, status in (
            ({"Sec-Fetch-Site": "none", "User-Agent": "Mozilla/5.0"}, 200),  # the address bar
            ({"Sec-Fetch-Site": "same-origin", "Origin": f"http://{own}"}, 200),  # /docs
            ({"Host": "behind-a-proxy.example"}, 200),
            ({"Sec-Fetch-Site": "cross-site"}, 403),  # an image
            ({"Origin": "https://site.example"}, 403),  # a form
            ({"Origin": "null"}, 403),
            ({"Origin": "http://["}, 403),
            ({"Referer": "http://127.0.0.1:1/page"}, 403),
            ({"Host": "rebound.example", "Origin": "http://rebound.example"}, 403),
            ({"Host": "rebound.example", "User-Agent": "Mozilla/5.0"}, 403),
        ):
            answer = await router.http.post("/flush_cache", headers=headers)
            assert answer.status_code == status, headers


async def test_a_key_may_come_as_anthropics_clients_send_it(router):
    answer = await router.http.get("/version", headers={"x-api-key": BOB})
    assert answer.json() == {"version": version("kvrelay")}
    assert (await router.http.get("/flush_cache", headers={"x-api-key": BOB})).status_code == 401
    refusal = await router.http.post("/v1/messages", headers={"x-api-key": "wrong"})
    assert (refusal.status_code, refusal.json()["type"]) == (401, "error")
    assert refusal.json()["error"]["type"] == "authentication_error"
