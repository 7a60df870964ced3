"""Files that tell a router where workers are, for workers that can move."""

from pathlib import Path

from kvrelay.config.settings import FleetSettings


class AddressFiles:
    """One file for each role. A worker is identified by its index in `roles`."""

    def __init__(self, folder: Path, roles: list[str]) -> None:
        self._roles = roles
        self._files = {role: folder / role for role in ("prefill", "decode")}
        self._addresses: dict[int, str] = {}
        for file in self._files.values():
            file.touch()

    def fleet(self) -> FleetSettings:
        prefill, decode = (f"file://{file}" for file in self._files.values())
        return FleetSettings(prefill, decode, wait_for_all_workers=True)

    def update(self, index: int, address: str) -> None:
        """Nothing is written until all have an address, or the router would be ready early."""
        self._addresses[index] = address
        if len(self._addresses) < len(self._roles):
            return
        for role, file in self._files.items():
            listed = (each for at, each in self._addresses.items() if self._roles[at] == role)
            draft = file.with_suffix(".new")
            draft.write_text("\n".join(listed))
            draft.replace(file)
