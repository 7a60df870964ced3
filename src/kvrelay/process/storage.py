"""A disk that is full or cannot be written is reported in one line, with no traceback."""

import contextlib
import errno
from collections.abc import Iterator

from kvrelay.errors import SetupError

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)


class StorageError(SetupError):
    """Nothing falls back to a slower path: another worker may have space, and then differ."""


@contextlib.contextmanager
def reporting_disk_errors() -> Iterator[None]:
    """Libraries write too: Triton and FlashInfer under HOME, and torch under TMPDIR."""
    try:
        yield
    except OSError as error:
        # tempfile tries to write in each folder that it knows, and reports only this.
        has_no_temp = "No usable temporary directory" in str(error)
        if not (has_no_temp or error.errno in _DISK_ERRORS):
            raise
        raise StorageError(
            f"A file could not be written ({error}): make room, or point HOME and TMPDIR at "
            "writable folders."
        ) from error
