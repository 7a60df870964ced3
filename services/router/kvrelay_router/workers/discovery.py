"""Where workers are: at listed addresses, or wherever a DNS name or a file says now."""

import asyncio
import functools
import logging
import re
import socket
from collections.abc import Awaitable, Callable
from pathlib import Path

from kvrelay.core.addresses import join_address
from kvrelay.errors import SetupError

log = logging.getLogger(__name__)

Resolver = Callable[[str], Awaitable[list[str]]]  # a name's hosts, or `OSError`

_DNS = "dns:///"
_FILE = "file://"
_LOOKUP_SECONDS = 5.0


async def system_resolver(name: str) -> list[str]:
    try:
        found = await asyncio.get_running_loop().getaddrinfo(name, None, type=socket.SOCK_STREAM)
    except socket.gaierror as error:
        if error.errno in (socket.EAI_NONAME, socket.EAI_NODATA):  # a Service with no pod yet
            return []
        raise
    return [str(address[0]) for *_, address in found]


class Discovery:
    """The targets of one flag."""

    def __init__(self, text: str, flag: str, resolver: Resolver) -> None:
        self._listed: list[str] = []
        self._lookups: dict[str, Callable[[], Awaitable[list[str]]]] = {}
        self._found: dict[str, list[str]] = {}
        self._failing: set[str] = set()
        for target in text.replace(",", " ").split():
            if target.startswith(f"{_FILE}/"):
                path = Path(target.removeprefix(_FILE))
                self._lookups[target] = functools.partial(asyncio.to_thread, _addresses_in, path)
            elif not (parts := _host_and_port(target.removeprefix(_DNS))):
                raise SetupError(
                    f"{target!r} in {flag} is not an address: write it as host:port, as "
                    f"{_DNS}name:port or as {_FILE}/path."
                )
            elif target.startswith(_DNS):
                self._lookups[target] = functools.partial(_addresses_of, resolver, *parts)
            else:
                self._listed.append(target)

    @property
    def can_change(self) -> bool:
        return bool(self._lookups)

    def addresses(self) -> list[str]:
        found = (address for addresses in self._found.values() for address in addresses)
        return list(dict.fromkeys([*self._listed, *found]))

    async def refresh(self) -> None:
        """A lookup that fails keeps its last result."""
        for target, look_up in self._lookups.items():
            try:
                self._found[target] = await asyncio.wait_for(look_up(), _LOOKUP_SECONDS)
            except (OSError, ValueError) as error:
                if target not in self._failing:
                    log.warning("%s cannot be resolved: %r", target, error)
                self._failing.add(target)
            else:
                self._failing.discard(target)


def _host_and_port(address: str) -> tuple[str, int] | None:
    match = re.fullmatch(r"([\w.-]+|\[[\w:.%]+\]):([0-9]{1,5})", address)
    return (match[1].strip("[]"), int(match[2])) if match and 0 < int(match[2]) < 65536 else None


async def _addresses_of(resolver: Resolver, name: str, port: int) -> list[str]:
    return sorted(join_address(host, port) for host in await resolver(name))


def _addresses_in(path: Path) -> list[str]:
    addresses = path.read_text(encoding="utf-8-sig").replace(",", " ").split()
    for address in addresses:
        if not _host_and_port(address):
            raise ValueError(f"{address!r} is not host:port")
    return addresses
