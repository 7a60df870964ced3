"""A worker's port for Prometheus, behind a key and the same TLS as a router's ports."""

import contextlib
import io
import socket
import ssl
import threading
import time
from collections.abc import Callable
from http.client import HTTPException
from http.server import ThreadingHTTPServer
from typing import Any, NamedTuple

from prometheus_client import CollectorRegistry, MetricsHandler

from kvrelay.config.settings import SecuritySettings, handed_over
from kvrelay.rpc.connection_limits import HEADER_SECONDS, MAX_HEADER_BYTES
from kvrelay.rpc.tls import PortTls, service_tls
from kvrelay.security.bearer import KeyRing, bearer_of

_MAX_CONNECTIONS = 32
_EVICTION_SECONDS = 1


class _Scraper(NamedTuple):
    handle: socket.socket  # a second one, since TLS takes over the first
    deadline: float


class MetricsPort(ThreadingHTTPServer):
    """Answers on a thread of its own, from the moment that it is made.

    `is_ready` answers the probes, and raises TimeoutError if the worker is stuck.
    """

    request_queue_size = 128

    def __init__(
        self, host: str, port: int, registry: CollectorRegistry, is_ready: Callable[[], bool]
    ) -> None:
        settings = handed_over(SecuritySettings)
        self.registry = registry
        self.is_ready = is_ready
        self.keys = KeyRing([settings.metrics_key, settings.cluster_token])
        tls = service_tls(settings) if settings.has_public_tls else None
        # No certificate is demanded: one that a worker accepts is too much to give a scraper.
        self._tls: ssl.SSLContext | None = PortTls(tls.identity).for_http() if tls else None
        self._slots = threading.Semaphore(_MAX_CONNECTIONS)
        self._connections: dict[socket.socket, _Scraper] = {}  # the oldest first
        self._lock = threading.Lock()
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _Scrape)
        threading.Thread(target=self.serve_forever, name="metrics", daemon=True).start()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        """When full, the oldest connection goes, so that idle ones cannot keep a probe out."""
        with self._lock, contextlib.suppress(OSError):
            if len(self._connections) == _MAX_CONNECTIONS:
                next(iter(self._connections.values())).handle.shutdown(socket.SHUT_RDWR)
        if not self._slots.acquire(timeout=_EVICTION_SECONDS):
            return False
        deadline = time.monotonic() + HEADER_SECONDS  # for its one request and the reply
        with self._lock:
            self._connections[request] = _Scraper(request.dup(), deadline)
        return True

    def service_actions(self) -> None:
        """Twice a second. A socket's own timeout would start anew with each byte that drips in."""
        with self._lock:
            for connection in self._connections.values():
                if connection.deadline < time.monotonic():
                    with contextlib.suppress(OSError):
                        connection.handle.shutdown(socket.SHUT_RDWR)

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            with (
                contextlib.suppress(OSError),  # a failed handshake, or a caller that has gone
                self._tls.wrap_socket(request, server_side=True) if self._tls else request as ready,
            ):
                super().finish_request(ready, client_address)
        finally:
            with self._lock:
                self._connections.pop(request).handle.close()
            self._slots.release()


class _BoundedHeaders(io.BufferedIOBase):
    """http.server alone takes a hundred lines of 64 KiB."""

    def __init__(self, stream: io.BufferedIOBase) -> None:
        self._stream = stream
        self._bytes_left = MAX_HEADER_BYTES

    def readline(self, size: int | None = -1) -> bytes:
        line = self._stream.readline(self._bytes_left + 1)
        self._bytes_left -= len(line)
        if self._bytes_left < 0:  # http.server answers this with 431
            raise HTTPException(f"The headers are over the limit of {MAX_HEADER_BYTES} bytes")
        return line

    def close(self) -> None:
        self._stream.close()


class _Scrape(MetricsHandler):
    server: MetricsPort

    def parse_request(self) -> bool:
        self.rfile = _BoundedHeaders(self.rfile)
        return super().parse_request()

    def do_GET(self) -> None:
        keys = self.server.keys
        if self.path in ("/health", "/ready"):  # for probes that cannot speak gRPC with TLS
            self.send_response(200 if self._passes_probe() else 503)
            self.end_headers()
        elif keys and bearer_of(self.headers.get("Authorization", "")) not in keys:
            self.send_response(401)
            self.send_header("WWW-Authenticate", 'Bearer realm="kvrelay"')
            self.end_headers()
            self.wfile.write(b"Send --metrics-key or --cluster-token as a bearer token.\n")
        else:
            self.registry = self.server.registry
            super().do_GET()

    def _passes_probe(self) -> bool:
        try:
            return self.server.is_ready() or self.path == "/health"
        except TimeoutError:
            return False
