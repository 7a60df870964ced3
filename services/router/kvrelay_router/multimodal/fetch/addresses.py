"""Which addresses the router may fetch from."""

import re
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

from kvrelay.errors import SetupError

Address = IPv4Address | IPv6Address

_GLOBAL_UNICAST = IPv6Network("2000::/3")
_NAT64 = IPv6Network("64:ff9b::/96")
# `is_global` passes these, in some or all versions of Python.
_NOT_PUBLIC = [
    ip_network(network)
    for network in (
        "168.63.129.16/32",  # Azure's host agent
        "192.0.0.0/24",  # protocol assignments
        "192.88.99.0/24",  # 6to4 relays
        "2001::/23",  # protocol assignments, Teredo among them
        "2002::/16",  # 6to4
        "3fff::/20",  # documentation
    )
]
_HOST_NAME = re.compile(r"(\*\.)?([a-z0-9_-]+\.)*[a-z_][a-z0-9_-]*")


def is_public(address: Address) -> bool:
    address = _destination(address)
    if address.version == 6 and address not in _GLOBAL_UNICAST:
        return False
    is_special = any(address in network for network in _NOT_PUBLIC)
    return address.is_global and not address.is_multicast and not is_special


def _destination(address: Address) -> Address:
    """The IPv4 address that an IPv6 one stands for, if it does."""
    if isinstance(address, IPv4Address):
        return address
    if address in _NAT64:
        return IPv4Address(address.packed[-4:])
    return address.ipv4_mapped or address


class AllowedHosts:
    """Every public address, and what --allowed-media-hosts adds."""

    def __init__(self, entries: Iterable[str]) -> None:
        self._names: list[str] = []
        self._networks: list[IPv4Network | IPv6Network] = []
        for entry in (each.strip().lower() for listed in entries for each in listed.split(",")):
            try:
                self._networks.append(ip_network(entry, strict=False))
            except ValueError:
                if not _HOST_NAME.fullmatch(entry):
                    raise SetupError(
                        f"--allowed-media-hosts takes names, addresses and networks, such as "
                        f"files.corp, *.corp or 10.1.0.0/16, with no scheme or port: not {entry!r}."
                    ) from None
                self._names.append(entry)

    def allows(self, host: str, peer: str) -> bool:
        """`host` is the URL's, and `peer` the address that is about to be connected to."""
        host = host.lower().removesuffix(".")
        # An IPv6 address is no name, though its zone may end as one: [::1%a.corp].
        for name in self._names if _HOST_NAME.fullmatch(host) else ():
            if host.endswith(name[1:]) if name.startswith("*") else host == name:
                return True
        try:
            address = ip_address(peer)
        except ValueError:  # such as 0x7f.1, which a socket would accept
            return False
        listed = any(
            each in network
            for network in self._networks
            for each in (address, _destination(address))
        )
        return listed or is_public(address)
