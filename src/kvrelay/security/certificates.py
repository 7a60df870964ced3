"""Reads and checks PEM files, so that a mistake is reported at start-up, in one line."""

import codecs
import contextlib
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kvrelay.errors import SetupError

_HANDSHAKE_ROUNDS = 4
_HOST_KINDS = ("DNS", "IP Address")


@dataclass(frozen=True)
class Identity:
    """A certificate, and the private key that proves it."""

    cert_path: str
    key_path: str
    chain: bytes
    key: bytes = field(repr=False)

    def context(self, protocol: Any) -> ssl.SSLContext:
        context = ssl.SSLContext(protocol)
        # With no password at all, OpenSSL would ask for one on the terminal.
        context.load_cert_chain(self.cert_path, self.key_path, password="")
        return context


def read_certificates(flag: str, path: str) -> bytes:
    pem = _read(flag, path)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
    except ssl.SSLError:
        raise SetupError(f"{flag} {path} holds no certificate in PEM format.") from None
    return pem


def read_identity(cert: str, key: str, flags: tuple[str, str]) -> Identity:
    """`flags` are what the user calls the two files."""
    cert_flag, key_flag = flags
    identity = Identity(cert, key, read_certificates(cert_flag, cert), _read(key_flag, key))
    try:
        identity.context(ssl.PROTOCOL_TLS_SERVER)
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise SetupError(f"{key_flag} {key} is not the key of {cert_flag} {cert}.") from None
        if error.reason and error.reason.endswith(("TOO_SMALL", "TOO_WEAK")):
            raise SetupError(f"{cert_flag} {cert} is too weak ({error.reason}).") from None
        raise SetupError(f"{key_flag} {key} holds no unencrypted key in PEM format.") from None
    return identity


def verified_names(identity: Identity, trusted: bytes, mutual: bool) -> list[str]:
    """The hosts that a certificate names, from a handshake of its holder with itself.

    Raises `ssl.SSLError` if a peer that trusts `trusted` would refuse it.
    """
    client, server = map(identity.context, (ssl.PROTOCOL_TLS_CLIENT, ssl.PROTOCOL_TLS_SERVER))
    client.check_hostname = False
    for context in (client, server) if mutual else (client,):
        demand_certificate(context, trusted)
    there, back = ssl.MemoryBIO(), ssl.MemoryBIO()
    caller = client.wrap_bio(back, there)
    for end in (caller, server.wrap_bio(there, back, server_side=True)) * _HANDSHAKE_ROUNDS:
        with contextlib.suppress(ssl.SSLWantReadError):
            end.do_handshake()
    about: Any = caller.getpeercert()
    names = [name for kind, name in about.get("subjectAltName", ()) if kind in _HOST_KINDS]
    return names or [name for part in about["subject"] for key, name in part if key == "commonName"]


def demand_certificate(context: ssl.SSLContext, trusted: bytes) -> None:
    context.verify_mode = ssl.CERT_REQUIRED
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # as gRPC: trust need not be in a root
    context.load_verify_locations(cadata=trusted.decode("ascii", errors="ignore"))


def _read(flag: str, path: str) -> bytes:
    try:
        # OpenSSL skips a byte-order mark, but gRPC does not. A joined bundle may hold several.
        return Path(path).read_bytes().replace(codecs.BOM_UTF8, b"")
    except OSError as error:
        raise SetupError(f"Cannot read {flag} {path}: {error.strerror}.") from None
