"""Reads files that callers name on the router's own disk, from the folders opened to them."""

import os
import stat
from collections.abc import Iterable
from pathlib import Path

from kvrelay.errors import SetupError
from kvrelay_router.core.field_checks import invalid


class AllowedFolders:
    def __init__(self, folders: Iterable[str]) -> None:
        self._folders = []
        for folder in folders:
            path = Path(folder).expanduser()
            if not (folder and path.is_dir()):
                raise SetupError(f"--allowed-media-folders: {folder!r} is not a folder.")
            self._folders.append(path.resolve())

    def read(self, path: str, field: str, max_bytes: int) -> bytes:
        """A refusal does not tell whether a file outside them exists."""
        try:
            real = self._checked(path, field)
            # A pipe would otherwise block the open.
            descriptor = os.open(real, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
            try:
                # Again, since a link may have replaced a folder on the way meanwhile.
                self._checked(f"/proc/self/fd/{descriptor}", field)
                status = os.fstat(descriptor)
                if not stat.S_ISREG(status.st_mode):
                    raise invalid(field, "is not a regular file")
                return os.read(descriptor, min(status.st_size, max_bytes))
            finally:
                os.close(descriptor)
        except (OSError, ValueError):
            raise invalid(field, "names a file that is missing or cannot be read") from None

    def _checked(self, path: str, field: str) -> Path:
        real = Path(os.path.realpath(path)) if self._folders else None
        if real is None or not any(map(real.is_relative_to, self._folders)):
            raise invalid(
                field,
                "names a local file that the server may not read: send the file itself, or serve "
                "with --allowed-media-folders",
            )
        return real
