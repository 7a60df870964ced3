"""RDMA ports, and --require-rdma. Tested only against a mock of sysfs, never on a real card."""

import logging
import os
from dataclasses import replace
from pathlib import Path

from kvrelay.config.settings import TransferSettings
from kvrelay.errors import SetupError

log = logging.getLogger(__name__)

_DEVICES = Path("/sys/class/infiniband")
_DEVICE_FILES = Path("/dev/infiniband")

# Not UCX's shared-memory queues. NIXL never uses them, since they cannot report a dead peer, but
# they need room in /dev/shm and can be written by the user's whole group. Cross-memory attach and
# CUDA IPC are other transports.
DEFAULT_TRANSPORTS = "^mm"
# UCX's transports that have a one-sided READ, and the other names that UCX_TLS has for each.
_READING_TRANSPORTS = {
    "rc_verbs": {"ib", "rc", "rc_v"},
    "rc_mlx5": {"ib", "rc", "rc_x"},
    "dc_mlx5": {"ib", "dc", "dc_x"},
    "srd": {"ib"},
}


def enforce_rdma(transfer: TransferSettings) -> TransferSettings:
    """The settings to run with. Raises `SetupError` if RDMA is required and cannot be used.

    It takes TCP away from UCX through the environment, so call it before any rank starts.
    """
    if not transfer.require_rdma:
        return transfer
    if transfer.transport == "grpc":
        raise SetupError("--require-rdma needs NIXL: drop --transport grpc.")
    ports = ",".join(_allowed_ports(_required_ports(), os.environ.get("UCX_NET_DEVICES") or "all"))
    transports = _without_tcp(os.environ.get("UCX_TLS") or DEFAULT_TRANSPORTS)
    os.environ.update(UCX_NET_DEVICES=ports, UCX_TLS=transports)
    log.info(
        "Pages leave this host only over RDMA: UCX_NET_DEVICES=%s UCX_TLS=%s", ports, transports
    )
    return replace(transfer, transport="nixl")


def usable_ports() -> list[str]:
    """The active ports that this process may open, as UCX names them: `mlx5_0:1`."""
    active = (port for port, state in _port_states().items() if state == "ACTIVE")
    # A container sees all the host's cards in sysfs, but can open only those that it was given.
    return [port for port in active if _can_open(port.rpartition(":")[0])]


def _port_states() -> dict[str, str]:
    return {
        f"{path.parents[2].name}:{path.parent.name}": path.read_text().split()[-1]  # "4: ACTIVE"
        for path in sorted(_DEVICES.glob("*/ports/*/state"))
    }


def _required_ports() -> list[str]:
    states = _port_states()
    if not states:
        raise _refusal(f"there is no RDMA device in {_DEVICES}")
    active = [port for port, state in states.items() if state == "ACTIVE"]
    if not active:
        found = ", ".join(f"{port} is {state}" for port, state in states.items())
        raise _refusal(f"no RDMA port is active ({found})")
    usable = usable_ports()
    if not usable:
        raise _refusal(f"this process may not open {', '.join(active)} in {_DEVICE_FILES}")
    return usable


def _can_open(device: str) -> bool:
    verbs = _DEVICES.with_name("infiniband_verbs").glob("uverbs*/ibdev")
    files = (
        _DEVICE_FILES / each.parent.name for each in verbs if each.read_text().strip() == device
    )
    return any(os.access(file, os.R_OK | os.W_OK) for file in files)


def _allowed_ports(active: list[str], setting: str) -> list[str]:
    allowed = [port for port in active if allows(setting, {port, port.rpartition(":")[0]})]
    if not allowed:
        raise _refusal(
            f"UCX_NET_DEVICES={setting} leaves out every active port ({', '.join(active)})"
        )
    return allowed


def _without_tcp(setting: str) -> str:
    if not any(allows(setting, {name, *others}) for name, others in _READING_TRANSPORTS.items()):
        raise _refusal(f"UCX_TLS={setting} leaves out rc, dc and srd")
    listed = [name for name in setting.removeprefix("^").split(",") if name not in ("tcp", "all")]
    is_exclusion = setting == "all" or setting.startswith("^")
    return "^" + ",".join([*listed, "tcp"]) if is_exclusion else ",".join(listed)


def allows(setting: str, names: set[str]) -> bool:
    """UCX's lists are `all`, `a,b` or `^a,b`."""
    is_listed = not names.isdisjoint(setting.removeprefix("^").split(","))
    return setting == "all" or is_listed != setting.startswith("^")


def _refusal(reason: str) -> SetupError:
    return SetupError(f"--require-rdma is set, but {reason}.")
