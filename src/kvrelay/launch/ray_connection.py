"""Joins a Ray cluster, or starts a private one. Ray must be first imported from here."""

import contextlib
import importlib.util
import logging
import os
import re
import secrets
import site
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kvrelay.errors import SetupError
from kvrelay.process.machine import usable_cores
from kvrelay.process.scratch import scratch_folder
from kvrelay.process.signals import DRAIN_SIGNALS, stop_signals_blocked
from kvrelay.process.storage import reporting_disk_errors

log = logging.getLogger(__name__)

_ANSWER_SECONDS = 10
_OBJECT_STORE_BYTES = 80 << 20  # Ray's minimum: no data goes through it
# Ray adds about 80 bytes to it for its sockets, whose paths are limited to 107.
_LONGEST_TEMP_FOLDER = 22
# Workers' log lines reach the launcher's output as they were written.
_PLAIN_LOGS = {"RAY_DEDUP_LOGS": "0", "RAY_DISABLE_WORKER_LOG_PREFIX": "1"}


def head_address(wanted: str) -> str | None:
    """The head that --ray stands for, or None if a private Ray is to be started."""
    if importlib.util.find_spec("ray") is None:
        raise SetupError("--ray needs Ray: install the `ray` extra, as in `pip install '.[ray]'`.")
    if wanted == "auto":
        named = os.environ.get("RAY_ADDRESS") or "auto"
        wanted = _started_here() or "local" if named == "auto" else named
    if wanted == "local":
        return None
    match = re.fullmatch(r"([\w.-]+|\[[\w:.%]+\]):([0-9]{1,5})", wanted)
    if not match or not 0 < int(match[2]) < 65536:
        raise SetupError(
            f"--ray takes auto, local or the head's host:port, not {wanted!r}. "
            "Run it on a node of the cluster: Ray Client (ray://) is not supported."
        )
    try:  # Ray itself would try for minutes
        socket.create_connection((match[1].strip("[]"), int(match[2])), _ANSWER_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise SetupError(
            f"No Ray head answers at {wanted} ({error}): start one, or pass --ray local."
        ) from error
    return wanted


def loopback_environment(home: Path) -> dict[str, str]:
    """Keeps a Ray that starts with it from contacting, or listening on, anything but loopback."""
    # Without this file Ray asks cloud metadata addresses where it runs, even with reports off.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),  # or `pip install --user` would move with HOME
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "none",  # it may still report that reports are off
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: the node is 127.0.0.1
    }


@contextlib.contextmanager
def connected(head: str | None, cpus: int) -> Iterator[dict[str, float]]:
    """Yields the cluster's resources. Leaving ends this job's actors, and a private Ray."""
    os.environ.update(_PLAIN_LOGS)
    with contextlib.ExitStack() as stack:
        if head:
            log.info("Joining the Ray cluster at %s.", head)
            _initialize(stack, address=head)
        else:
            log.info("Starting a private Ray on this machine.")
            with reporting_disk_errors():
                is_short = len(tempfile.gettempdirb()) <= _LONGEST_TEMP_FOLDER
            folder = stack.enter_context(scratch_folder(None if is_short else "/tmp"))
            # Or Ray would take the workers down before they drain. It blocks SIGINT for its own
            # processes, and this one must still get Ctrl-C during the slow start.
            with stop_signals_blocked(DRAIN_SIGNALS):
                _start_private(stack, folder, cpus)
        import ray

        yield ray.cluster_resources()


def _start_private(stack: contextlib.ExitStack, folder: Path, cpus: int) -> None:
    home = str(Path.home())
    os.environ.update(loopback_environment(folder))
    # Whoever reaches Ray's ports can run code, and this machine may have other users.
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    try:
        _initialize(
            stack,
            address="local",
            num_cpus=max(usable_cores(), cpus),  # workers here share the cores
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
            _node_ip_address="127.0.0.1",
            _temp_dir=str(folder / "r"),  # Ray opens it to every user, so not `folder` itself
        )
    finally:
        os.environ["HOME"] = home


def _initialize(stack: contextlib.ExitStack, **options: Any) -> None:
    import ray  # it reads its variables as it is imported

    stack.callback(ray.shutdown)
    try:
        ray.init(logging_level=logging.ERROR, **options)
    except Exception as error:  # of many kinds: versions, tokens, no node on this machine
        raise SetupError(f"Ray could not start: {error}") from error


def _started_here() -> str:
    """The address that `ray start` leaves behind."""
    folder = os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp"
    try:
        return Path(folder, "ray", "ray_current_cluster").read_text().strip()
    except OSError:
        return ""
