"""The seam between leases, which decide what to read, and transports, which move the bytes."""

from typing import Protocol


class PullFailed(Exception):
    """The pages did not arrive, or cannot be trusted. That is a cache miss and nothing worse."""


class PoolReader(Protocol):
    """Reads one peer's pool into ours."""

    transport: str

    async def read(self, ticket: str, remote: list[int], local: list[int]) -> None:
        """Returns, or raises `PullFailed`, only once no more bytes can land. Never cancel it."""

    def close(self) -> None:
        """Forget the peer. No read is under way."""
