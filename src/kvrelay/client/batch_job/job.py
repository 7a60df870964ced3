"""One run of a batch: find what is left to do, send it, and show the progress."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TimeRemainingColumn

from kvrelay.client.batch_job.input_file import BadLine, Request, read_lines
from kvrelay.client.batch_job.output_file import OutputFile, Result, open_output
from kvrelay.client.batch_job.sender import send_all
from kvrelay.client.http import Endpoint
from kvrelay.errors import SetupError

_LOG_SECONDS = 10.0


def run_job(
    input_path: Path,
    output_path: Path,
    server: AbstractContextManager[Endpoint],
    *,
    concurrency: int,
    retry_seconds: float,
    retry_failed: bool,
) -> None:
    """`server` is entered only if there is something to send: it may start a cluster."""
    ids: set[str] = set()
    bad_lines: list[BadLine] = []
    for line in read_lines(input_path):
        ids.add(line.id)
        if isinstance(line, BadLine):
            bad_lines.append(line)
    if not ids:
        raise SetupError(f"{input_path} is empty. Write one JSON request on each line.")
    if output_path.exists() and output_path.samefile(input_path):
        raise SetupError("-i and -o name the same file. Give -o a new one.")

    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    with open_output(output_path, ids, retry_failed) as output:
        if output.done:
            console.print(f"Resuming: {_status(output, len(ids))}.")
        try:
            for bad in bad_lines:
                if bad.id not in output.done:
                    error = {"code": bad.code, "message": bad.message}
                    output.write(Result(bad.id, bad.custom_id, error=error))
            if output.done != ids:
                with server as endpoint, _recorder(console, output, len(ids)) as record:
                    requests = _pending(input_path, ids, output)
                    asyncio.run(send_all(endpoint, requests, record, concurrency, retry_seconds))
            if output.done != ids:
                raise SetupError(f"{input_path} changed during the run. Run it again to resume.")
        except KeyboardInterrupt:
            console.print("Interrupted. Run it again to resume.")
            raise
        finally:
            console.print(f"{_status(output, len(ids))}. The results are in {output_path}.")


def _pending(path: Path, ids: set[str], output: OutputFile) -> Iterator[Request]:
    """Reads the file again, so that only the bodies in flight are in memory."""
    for line in read_lines(path):
        if isinstance(line, Request) and line.id in ids and line.id not in output.done:
            yield line


def _status(output: OutputFile, total: int) -> str:
    return f"{len(output.done):,} of {total:,} lines done, {output.failed:,} of them with an error"


@contextmanager
def _recorder(
    console: Console, output: OutputFile, total: int
) -> Iterator[Callable[[Result], None]]:
    """Yields what to call with each result. A terminal gets a bar, and a log a line at times."""
    bar = Progress(
        BarColumn(),
        "{task.description}",
        TimeRemainingColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
        refresh_per_second=1,
    )
    task = bar.add_task(_status(output, total), total=total, completed=len(output.done))
    logged_at = time.monotonic()

    def record(result: Result) -> None:
        nonlocal logged_at
        output.write(result)
        bar.update(task, advance=1, description=_status(output, total))
        if not console.is_terminal and time.monotonic() - logged_at > _LOG_SECONDS:
            console.print(f"{_status(output, total)}.")
            logged_at = time.monotonic()

    with bar:
        yield record
