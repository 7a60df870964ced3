"""The Ingress forwards only what users may call. test_pods.py tries each route on a router."""

import pytest

from kvrelay.config.settings import AccessSettings, SecuritySettings
from kvrelay.errors import Unauthorized
from kvrelay_router.entrypoints.auth import Access
from tests.deploy.chart import forwards, pod_of, render
from tests.support.security import REFLECTION, every_method

INGRESS = {"enabled": True, "hosts": ["llm.example.com"]}
NGINX = "nginx.ingress.kubernetes.io/"


@pytest.fixture(scope="module")
def objects():
    return render({"ingress": INGRESS})


def test_an_rpc_is_exposed_if_a_users_key_opens_it(objects):
    access = Access("0.0.0.0", AccessSettings(["user"], "admin"), SecuritySettings())

    def is_users(method):
        try:
            access.admit_rpc(method, "user")
        except Unauthorized:
            return False
        return True

    methods, ingress = [*every_method(), REFLECTION], objects["Ingress", "kvrelay-grpc"]
    exposed = {method for method in methods if forwards(ingress, "grpc", method)}
    assert exposed == set(filter(is_users, methods))
    assert "/kvrelay.v1.Inference/Generate" in exposed
    assert "/kvrelay.v1.Admin/UpdateWeights" in set(methods) - exposed
    assert ingress["metadata"]["annotations"][f"{NGINX}backend-protocol"] == "GRPC"


def test_the_operator_can_expose_more_or_less():
    objects = render(
        {"ingress": INGRESS | {"extraPaths": ["/metrics"], "grpc": {"enabled": False}}}
    )
    assert forwards(objects["Ingress", "kvrelay"], "http", "/metrics")
    assert ("Ingress", "kvrelay-grpc") not in objects


def test_what_guards_the_routes_guards_the_rpcs_and_long_answers_pass():
    given = {f"{NGINX}whitelist-source-range": "10.0.0.0/8", f"{NGINX}backend-protocol": "HTTPS"}
    values = {"ingress": INGRESS | {"annotations": given}, "tls": {"enabled": True}}
    objects = render(values | {"router": {"flags": {"request-timeout": 7200}}})
    for name, protocol in (("kvrelay", "HTTPS"), ("kvrelay-grpc", "GRPCS")):
        annotations = objects["Ingress", name]["metadata"]["annotations"]
        assert annotations[f"{NGINX}whitelist-source-range"] == "10.0.0.0/8"
        assert annotations[f"{NGINX}backend-protocol"] == protocol
        assert annotations[f"{NGINX}proxy-read-timeout"] == "7200"


def test_the_pods_certificate_never_replaces_the_one_that_the_ingress_names():
    objects = render({"ingress": INGRESS | {"tlsSecret": "kvrelay-tls"}})
    assert ("Secret", "kvrelay-tls") not in objects
    for role in ("router", "prefill", "decode"):
        (volume,) = (x for x in pod_of(objects, role)["spec"]["volumes"] if x["name"] == "tls")
        assert "ca.crt" in objects["Secret", volume["secret"]["secretName"]]["data"]
