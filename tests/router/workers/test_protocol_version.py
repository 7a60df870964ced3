"""Routers and workers of different releases refuse each other, and say why."""

import grpc
import pytest

from kvrelay.rpc.channels import open_channel
from kvrelay.rpc.protocol import PROTOCOL_VERSION
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.v1.worker_pb2_grpc import WorkerStub
from kvrelay.worker import control
from kvrelay_router.workers import client
from tests.support.fleets import client_of, site_of
from tests.support.routing import until


async def test_a_router_refuses_a_worker_that_sends_no_version_until_it_is_replaced(
    tiny_model, monkeypatch, caplog
):
    monkeypatch.setattr(client, "_OTHER_VERSION_RETRY_SECONDS", 0.02)
    async with site_of(tiny_model, "decode", "decode") as site:
        (new, old), watches = site.workers, []

        async def report_as_0_1_0(watch_id, send):
            watches.append(watch_id)
            await send(pb.WatchResponse(description=old.description))

        old.status.report = report_as_0_1_0
        router = await site.router()  # it waits for all workers, except those of another version
        await until(lambda: len(watches) > 2)
        info = await client_of(router, old).info()
        assert info.state == "down" and info.reason.startswith("refused")
        assert f"worker has 0 (kvrelay 0.1.0) and the router has {PROTOCOL_VERSION}" in info.reason
        assert caplog.text.count(info.reason) == 1
        assert (await router.generate([1, 2, 3])).route.decode_worker == new.description.id

        replacement = await site.restart(old)
        await until(lambda: client_of(router, replacement).state == "ready")


async def test_a_worker_refuses_routers_of_other_versions(tiny_model, monkeypatch, caplog):
    async with site_of(tiny_model, "decode") as site:
        (worker,) = site.workers
        async with open_channel(worker.address) as channel:
            for _ in range(2):
                with pytest.raises(grpc.aio.AioRpcError, match=r"router has 0 \(kvrelay 0.1.0\)"):
                    await WorkerStub(channel).Watch(pb.WatchRequest()).read()
        assert caplog.text.count("Refusing a router") == 1 and not worker.status.is_watched

        router = await site.router()
        monkeypatch.setattr(control, "PROTOCOL_VERSION", PROTOCOL_VERSION + 1)
        later = client_of(router, await site.restart(worker))
        await until(lambda: f"the worker has {PROTOCOL_VERSION + 1}" in later.reason)
        assert later.state == "down" and later.reason.startswith("refused")
        assert not router.fleet.can_generate


def test_what_carries_the_version_never_moves():
    """Or the next release could not tell this one why it is refused."""
    messages = pb.WatchRequest, pb.WatchResponse, pb.LeaseOpen
    assert [x.DESCRIPTOR.fields_by_name["protocol_version"].number for x in messages] == [2, 8, 5]
    assert pb.LeaseRequest.DESCRIPTOR.fields_by_name["open"].number == 1
    services = pb.DESCRIPTOR.services_by_name
    assert services["Worker"].methods_by_name["Watch"].full_name == "kvrelay.v1.Worker.Watch"
    assert "Lease" in services["KvTransfer"].methods_by_name
