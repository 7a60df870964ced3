"""Where UCX, which moves NIXL's bytes, may listen. Its ports ask for no token."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass

from kvrelay.kv_transfer.rdma import DEFAULT_TRANSPORTS, allows

# A read from a cut-off peer ends, and with it a quarantine, when its connection does. Linux would
# go on resending for a quarter of an hour.
_TCP_GIVES_UP_AFTER = "30s"


@dataclass(frozen=True)
class UcxNetwork:
    """`devices` is in UCX's own syntax, and names both TCP interfaces and RDMA ports."""

    devices: str
    prefers_ipv6: bool = False

    def variables(self) -> dict[str, str]:
        if self.devices == "all":
            return {}
        return {
            "UCX_NET_DEVICES": self.devices,
            "UCX_TCP_AF_PRIO": "inet6,inet" if self.prefers_ipv6 else "inet,inet6",
            "UCX_TCP_BRIDGE_ENABLE": "y",  # or it skips a bridge even when that is named
        }


LOOPBACK = UcxNetwork("lo")
EVERY_DEVICE = UcxNetwork("all")


@contextlib.contextmanager
def ucx_environment(network: UcxNetwork, on_gpu: bool) -> Iterator[None]:
    """For a UCX context made inside the block. The operator's own variables win.

    NIXL's parameters cannot carry these: it splits them at commas, and takes devices for cards.
    """
    defaults = {"UCX_TLS": DEFAULT_TRANSPORTS, "UCX_TCP_USER_TIMEOUT": _TCP_GIVES_UP_AFTER}
    # An operator who rules TCP out has asked for the RDMA cards, and UCX then opens no port.
    has_tcp = allows(os.environ.get("UCX_TLS") or "all", {"tcp"})
    if has_tcp and not os.environ.get("UCX_NET_DEVICES"):
        defaults |= network.variables()
        if on_gpu and network == LOOPBACK:
            # Without NVLink, UCX prefers any network to CUDA IPC, and here only TCP is left.
            defaults["UCX_CUDA_IPC_ENABLE_GET_ZCOPY"] = "on"
    added = {name: value for name, value in defaults.items() if not os.environ.get(name)}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]
