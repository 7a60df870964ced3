"""Chooses UCX's network devices from the address that a worker listens on."""

import logging
import os
import socket
from ipaddress import IPv4Address, IPv6Address, ip_address

import psutil

from kvrelay.kv_transfer.rdma import usable_ports
from kvrelay.kv_transfer.ucx import EVERY_DEVICE, LOOPBACK, UcxNetwork

log = logging.getLogger(__name__)

Address = IPv4Address | IPv6Address

_MAX_DEVICES = 64  # UCX aborts at a longer list


def network_for(host: str, advertise_host: str | None = None) -> UcxNetwork:
    """UCX listens on loopback and at the worker's own address, and nowhere else.

    Loopback is for workers at this host's other addresses, which UCX cannot reach otherwise.
    """
    address = _resolve(host or "0.0.0.0")
    if address is None or address.is_loopback:
        return LOOPBACK  # no RDMA card either: it would offer the pool to the whole fabric
    if address.is_unspecified:
        # A name that is loopback here, or an address behind NAT, does not say how peers come in.
        advertised = _resolve(advertise_host) if advertise_host else None
        if advertised is None or advertised.is_loopback or not _interface_at(advertised):
            return EVERY_DEVICE
        address = advertised

    interface = _interface_at(address)
    if interface is None and not os.environ.get("UCX_NET_DEVICES"):
        log.warning(
            "UCX cannot listen at %s, which is not the first address of an interface, so pages "
            "travel between hosts over RDMA or gRPC. UCX_NET_DEVICES can name an interface.",
            address,
        )
    interfaces = [interface] if interface else []
    listens_on_lo_at = _first_addresses(address.version).get("lo")
    if listens_on_lo_at is None or listens_on_lo_at.is_loopback:  # lo can have public addresses
        interfaces.append("lo")
    devices = [*interfaces, *usable_ports()][:_MAX_DEVICES]
    if not devices:
        return LOOPBACK
    return UcxNetwork(",".join(devices), prefers_ipv6=address.version == 6)


def _resolve(host: str) -> Address | None:
    """Of a name's addresses, an IPv4 one if there is one, as `bind_port` takes."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return None
    addresses = (ip_address(socket_address[0]) for *_, socket_address in found)
    address = min(addresses, key=lambda each: each.version)
    if isinstance(address, IPv6Address) and address.ipv4_mapped:
        return address.ipv4_mapped
    return address


def _interface_at(address: Address) -> str | None:
    """The interface for which UCX would listen at exactly this address."""
    first = _first_addresses(address.version)
    return next((interface for interface in first if first[interface] == address), None)


def _first_addresses(version: int) -> dict[str, Address]:
    """UCX cannot be given an address. It takes an interface's first that is not link-local."""
    family = socket.AF_INET if version == 4 else socket.AF_INET6
    first: dict[str, Address] = {}
    for interface, entries in psutil.net_if_addrs().items():
        addresses = (ip_address(entry.address) for entry in entries if entry.family == family)
        routable = [address for address in addresses if not address.is_link_local]
        if routable and ":" not in interface:  # eth0:1 is a label, which UCX does not know
            first[interface] = routable[0]
    return first
