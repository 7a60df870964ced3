"""A batch's output. It is also the only record of progress, so the two cannot disagree."""

import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import orjson

from kvrelay.client.batch_job.input_file import ID_PREFIX
from kvrelay.errors import SetupError

_LINE_START = b'{"id":"' + ID_PREFIX.encode()
_MAX_LINE_BYTES = 256 << 20
_SYNC_SECONDS = 1.0  # a power cut costs this much work; a killed process costs none


@dataclass(frozen=True)
class Result:
    """A line of OpenAI's batch output."""

    id: str
    custom_id: str | int | None
    response: dict[str, Any] | None = None
    error: dict[str, str] | None = None


class OutputFile:
    """Appends results to those of earlier runs. Open it with `open_output`."""

    def __init__(self, path: Path, stack: ExitStack) -> None:
        self.path = path
        self.done: set[str] = set()
        self.failed = 0
        self._stack = stack
        self._file: IO[bytes] = stack.enter_context(path.open("a+b"))
        self._synced_at = time.monotonic()
        self._lock(self._file)

    def resume(self, ids: Collection[str], retry_failed: bool) -> None:
        """Changes nothing unless every line is a result of this input, whose lines have `ids`."""
        end, ends_line, drops = 0, True, False
        for number, (line, result) in enumerate(self._results(), 1):
            end, ends_line = end + len(line), line.endswith(b"\n")
            if result is None:
                continue
            has_failed = result.get("error") is not None
            if has_failed and retry_failed:
                drops = True
            elif result["id"] in ids:
                self.done.add(result["id"])
                self.failed += has_failed
            else:
                advice = "Pass --retry-failed to drop old errors, or give" if has_failed else "Give"
                raise SetupError(
                    f"Line {number} of {self.path} is the result of a line that the input does "
                    f"not have, or that has changed. {advice} -o a new file."
                )
        self._file.truncate(end)
        if not ends_line:
            self._file.write(b"\n")
        self._file.flush()
        if drops:
            self._drop_failed()

    def write(self, result: Result) -> None:
        self._file.write(orjson.dumps(result, option=orjson.OPT_APPEND_NEWLINE))
        self._file.flush()
        self.done.add(result.id)
        self.failed += result.error is not None
        if time.monotonic() - self._synced_at > _SYNC_SECONDS:
            self.sync()

    def sync(self) -> None:
        os.fsync(self._file.fileno())
        self._synced_at = time.monotonic()

    def _results(self) -> Iterator[tuple[bytes, dict[str, Any] | None]]:
        """Each line and its result, or None if it is blank. Leaves out a half-written last line."""
        self._file.seek(0)
        for number, line in enumerate(iter(lambda: self._file.readline(_MAX_LINE_BYTES), b""), 1):
            try:
                text = line.decode("utf-8-sig").strip()
                result = orjson.loads(text) if text else None
            except ValueError:
                is_last = not line.endswith(b"\n") and len(line) < _MAX_LINE_BYTES
                if is_last and _LINE_START.startswith(line[: len(_LINE_START)]):
                    return
                result = None
            else:
                if not text:
                    yield line, None
                    continue
            if not (isinstance(result, dict) and str(result.get("id")).startswith(ID_PREFIX)):
                raise SetupError(
                    f"Line {number} of {self.path} is not a batch result. Give -o a new file."
                )
            yield line, result

    def _drop_failed(self) -> None:
        """Through a copy, so that a kill leaves either the old file or the new one."""
        target = self.path.resolve()
        descriptor, name = tempfile.mkstemp(dir=target.parent, prefix=f".{target.name}.")
        copy = self._stack.enter_context(os.fdopen(descriptor, "wb"))
        try:
            self._lock(copy)
            copy.writelines(
                line for line, kept in self._results() if kept and not kept.get("error")
            )
            copy.flush()
            os.fsync(descriptor)
            shutil.copymode(target, name)
            Path(name).replace(target)
        finally:
            Path(name).unlink(missing_ok=True)
        self._file = copy

    def _lock(self, file: IO[bytes]) -> None:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SetupError(f"Another run is writing {self.path}.") from None


@contextmanager
def open_output(path: Path, ids: Collection[str], retry_failed: bool) -> Iterator[OutputFile]:
    if path.exists() and not path.is_file():
        raise SetupError(f"{path} is not a regular file. Give -o one that can be read back.")
    try:
        with ExitStack() as stack:
            output = OutputFile(path, stack)
            output.resume(ids, retry_failed)
            stack.callback(output.sync)
            yield output
    except OSError as error:
        raise SetupError(f"Cannot write {path}: {error.strerror}.") from None
