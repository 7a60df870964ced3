"""The rendered pods, as local processes, form a cluster. So the chart cannot drift from the CLI."""

import contextlib
import json
import ssl
import subprocess

import httpx
import pytest

from tests.deploy.chart import forwards, render
from tests.deploy.kubelet import pods_of, secret_of, selects
from tests.support.processes import wait_for
from tests.support.tiny_models import random_tokens

NAME = 'a "model": $(KVRELAY_CLUSTER_TOKEN) $$ {{ .Values }} #\\'
SHAPES = {
    "defaults": {},
    "plain": {"tls": {"betweenPods": False}, "decode": {"replicas": 1}},
    "tls": {
        "tls": {"enabled": True},
        "auth": {"apiKeys": ["first", "$(second)"]},
        "prefill": {"tensorParallel": 2},
        "decode": {"replicas": 1},
    },
}


def values_for(model):
    return {
        "model": {"name": "/model", "flags": {"load-format": "dummy"}},
        "pods": {
            "volumes": [{"name": "model", "hostPath": {"path": str(model)}}],
            "volumeMounts": [{"name": "model", "mountPath": "/model"}],
        },
        "router": {
            "replicas": 1,
            "preStopSeconds": 0,
            "flags": {"disaggregate": "always", "served-model-name": NAME},
        },
        "workers": {"flags": {"max-total-tokens": 4096}},
        "ingress": {"enabled": True, "hosts": ["llm.example.com"]},
        "monitoring": {"serviceMonitor": {"enabled": True}, "podMonitor": {"enabled": True}},
    }


class Release:
    def __init__(self, objects, pods):
        self.objects, self.pods = objects, pods
        self.workers = pods["prefill"] + pods["decode"]
        (self.router,) = pods["router"]

    def key(self, key):
        return secret_of(self.objects, {"name": "kvrelay-keys", "key": key})

    def call(self, path, body=None):
        return self.send("POST" if body else "GET", path, body).raise_for_status().json()

    def send(self, method, path, body=None):
        """With a user's key."""
        scheme = self.router.container["readinessProbe"]["httpGet"]["scheme"]
        return httpx.request(
            method,
            f"{scheme}://kvrelay.llm.svc:30000{path}",
            json=body,
            headers={"Authorization": f"Bearer {self.key('api-keys').split()[-1]}"},
            verify=self.trusting({"name": "kvrelay-tls", "key": "ca.crt"}),
            timeout=120,
        )

    def trusting(self, reference):
        if ("Secret", reference.get("name")) not in self.objects:
            return False
        return ssl.create_default_context(cadata=secret_of(self.objects, reference))

    def helm_test(self):
        (pod,) = self.pods["test"]
        return subprocess.run(pod.command, env=pod.env, capture_output=True, text=True, timeout=200)


@pytest.fixture(scope="module", params=SHAPES)
def release(request, made_up_model, tmp_path_factory):
    objects = render(values_for(made_up_model) | SHAPES[request.param])
    with (
        pods_of(objects, tmp_path_factory.mktemp("pods")) as pods,
        contextlib.ExitStack() as stack,
    ):
        release = Release(objects, pods)
        release.router.start(stack)
        wait_for(lambda: release.router.passes("startupProbe"))
        assert not release.router.passes("readinessProbe")
        assert "No prefill worker is ready" in release.helm_test().stderr
        for pod in release.workers:
            pod.start(stack)
        for pod in release.workers:
            wait_for(lambda pod=pod: pod.passes("startupProbe"), seconds=180)

        def ready():
            return [
                each for each in release.call("/workers")["workers"] if each["state"] == "ready"
            ]

        wait_for(lambda: len(ready()) == len(release.workers))
        yield release


def test_a_request_goes_through_prefill_and_decode(release):
    body = {"input_ids": random_tokens(100, 0), "sampling_params": {"max_new_tokens": 4}}
    body["sampling_params"]["ignore_eos"] = True
    answer = release.call("/generate", body)
    assert (len(answer["output_ids"]), answer["meta_info"]["transferred_tokens"]) == (4, 99)
    workers = release.call("/workers")["workers"]
    expected = {(f"{pod.address}:{pod.port('grpc')}", "nixl") for pod in release.workers}
    assert {(worker["address"], worker["transport"]) for worker in workers} == expected


def test_the_ingress_exposes_a_route_if_a_users_key_opens_it(release):
    routes = release.call("/openapi.json")["paths"]
    assert {"/flush_cache", "/v1/chat/completions"} < routes.keys()
    for template, methods in routes.items():
        path = template.replace("{", "").replace("}", "")
        statuses = {release.send(method, path).status_code for method in methods}
        is_users = 401 not in statuses and path != "/metrics"
        assert forwards(release.objects["Ingress", "kvrelay"], "http", path) == is_users, path


def test_every_probe_passes(release):
    for pod in (release.router, *release.workers):
        wait_for(lambda pod=pod: pod.passes("readinessProbe") and pod.passes("livenessProbe"))


def test_the_helm_test_passes(release):
    result = release.helm_test()
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout.partition("Generated:")[2])["output_ids"]


def test_a_hostile_string_reaches_the_service_as_it_was_written(release):
    assert release.call("/v1/models")["data"][0]["id"] == NAME


@pytest.fixture(scope="module")
def gauges_to_scale_on():
    scaled = {"autoscaling": {"enabled": True}}
    autoscaler = {"kind": "hpa", "scrapedElsewhere": True}
    objects = render({"prefill": scaled, "decode": scaled, "autoscaler": autoscaler})
    scalers = [objects["HorizontalPodAutoscaler", f"kvrelay-{x}"] for x in ("prefill", "decode")]
    return [each["spec"]["metrics"][0]["pods"]["metric"]["name"] for each in scalers]


def test_the_monitors_scrape_from_every_pod_what_the_autoscalers_need(release, gauges_to_scale_on):
    routers = release.objects["ServiceMonitor", "kvrelay"]["spec"]
    workers = release.objects["PodMonitor", "kvrelay-workers"]["spec"]
    services = [each for (kind, _), each in release.objects.items() if kind == "Service"]
    scraped = [
        x["metadata"] for x in services if selects(routers["selector"], x["metadata"]["labels"])
    ]
    assert [each["name"] for each in scraped] == ["kvrelay"]
    targets = [(release.router, routers["endpoints"][0])] + [
        (pod, workers["podMetricsEndpoints"][0])
        for pod in (release.router, *release.workers)
        if selects(workers["selector"], pod.labels)
    ]
    assert len(targets) == 1 + len(release.workers)
    for pod, endpoint in targets:
        tls = endpoint.get("tlsConfig", {"ca": {"secret": {}}})
        key = secret_of(release.objects, endpoint["authorization"]["credentials"])
        url = f"{endpoint['scheme']}://{pod.address}:{pod.port(endpoint['port'])}/metrics"
        named = {"sni_hostname": tls.get("serverName")}
        with httpx.Client(verify=release.trusting(tls["ca"]["secret"]), timeout=30) as http:
            assert http.get(url, extensions=named).status_code == 401
            page = http.get(url, headers={"Authorization": f"Bearer {key}"}, extensions=named)
        for gauge in gauges_to_scale_on:
            assert f"# TYPE {gauge} gauge" in page.raise_for_status().text


def test_kernels_are_cached_on_the_volume_and_pods_stop_cleanly(release):
    for pod in release.workers:
        assert list((pod.log_path.parent / "cache").glob(".cache/kvrelay/*.so"))
    assert release.router.terminate() == 0
    for pod in release.workers:
        wait_for(lambda pod=pod: pod.passes("livenessProbe") and not pod.passes("readinessProbe"))
    assert {pod.terminate() for pod in release.workers} == {0}
