"""The workers that this router knows."""

import asyncio
import re

from kvrelay.errors import SetupError
from kvrelay.settings import FleetSettings
from kvrelay_router.worker_link import Role, WorkerLink


class Fleet:
    def __init__(self, settings: FleetSettings) -> None:
        listed: dict[Role, list[str]] = {
            "prefill": _addresses(settings.prefill_workers, "--prefill-workers"),
            "decode": _addresses(settings.decode_workers, "--decode-workers"),
        }
        if not listed["decode"]:
            raise SetupError("The router needs a decode worker: pass --decode-workers host:port.")
        self.links = [
            WorkerLink(role, address, self._note_change)
            for role, addresses in listed.items()
            for address in addresses
        ]
        self._awaits_all = settings.wait_for_all_workers
        self._changed = asyncio.Event()

    @property
    def can_generate(self) -> bool:
        return not self._awaits_all and bool(self.ready("decode"))

    def ready(self, role: Role) -> list[WorkerLink]:
        return [link for link in self.links if link.role == role and link.state == "ready"]

    async def next_change(self) -> None:
        await self._changed.wait()

    async def follow(self) -> None:
        """Until cancelled."""
        async with asyncio.TaskGroup() as group:
            for link in self.links:
                group.create_task(link.follow())

    def _note_change(self) -> None:
        if all(link.state == "ready" for link in self.links):
            self._awaits_all = False
        self._changed.set()
        self._changed = asyncio.Event()


def _addresses(text: str, flag: str) -> list[str]:
    addresses = list(dict.fromkeys(text.replace(",", " ").split()))
    for address in addresses:
        if not re.fullmatch(r"([\w.-]+|\[[\w:.%]+\]):\d{1,5}", address):
            raise SetupError(f"{address!r} in {flag} is not an address: write it as host:port.")
    return addresses
