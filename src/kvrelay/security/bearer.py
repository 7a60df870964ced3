"""Secrets that travel as `Authorization: Bearer ...`, over HTTP and gRPC alike."""

import hashlib
import hmac
import re
from collections.abc import Iterable

from kvrelay.errors import SetupError

Metadata = tuple[tuple[str, str], ...]


def check_secret(name: str, secret: str) -> None:
    """The message never repeats the secret."""
    if not secret:
        raise SetupError(f"{name} is empty: give it a value, or leave it out.")
    if not re.fullmatch(r"[!-~]+", secret):
        raise SetupError(f"{name} must be printable ASCII, with no space or line break.")


def bearer_metadata(secret: str | None) -> Metadata:
    return (("authorization", f"Bearer {secret}"),) if secret else ()


def bearer_of(authorization: str) -> str:
    """The secret in the header's value, or "" if it holds none."""
    scheme, _, secret = authorization.partition(" ")
    return secret.strip() if scheme.lower() == "bearer" else ""


def fingerprint(secret: str) -> str:
    """Stands for a secret without revealing it, and is the same in every process."""
    return hashlib.sha256(b"kvrelay secret\0" + secret.encode(errors="replace")).hexdigest()


class KeyRing:
    """A set of secrets with a constant-time membership test."""

    def __init__(self, secrets: Iterable[str | None]) -> None:
        self._fingerprints = [fingerprint(secret) for secret in secrets if secret]

    def __bool__(self) -> bool:
        return bool(self._fingerprints)

    def __contains__(self, secret: str) -> bool:
        offered = fingerprint(secret)
        return sum(hmac.compare_digest(offered, known) for known in self._fingerprints) > 0
