"""The program that loads a model's processors once, and forks a process for each job.

So a job starts in milliseconds, sees no other job's data, and can be killed at no cost. This
process never reads a caller's file.
"""

import gc
import json
import os
import resource
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from kvrelay.errors import SetupError
from kvrelay.process.signals import die_with_parent
from kvrelay_router.multimodal.messages import JobMessage, receive, send

if TYPE_CHECKING:
    from kvrelay_router.multimodal.preprocess.jobs import Jobs

_NICENESS = 5
_MAX_REASON_CHARACTERS = 300


def main(control: socket.socket, setup: str) -> None:
    try:
        jobs = _load(setup)
    except Exception as error:
        send(control, JobMessage({"error": _advice(error)}))
        return
    gc.freeze()  # or a child's first collection would copy every page
    send(control, jobs.description())
    # The router sends a job's 8-byte number with a socket to start it, and bare to end it.
    children: dict[bytes, int] = {}
    while True:
        number, sockets, _, _ = socket.recv_fds(control, 8, 1)
        if not number:
            return
        if sockets:
            with socket.socket(fileno=sockets[0]) as peer, suppress(OSError):
                parent = os.getpid()
                if not (child := os.fork()):
                    control.close()
                    _work(jobs, peer, parent)
                children[number] = child
        elif child := children.pop(number, 0):
            os.kill(child, signal.SIGKILL)  # not yet reaped, so the id is still its own
            os.waitpid(child, 0)


def _load(setup: str) -> "Jobs":
    from PIL import Image

    from kvrelay_router.multimodal.preprocess.jobs import Jobs

    jobs = Jobs(json.loads(setup))
    Image.MAX_IMAGE_PIXELS = jobs.limits.max_pixels  # for what Pillow allocates as it opens a file
    Image.init()
    # Finds a broken processor now, and does its lazy imports once.
    jobs.family.image(Image.new("RGB", (64, 64)), False, {})
    return jobs


def _advice(error: Exception) -> str:
    if isinstance(error, SetupError):
        return str(error)
    if isinstance(error, ImportError) and error.name in ("PIL", "av"):
        return f"Images and video need Pillow and PyAV ({error}): install the `vision` extra."
    reason = " ".join(str(error).split())[:_MAX_REASON_CHARACTERS]
    return f"The model's image processor could not be loaded ({type(error).__name__}: {reason})."


def _work(jobs: "Jobs", peer: socket.socket, parent: int) -> NoReturn:
    try:
        die_with_parent(parent)
        _confine(jobs.limits.memory_bytes)
        send(peer, JobMessage({}))  # tells the router that the forker is not the one that hangs
        send(peer, jobs.run(receive(peer, sys.maxsize)))
    finally:
        os._exit(0)


def _confine(memory_bytes: int) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # libtiff would quote callers' files in the log
    os.nice(_NICENESS)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    with suppress(ValueError):  # a lower limit is in force
        resource.setrlimit(resource.RLIMIT_AS, (mapped + memory_bytes,) * 2)
    with suppress(OSError):  # if memory runs out, the kernel takes this before a worker
        Path("/proc/self/oom_score_adj").write_text("1000")


if __name__ == "__main__":
    with suppress(ConnectionError):  # the router has gone
        main(socket.socket(fileno=int(sys.argv[1])), sys.argv[2])
    os._exit(0)  # unloading torch takes a second
