"""The limits on callers' connections that all ports share."""

import logging
import math
import resource
import time

log = logging.getLogger(__name__)

MAX_HEADER_BYTES = 32 * 2**10  # HTTP's request line and headers, or gRPC's metadata
HEADER_SECONDS = 30.0  # from a new connection to the end of its TLS handshake and first headers
# Longer than clients and load balancers keep an idle connection, so it never closes under them.
IDLE_SECONDS = 120.0
# A connection that has been silent for less may be about to send its request.
EVICTION_GRACE_SECONDS = 0.25
MAX_CONNECTIONS = 20_000  # on one port: more than the requests that a router takes at once

# Of the process's descriptors. The rest is for its channels to workers, its files and its pipes.
HTTP_SHARE = 0.5
GRPC_SHARE = 0.25

_WARNING_SECONDS = 60.0


class ConnectionLimit:
    """How many connections one port may hold."""

    def __init__(self, port_name: str, share: float) -> None:
        self._port_name = port_name
        self._descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self.connections = min(int(self._descriptors * share), MAX_CONNECTIONS)
        self._warned_at = -math.inf

    def warn(self, consequence: str) -> None:
        """Logs that the limit is reached, at most once a minute."""
        if time.monotonic() - self._warned_at < _WARNING_SECONDS:
            return
        self._warned_at = time.monotonic()
        advice = f" Raise the limit of {self._descriptors} open files (ulimit -Hn)."
        log.warning(
            "The %s port is near its limit of %d connections: %s.%s",
            self._port_name,
            self.connections,
            consequence,
            advice if self.connections < MAX_CONNECTIONS else "",
        )
