"""A temporary folder that is removed even if its process is killed."""

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from kvrelay.process.storage import reporting_disk_errors

# `read` returns when the folder's owner has ended, and with it the pipe. The second try is for
# files that the owner's children wrote as they died.
_REMOVER = """
trap '' HUP INT TERM
exec 3<&0
{ read -r _ <&3; rm -rf -- "$1" || { sleep 2; rm -rf -- "$1"; }; } &
"""


@contextlib.contextmanager
def scratch_folder(parent: str | None = None) -> Iterator[Path]:
    """Only this user can enter it."""
    reader, writer = os.pipe()
    with open(reader, "rb") as watched, open(writer, "wb"), _new_folder(parent) as folder:
        subprocess.run(
            ["/bin/sh", "-c", _REMOVER, "kvrelay-cleanup", folder],
            stdin=watched,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={"PATH": os.defpath},
            process_group=0,
        )
        yield Path(folder)


def _new_folder(parent: str | None) -> tempfile.TemporaryDirectory[str]:
    with reporting_disk_errors():
        return tempfile.TemporaryDirectory(
            prefix="kvrelay-", dir=parent, ignore_cleanup_errors=True
        )
