"""The router's end of the fork server: runs each job in a new process, within a time limit."""

import asyncio
import itertools
import json
import logging
import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from kvrelay.errors import InvalidRequest, SetupError, Unavailable
from kvrelay.process.signals import stop_signals_blocked
from kvrelay_router.multimodal.limits import MediaLimits
from kvrelay_router.multimodal.messages import JobMessage, receive, send

log = logging.getLogger(__name__)

_START_SECONDS = 180.0
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",  # which also makes it safe to fork
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "CUDA_VISIBLE_DEVICES": "",
    "HF_HUB_OFFLINE": "1",
    "TRANSFORMERS_VERBOSITY": "error",
}
_SECRETS = ("KVRELAY_", "HF_TOKEN")


class _Forker:
    def __init__(self, setup: dict[str, Any]) -> None:
        self._control, theirs = socket.socketpair()
        inherited = {
            name: value for name, value in os.environ.items() if not name.startswith(_SECRETS)
        }
        program = [sys.executable, "-P", "-m", "kvrelay_router.multimodal.preprocess.forker"]
        with theirs, stop_signals_blocked():  # a router that drains still needs it
            self.process = subprocess.Popen(
                [*program, str(theirs.fileno()), json.dumps(setup)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=inherited | _ENVIRONMENT,
                process_group=0,  # Ctrl-C is for the router, which may have requests to finish
            )
        self.is_alive = True
        self.loading = asyncio.create_task(asyncio.to_thread(self._description))

    def _description(self) -> JobMessage:
        try:
            self._control.settimeout(_START_SECONDS)
            description = receive(self._control, 0)
            self._control.setblocking(False)
        except OSError as error:
            return JobMessage({"error": f"The process that decodes media did not start ({error})."})
        return description

    def tell(self, number: int, *peers: socket.socket) -> None:
        try:
            socket.send_fds(self._control, [number.to_bytes(8)], [peer.fileno() for peer in peers])
        except OSError:
            self.kill()

    def kill(self) -> None:
        """Its children die with it."""
        self.is_alive = False
        self.process.kill()

    async def close(self) -> None:
        self.kill()
        await asyncio.shield(self.loading)
        await asyncio.to_thread(self.process.wait)
        self._control.close()


class JobRunner:
    def __init__(self, setup: dict[str, Any], limits: MediaLimits) -> None:
        self._setup, self._limits = setup, limits
        self._forker: _Forker | None = None
        self._replacing = asyncio.Lock()
        self._numbers = itertools.count()
        self._threads = ThreadPoolExecutor(limits.processes, "media")
        self._is_closed = False

    async def start(self) -> JobMessage:
        """What the processes say of the model. Raises `SetupError`."""
        return (await self._loaded()).loading.result()

    async def close(self) -> None:
        self._is_closed = True
        if self._forker:
            await self._forker.close()
        self._threads.shutdown(wait=False)

    async def run(self, job: JobMessage) -> JobMessage:
        """At most `limits.processes` at once."""
        try:
            forker = await self._loaded()
        except SetupError as error:
            raise Unavailable(f"media cannot be decoded at the moment: {error}") from error
        number, has_begun = next(self._numbers), threading.Event()
        ours, theirs = socket.socketpair()
        with theirs:
            forker.tell(number, theirs)
        exchange = self._threads.submit(self._exchange, ours, job, has_begun)
        try:
            async with asyncio.timeout(self._limits.timeout):
                return await asyncio.wrap_future(exchange)
        except (OSError, ValueError, TypeError) as error:  # TimeoutError is an OSError
            if isinstance(error, TimeoutError):
                if has_begun.is_set():
                    limit = f"the limit of {self._limits.timeout:g} seconds"
                    raise InvalidRequest(f"preparing it took more than {limit}") from None
                forker.kill()
            log.warning("A process that decodes media has died or hung: %r", error)
            raise Unavailable("the process that was decoding it has died") from None
        finally:
            forker.tell(number)
            with suppress(OSError):
                ours.shutdown(socket.SHUT_RDWR)  # wakes the thread
            exchange.add_done_callback(lambda _: ours.close())

    def _exchange(
        self, peer: socket.socket, job: JobMessage, has_begun: threading.Event
    ) -> JobMessage:
        receive(peer, 0)
        has_begun.set()
        send(peer, job)
        return receive(peer, self._limits.max_prepared_bytes)

    async def _loaded(self) -> _Forker:
        async with self._replacing:
            forker = self._forker
            if forker and (not forker.is_alive or forker.process.poll() is not None):
                await forker.close()
                forker = None
            if forker is None and not self._is_closed:
                forker = self._forker = _Forker(self._setup)
        if forker is None:
            raise SetupError("The router is stopping.")
        fields = (await asyncio.shield(forker.loading)).fields
        if "error" in fields or self._is_closed:
            forker.kill()
            raise SetupError(fields.get("error", "The router is stopping."))
        return forker
