"""Finding one request: its id on the response, and its line in the access log."""

import json
import logging
import re

import pytest

from kvrelay.telemetry.logs import ACCESS_LOGGER
from kvrelay_router.core.request_state import RequestStats
from kvrelay_router.serving.access_log import stage_times
from tests.router.harness import EOS, until

STAGES = ("prepare_ms", "queue_ms", "kv_ms", "first_token_ms", "decode_ms")
FIELD = re.compile(r'(\w+)=("(?:[^"\\]|\\.)*"|\S+)')


@pytest.mark.asyncio(loop_scope="module")
@pytest.mark.parametrize("stream", [False, True])
async def test_a_call_is_logged_under_its_id_and_without_its_text(router, caplog, stream):
    caplog.set_level(logging.INFO, ACCESS_LOGGER)
    router.cluster.script, forged = [[100], [101], [EOS]], 'a" outcome="error'
    body = {"prompt": "a secret", "rid": "mine", "stream": stream}
    response = await router.http.post(
        "/v1/completions", json=body, headers={"X-Request-Id": forged}
    )
    assert response.headers["X-Request-Id"] == forged
    await until(lambda: any(each.name == ACCESS_LOGGER for each in caplog.records))
    (line,) = (each.getMessage() for each in caplog.records if each.name == ACCESS_LOGGER)
    fields = {name: json.loads(value) for name, value in FIELD.findall(line)}
    assert (fields["id"], fields["rid"], fields["outcome"]) == (forged, "mine", "stop")
    assert (fields["prompt_tokens"], fields["output_tokens"]) == (2, 3)
    assert (fields["decode_workers"], fields["prefill_workers"]) == (["decode-1"], ["prefill-1"])
    assert sum(fields[stage] for stage in STAGES) == pytest.approx(fields["total_ms"])
    assert "secret" not in line


@pytest.mark.asyncio(loop_scope="module")
@pytest.mark.parametrize("headers", [{}, {"X-Request-Id": "x" * 257}, {"X-Request-Id": b"\xe9"}])
async def test_even_a_refusal_gets_an_id_if_the_callers_is_unusable(router, headers):
    response = await router.http.get("/nowhere", headers=headers)
    assert re.fullmatch("[0-9a-f]{32}", response.headers["X-Request-Id"])


def test_waits_of_several_attempts_are_cut_to_the_time_to_the_first_token():
    route = RequestStats("decode", queue_seconds=0.2, pull_seconds=5.0)
    stages = stage_times(total=2.0, prepared=0.1, first_token=0.5, route=route)
    assert [stages[stage] for stage in STAGES] == [100, 200, 200, 0, 1500]
