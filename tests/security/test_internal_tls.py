"""--tls-internal-only: TLS between the services, and plain ports for everyone else."""

import dataclasses

import grpc
import httpx
import pytest
from prometheus_client import CollectorRegistry

from kvrelay.config.settings import AccessSettings, SecuritySettings
from kvrelay.errors import SetupError
from kvrelay.rpc.channels import open_channel
from kvrelay.rpc.server import GrpcServer
from kvrelay.rpc.tls import public_tls
from kvrelay.worker.metrics_port import MetricsPort
from tests.support.security import handing_over, status_of

HEALTH = "/grpc.health.v1.Health/Check"


@pytest.fixture
def internal(authority):
    files = dataclasses.asdict(authority.issue("127.0.0.1"))
    return SecuritySettings(**files, metrics_key="scraper", tls_internal_only=True)


async def test_a_worker_still_takes_calls_only_over_tls(internal):
    with handing_over(internal):
        server = GrpcServer("127.0.0.1", 0, [])
    await server.start(serving=True)
    codes = []
    try:
        for settings in (internal, SecuritySettings()):
            with handing_over(settings):
                async with open_channel(f"127.0.0.1:{server.port}") as channel:
                    codes.append(await status_of(channel, HEALTH, message=b""))
    finally:
        await server.stop()
    assert codes == [grpc.StatusCode.OK, grpc.StatusCode.UNAVAILABLE]


def test_the_routers_ports_and_the_metrics_port_stay_plain(internal):
    assert public_tls(internal, AccessSettings()) is None
    with handing_over(internal):
        port = MetricsPort("127.0.0.1", 0, CollectorRegistry(), lambda: True)
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port.server_port}", trust_env=False) as http:
            assert http.get("/ready").status_code == 200
            assert http.get("/metrics").status_code == 401
            assert http.get("/metrics", headers={"Authorization": "Bearer scraper"}).is_success
    finally:
        port.shutdown()
        port.server_close()


def test_flags_that_contradict_it_are_refused(internal):
    with pytest.raises(SetupError, match="--tls-internal-only needs --tls-cert"):
        SecuritySettings(tls_internal_only=True)
    with pytest.raises(SetupError, match="drop --tls-internal-only"):
        public_tls(internal, AccessSettings(tls_client_ca=internal.tls_ca))
