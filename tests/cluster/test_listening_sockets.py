"""`kvrelay serve` on a host with a second interface, which is a network namespace."""

import os
from ipaddress import ip_address
from pathlib import Path

import psutil
import pytest

from tests.support.namespaces import call_isolated, ip
from tests.support.processes import serving


def serve_and_list_sockets(model, folder, *flags):
    ip(
        "link add name wan type veth peer name switch",
        "address add 198.51.100.1/24 dev wan",
        "link set wan up",
        "link set switch up",
    )
    # As a cluster sets them, for jobs that span hosts.
    env = os.environ | {"GLOO_SOCKET_IFNAME": "wan", "NCCL_SOCKET_IFNAME": "wan"}
    with serving(Path(folder), "--model", model, *flags, env=env) as served:
        request = {"input_ids": list(range(5, 405)), "sampling_params": {"max_new_tokens": 2}}
        answer = served.http.post("/generate", json=request).json()
        children = psutil.Process(served.process.pid).children(recursive=True)
        return {
            "transferred": answer["meta_info"]["transferred_tokens"],
            "transports": [worker["transport"] for worker in served.workers()],
            "fell back": "over gRPC." in served.log_path.read_text(),
            # All of the namespace's: TCP and UDP, listening or connected.
            "addresses": sorted({each.laddr.ip for each in psutil.net_connections("inet")}),
            "unix": [each.laddr for each in psutil.net_connections("unix") if each.laddr],
            "folder modes": {
                each.laddr: Path(each.laddr).parent.stat().st_mode & 0o777
                for each in psutil.net_connections("unix")
                if each.laddr.startswith("/")
            },
            "system v": [
                mapping.path
                for child in children
                for mapping in child.memory_maps()
                if mapping.path.startswith("/SYSV")
            ],
        }


def is_loopback(address):
    return ip_address(address.removeprefix("::ffff:")).is_loopback


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param([], id="default"),
        pytest.param(["--decode-tp-size", 2], id="ranks", marks=pytest.mark.slow),
    ],
)
def test_serve_has_no_socket_off_loopback_and_pages_travel_over_nixl(small_model, tmp_path, flags):
    flags = ["--disaggregate", "always", *flags]
    seen = call_isolated(serve_and_list_sockets, small_model, tmp_path, *flags)
    assert seen["addresses"]
    assert [address for address in seen["addresses"] if not is_loopback(address)] == []
    assert (seen["transferred"], seen["transports"]) == (399, ["nixl", "nixl"])
    assert not seen["fell back"]
    # Other users can reach an abstract socket, and UCX's segments are open to the whole group.
    assert [name for name in seen["unix"] if seen["folder modes"].get(name) != 0o700] == []
    assert seen["system v"] == []
