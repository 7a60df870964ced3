"""schemathesis sends what the OpenAPI document allows and what it forbids, to every route."""

import asyncio
import dataclasses
import os
from collections import Counter

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, seed, settings
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import response_schema_conformance, status_code_conformance

from tests.router.harness import EOS, LIMITS

pytestmark = pytest.mark.asyncio(loop_scope="module")

CASES = int(os.environ.get("FUZZ_CASES", 8))  # for each route with a body, and each mode
# Their bodies are read by the same code as another route's.
TWINS = {
    "/v1/tokenize",
    "/v1/detokenize",
    "/v1/classify",
    "/classify",
    "/rerank",
    "/v2/rerank",
    "/score",
}
CHECKS = [not_a_server_error, status_code_conformance, response_schema_conformance]


def fuzz(operation, mode, cases: int, url: str) -> Counter:
    statuses = Counter()

    @seed(0)
    @settings(
        max_examples=cases,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(operation.as_strategy(generation_mode=mode))
    def send(case):
        statuses[check(case, url)] += 1

    send()
    return statuses


def check(case, url: str) -> int:
    response = case.call(url, proxies={"http": ""})
    case.validate_response(response, checks=CHECKS)
    assert b'"server_error"' not in response.content  # a stream's 500 comes after its 200
    return response.status_code


def fuzz_every_route(document: dict, url: str) -> dict[str, Counter]:
    by_route = {}
    for result in schemathesis.openapi.from_dict(document).get_all_operations():
        operation = result.ok()
        body = operation.definition.raw.get("requestBody")
        if not body:
            fuzz(operation, GenerationMode.POSITIVE, 1, url)
            continue
        name = body["content"]["application/json"]["schema"]["$ref"].rpartition("/")[2]
        for example in document["components"]["schemas"][name].get("examples", ()):
            assert check(operation.Case(body=example), url) == 200, operation.label
            if "generation" in operation.tags:
                assert check(operation.Case(body={**example, "stream": True}), url) == 200
        if operation.path in TWINS:
            continue
        by_route[operation.label] = fuzz(operation, GenerationMode.POSITIVE, CASES, url)
        fuzz(operation, GenerationMode.NEGATIVE, CASES, url)
    return by_route


async def test_no_request_gets_a_500_and_every_reply_has_its_documented_shape(router):
    cluster = router.cluster
    cluster.current_limits = dataclasses.replace(LIMITS, labels=2)
    cluster.script = [[5], [6, EOS], [7] * LIMITS.context_length]
    document = (await router.http.get("/openapi.json")).json()
    by_route = await asyncio.to_thread(fuzz_every_route, document, str(router.http.base_url))
    total = sum(by_route.values(), Counter())
    assert total[200] > total.total() / 4, by_route
