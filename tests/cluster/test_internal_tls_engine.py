"""`kvrelay serve --tls-internal-only`, as real processes."""

import dataclasses

import httpx
import pytest

import kvrelay
from tests.support.security import Authority
from tests.support.tiny_models import random_tokens


@pytest.mark.slow
def test_an_engine_reaches_its_plain_router_in_front_of_workers_with_tls(small_model, tmp_path):
    files = dataclasses.asdict(Authority(tmp_path).issue("localhost"))
    flags = {"prefill": 0, "max_total_tokens": 1024, "tls_internal_only": True, **files}
    with kvrelay.Engine(small_model, **flags) as engine:
        assert engine.generate(random_tokens(20, seed=0), max_new_tokens=2).output_ids
        assert engine.url.startswith("http://")
        assert httpx.get(f"{engine.url}/ready", trust_env=False).is_success
