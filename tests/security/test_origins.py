"""Which web pages may call a router, by the headers that browsers send."""

import socket

import pytest
import pytest_asyncio
from typer.testing import CliRunner

from kvrelay.cli.main import app as cli
from kvrelay.config.settings import AccessSettings
from kvrelay.errors import SetupError
from kvrelay.security.origins import parse_allowed_origins
from tests.router.harness import error_of, events_of
from tests.security.test_router_keys import ADMIN, ALICE, bearer, guarded_router

in_module_loop = pytest.mark.asyncio(loop_scope="module")

LISTED, OTHER = "https://app.example", "https://other.example"
BROWSER = {"User-Agent": "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 Chrome/156.0.0.0"}
PROMPT = {"input_ids": [5, 6], "sampling_params": {"max_new_tokens": 1}}
ALLOW_ORIGIN = "access-control-allow-origin"


def from_page(origin):
    return {**BROWSER, "Origin": origin, "Sec-Fetch-Site": "cross-site"}


async def preflight(router, origin):
    asked = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization,x-stainless-os",
        "Access-Control-Request-Private-Network": "true",
    }
    return await router.http.options("/generate", headers=from_page(origin) | asked)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def keyless(tiny_model):
    async with guarded_router(tiny_model) as router:
        yield router


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def listing(tiny_model):
    access = AccessSettings(allowed_origins=["HTTPS://App.Example:443/", "http://llm.internal"])
    async with guarded_router(tiny_model, access) as router:
        yield router


@in_module_loop
@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": OTHER},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "image"},
        {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "iframe"},
        {**BROWSER, "Host": "rebound.example"},
        {**BROWSER, "Host": "rebound.example", "X-Forwarded-Proto": "https"},
        {"Host": "rebound.example", "Origin": "http://rebound.example"},
        {"Host": "localhost.rebound.example", "Sec-Fetch-Site": "same-origin"},
        {**BROWSER, "Host": "["},
    ],
)
async def test_a_keyless_router_refuses_other_sites_on_every_route(keyless, headers):
    served = len(keyless.cluster.requests), keyless.cluster.flushes
    for verb, path in keyless.routes:
        answer = await keyless.http.request(verb, path, headers=headers, json=PROMPT)
        assert answer.status_code == 403, (verb, path)
        assert ALLOW_ORIGIN not in answer.headers
        assert verb == "HEAD" or "--allowed-origins" in answer.json()["error"]["message"]
    assert (len(keyless.cluster.requests), keyless.cluster.flushes) == served


@in_module_loop
@pytest.mark.parametrize(
    "headers",
    [
        {"User-Agent": "curl/8.5.0"},
        {"User-Agent": "node", "Sec-Fetch-Mode": "cors", "Accept-Language": "*"},
        {"User-Agent": "Mozilla/5.0 (Windows NT; Windows NT 10.0) WindowsPowerShell/5.1"},
    ],
)
async def test_programs_may_call_under_any_host(keyless, headers):
    for path in ("/generate", "/flush_cache"):
        answer = await keyless.http.post(path, json=PROMPT, headers={**headers, "Host": "a.test"})
        assert answer.status_code == 200


@in_module_loop
@pytest.mark.parametrize(
    ("page", "added"),
    [
        ("http://localhost:8000", {"Sec-Fetch-Site": "same-origin"}),
        ("http://192.0.2.7:8000", {}),
        ("http://[2001:db8::7]", {}),
        (f"http://{socket.gethostname().lower()}:8000", {}),
        ("http://llm.internal", {}),  # listed
        ("https://llm.example", {"Sec-Fetch-Site": "same-origin", "X-Forwarded-Proto": "https"}),
        ("https://llm.example", {"Sec-Fetch-Site": "same-origin", "Host": "127.0.0.1:8000"}),
    ],
)
async def test_the_docs_page_works_under_the_routers_names_and_behind_proxies(listing, page, added):
    headers = {**BROWSER, "Host": page.partition("//")[2], **added}
    assert (await listing.http.get("/docs", headers=headers)).status_code == 200
    headers["Referer"] = f"{page}/docs"
    assert (await listing.http.get("/openapi.json", headers=headers)).status_code == 200
    headers["Origin"] = page
    assert (await listing.http.post("/generate", json=PROMPT, headers=headers)).status_code == 200


@in_module_loop
async def test_another_site_may_link_to_the_docs_and_to_nothing_else(keyless):
    link = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document", "Referer": f"{OTHER}/"}
    for path, status in (("/docs", 200), ("/flush_cache", 403), ("/health_generate", 403)):
        assert (await keyless.http.get(path, headers=link)).status_code == status


@in_module_loop
async def test_an_image_that_hides_its_page_cannot_make_an_admin_call(keyless):
    for host in ("0.0.0.0:8000", "127.0.0.1:8000"):
        answer = await keyless.http.get("/flush_cache", headers={**BROWSER, "Host": host})
        assert answer.status_code == 401


@in_module_loop
async def test_a_listed_page_can_read_answers_streams_and_errors(listing):
    post, headers = listing.http.post, from_page(LISTED)
    whole = await post("/generate", json=PROMPT, headers=headers)
    stream = await post("/generate", json={**PROMPT, "stream": True}, headers=headers)
    wrong = await post("/generate", content=b"[", headers=headers)
    absent = await post("/absent", headers=headers)
    answers = (whole, stream, wrong, absent)
    assert [answer.status_code for answer in answers] == [200, 200, 400, 404]
    assert [answer.headers[ALLOW_ORIGIN] for answer in answers] == [LISTED] * 4
    assert events_of(stream)
    assert ALLOW_ORIGIN not in (await post("/generate", json={**PROMPT, "stream": True})).headers


@in_module_loop
async def test_listing_a_page_opens_nothing_to_others_and_makes_it_no_admin(listing):
    for origin in (OTHER, "http://app.example", f"{LISTED}:444", f"{LISTED}.other.example"):
        assert (await listing.http.get("/workers", headers=from_page(origin))).status_code == 403
        assert ALLOW_ORIGIN not in (await preflight(listing, origin)).headers
    answer = await listing.http.post("/flush_cache", headers=from_page(LISTED))
    assert "--admin-api-key" in error_of(answer, 401)["message"]


@in_module_loop
async def test_a_star_lists_every_page_and_makes_none_an_admin(tiny_model):
    async with guarded_router(tiny_model, AccessSettings(allowed_origins=["*"])) as router:
        for origin in (OTHER, "null"):
            answer = await router.http.post("/generate", json=PROMPT, headers=from_page(origin))
            assert (answer.status_code, answer.headers[ALLOW_ORIGIN]) == (200, "*")
            answer = await router.http.post("/flush_cache", headers=from_page(origin))
            assert answer.status_code == 401


@in_module_loop
async def test_with_keys_a_preflight_needs_none_and_the_key_decides(tiny_model):
    async with guarded_router(tiny_model, AccessSettings([ALICE], ADMIN, [LISTED])) as router:
        allowed = await preflight(router, LISTED)
        assert (allowed.status_code, allowed.headers[ALLOW_ORIGIN]) == (200, LISTED)
        assert allowed.headers["access-control-allow-headers"] == "authorization,x-stainless-os"
        for origin, key, path, expected in (
            (LISTED, None, "/workers", (401, LISTED)),
            (LISTED, ALICE, "/workers", (200, LISTED)),
            (LISTED, ALICE, "/flush_cache", (401, LISTED)),
            (LISTED, ADMIN, "/flush_cache", (200, LISTED)),
            (OTHER, None, "/workers", (401, None)),
            ("chrome-extension://abc", ALICE, "/workers", (200, None)),
        ):
            answer = await router.http.get(path, headers=from_page(origin) | bearer(key))
            assert (answer.status_code, answer.headers.get(ALLOW_ORIGIN)) == expected


@in_module_loop
async def test_an_admin_key_alone_does_not_let_other_sites_in(tiny_model):
    async with guarded_router(tiny_model, AccessSettings(admin_api_key=ADMIN)) as router:
        assert (await router.http.get("/workers", headers=from_page(OTHER))).status_code == 403


@pytest.mark.parametrize(
    "values",
    [
        [LISTED, "http://[::1]:3000"],
        ["HTTPS://APP.example:443/", "http://[::1]:3000/"],
        [f"{LISTED}, http://[::1]:3000"],
        [f'["{LISTED}", "http://[::1]:3000"]'],
        [f'["{LISTED}",', '"http://[::1]:3000"]'],  # a variable, split at its spaces
    ],
)
def test_origins_may_be_spelled_as_people_and_other_servers_do(values):
    assert parse_allowed_origins(values) == [LISTED, "http://[::1]:3000"]


@pytest.mark.parametrize(
    "value",
    [
        "app.example",
        "localhost:3000",
        "https://app.example/chat",
        "https://*.example",
        "https://me@app.example",
        "https://app.example:port",
        "https://bücher.example",
        "null",
        "[https://app.example]",
        "[1]",
    ],
)
def test_a_value_that_is_no_origin_stops_the_start(value):
    with pytest.raises(SetupError, match="--allowed-origins"):
        AccessSettings(allowed_origins=[value])


@pytest.mark.parametrize("flag", ["--allowed-origins", "--cors-allowed-origins"])
def test_the_command_line_names_a_value_that_is_no_origin(flag):
    result = CliRunner().invoke(cli, ["router", flag, "app.example"])
    assert "'app.example' is not an origin" in str(result.exception)
