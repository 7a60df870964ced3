"""A real Prometheus scrapes two routers and three workers, all real processes, under load."""

import asyncio
import json
import math
import re
import signal
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import httpx
import pytest
import yaml

from benchmarks.rig.deployment import Deployment, deployed
from scripts.dashboards.files import FOLDER
from tests.deploy.chart import keda_queries
from tests.deploy.promtool import expect
from tests.deploy.tools import daemon, tool
from tests.router.harness import events_of
from tests.support.processes import free_ports, wait_for
from tests.support.tiny_models import random_tokens
from tests.telemetry.entrypoints import Scrape

KEY = "the-metrics-key-of-this-test"
RULES = FOLDER.parent / "alerts.yaml"
DASHBOARDS = [json.loads(path.read_text()) for path in sorted(FOLDER.glob("*.json"))]
QUERIES = {
    target["expr"]: f"{panel['title']}: {target['legendFormat']}"
    for dashboard in DASHBOARDS
    for panel in dashboard["panels"]
    for target in panel.get("targets", ())
}
HTTP = httpx.Client(timeout=120, trust_env=False)
# A loaded machine may rightly set these off.
ABOUT_SPEED = {
    f"Kvrelay{name}"
    for name in ("SlowFirstToken", "SlowStreams", "PrefillSaturated", "RouterSaturated")
}


def filled_in(expression, job="kv"):
    """As Grafana would, outside Kubernetes."""
    for name, value in (("$namespace", ""), ("$job", job), ("$__rate_interval", "10m")):
        expression = expression.replace(name, value)
    return expression


@dataclass
class Watched:
    deployment: Deployment
    url: str
    seen: Counter = field(default_factory=Counter)  # by the clients

    def api(self, path, **parameters):
        answer = HTTP.get(f"{self.url}/api/v1/{path}", params=parameters).json()
        assert answer["status"] == "success", (parameters, answer)
        return answer["data"]

    def query(self, expression):
        found = self.api("query", query=filled_in(expression))["result"]
        return {tuple(sorted(each["metric"].items())): float(each["value"][1]) for each in found}

    def value(self, expression):
        return sum(self.query(expression).values())

    def await_scrapes(self, count):
        def scrapes():
            return self.query("sum_over_time(up[1h])")

        wait_for(lambda: len(scrapes()) == len(self.deployment.services))
        before = scrapes()
        wait_for(lambda: all(now >= before[name] + count for name, now in scrapes().items()))


def configuration(deployment):
    def job(name, services):
        targets = [each.url.removeprefix("http://") for each in services]
        return {
            "job_name": name,
            "authorization": {"credentials": KEY},
            "static_configs": [{"targets": targets}],
        }

    return {
        "global": {"scrape_interval": "1s", "evaluation_interval": "2s"},
        "rule_files": [str(RULES)],
        "scrape_configs": [job("kv", deployment.routers), job("kv-workers", deployment.workers)],
    }


def call(router, number):
    """Long and short prompts, some with a prefix in common, and some that are refused."""
    shared = random_tokens(96, seed=number % 3) if number % 4 else []
    prompt = shared + random_tokens(5 if number % 8 == 0 else 90, seed=100 + number)
    sampling = {"max_new_tokens": 10 + number, "ignore_eos": True, "temperature": 0}
    fields = {"input_ids": prompt if number % 11 else [-1], "sampling_params": sampling}
    response = HTTP.post(f"{router.url}/generate", json=fields | {"stream": number % 3 == 0})
    if response.status_code == 400:
        return Counter(invalid=1)
    meta = (events_of(response)[-1] if number % 3 == 0 else response.json())["meta_info"]
    kinds = ("prompt", "completion", "cached", "transferred")
    return Counter(answered=1, **{kind: meta[f"{kind}_tokens"] for kind in kinds})


def is_listening(url):
    try:
        return HTTP.get(f"{url}/-/ready").status_code == 200
    except httpx.TransportError:
        return False


@pytest.fixture(scope="module")
def watched(made_up_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prometheus")
    flags = ["--max-total-tokens=4096", "--host-cache-gb=0.01", "--speculative-algorithm=ngram"]
    environment = {"KVRELAY_LOAD_FORMAT": "dummy", "KVRELAY_METRICS_KEY": KEY}
    with (
        deployed(made_up_model, folder, flags, [(), ()], 1, 2, environment) as deployment,
        free_ports(1) as (port,),
    ):
        (folder / "prometheus.yaml").write_text(yaml.safe_dump(configuration(deployment)))
        with daemon(
            *(folder / "prometheus.log", tool("prometheus")),
            f"--config.file={folder / 'prometheus.yaml'}",
            f"--storage.tsdb.path={folder / 'data'}",
            f"--web.listen-address=127.0.0.1:{port}",
        ):
            watched = Watched(deployment, f"http://127.0.0.1:{port}")
            asyncio.run(deployment.until_idle())
            wait_for(lambda: is_listening(watched.url))
            watched.await_scrapes(2)
            for wave in range(3):
                numbers = range(20 * wave, 20 * wave + 20)
                with ThreadPoolExecutor(8) as clients:
                    for seen in clients.map(call, deployment.routers * 10, numbers):
                        watched.seen += seen
                watched.await_scrapes(1)
            asyncio.run(deployment.until_idle())
            watched.await_scrapes(2)
            yield watched


def metrics_of(service):
    response = HTTP.get(f"{service.url}/metrics", headers={"Authorization": f"Bearer {KEY}"})
    return response.raise_for_status().text


def test_promtool_finds_nothing_wrong_with_any_services_metrics(watched):
    for service in watched.deployment.services:
        command = [tool("promtool"), "check", "metrics"]
        ran = subprocess.run(command, input=metrics_of(service), capture_output=True, text=True)
        assert (ran.returncode, ran.stdout + ran.stderr) == (0, "")


def test_every_dashboard_query_returns_numbers(watched):
    empty = [
        name
        for query, name in QUERIES.items()
        if not any(map(math.isfinite, watched.query(query).values()))
    ]
    assert not empty


def test_the_variables_offer_only_the_routers_job(watched):
    for dashboard in DASHBOARDS:
        variable = dashboard["templating"]["list"][-1]["query"].replace("$namespace", "")
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable).groups()
        assert watched.api(f"label/{label}/values", **{"match[]": series}) == ["kv"]


def test_counters_agree_with_what_the_clients_saw(watched):
    seen = watched.seen
    assert (seen["answered"], seen["invalid"]) == (54, 6)
    assert seen["cached"] and seen["transferred"]
    of_routers = {
        'requests_total{outcome="length"}': seen["answered"],
        "requests_total": 60,
        'rejections_total{reason="invalid"}': seen["invalid"],
        "time_to_first_token_seconds_count": seen["answered"],
        "request_duration_seconds_count": seen["answered"],
        "prompt_tokens_total": seen["prompt"],
        "generation_tokens_total": seen["completion"],
        "cached_tokens_total": seen["cached"],
        "transferred_tokens_total": seen["transferred"],
    }
    assert {name: watched.value(f"kvrelay_{name}") for name in of_routers} == of_routers
    assert len(watched.query("kvrelay_generation_tokens_total > 0")) == 2

    def of_workers(name, *matchers):
        relayed, direct = (", ".join([f'job="{job}"', *matchers]) for job in ("kv", "kv-workers"))
        total = watched.value(f"max by (worker) (kvrelay_{name}{{{relayed}}})")
        assert total == watched.value(f"kvrelay_{name}{{{direct}}}")
        return total

    wasted = of_workers("draft_tokens_total") - of_workers("accepted_draft_tokens_total")
    assert of_workers("rows_total", 'kind="decode"') - wasted == seen["completion"]
    assert of_workers("stage_duration_seconds_count", 'stage="decode"') == seen["answered"]


def test_a_second_router_changes_no_query_about_workers(watched, tmp_path):
    """Over a router's real series, with made-up values, since this load leaves some at zero."""
    own = Scrape(metrics_of(watched.deployment.routers[0])).samples
    of_routers = {each.name for each in own if "role" not in each.labels}
    about_workers = [q for q in QUERIES if not of_routers & {*re.findall(r"kvrelay_\w+", q)}]
    assert len(about_workers) > len(QUERIES) / 2
    series = []
    for job, router in (("one", "a"), ("two", "a"), ("two", "b")):
        for number, each in enumerate(own, 1):
            labels = each.labels | {"job": job, "instance": router}
            inside = ",".join(f'{label}="{value}"' for label, value in labels.items())
            series.append({"series": f"{each.name}{{{inside}}}", "values": f"0+{number}x10"})
    expectations = []
    for query in about_workers:
        one, two = (filled_in(query, job) for job in ("one", "two"))
        expectations.append((f"group(abs(({two}) / ({one}) - 1) < 1e-9)", "10m", {"{}": 1}))
        expectations.append((f"abs(({two}) - ({one})) > 1e-6", "10m", {}))
    expect(tmp_path, series, expectations)


def test_each_of_kedas_queries_gives_one_number(watched):
    assert [watched.query(query) for query in keda_queries("kv")] == [{(): 0}] * 3


def test_the_alerts_read_series_that_exist_and_none_is_even_pending(watched):
    selectors = set(re.findall(r"kvrelay_\w+(?:\{.*?\})?", RULES.read_text()))
    assert [each for each in selectors if not watched.query(each)] == []
    rules = [rule for group in watched.api("rules")["groups"] for rule in group["rules"]]
    assert {rule["health"] for rule in rules} == {"ok"}
    assert {rule["name"] for rule in rules if rule["state"] != "inactive"} <= ABOUT_SPEED


def test_a_frozen_worker_costs_a_scrape_only_its_own_series(watched):
    (frozen,) = watched.deployment.prefill
    frozen.send(signal.SIGSTOP)
    try:
        seen = Scrape(metrics_of(watched.deployment.routers[0]))
    finally:
        frozen.send(signal.SIGCONT)
    assert seen.one("worker_up", role="prefill") == 0
    assert seen.values("steps_total") == seen.values("steps_total", role="decode")
    assert seen.values("worker_up", role="decode") == [1, 1]
