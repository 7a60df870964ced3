"""Custom logit processors: functions that the operator registers, and requests choose by name."""

import asyncio
import importlib
import json
import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from kvrelay.core.sampling_params import ProcessorCall
from kvrelay.errors import InvalidRequest, RequestError, SetupError
from kvrelay.kernels.devices import use_device

log = logging.getLogger(__name__)

STEP_WAIT_SECONDS = 0.02  # for all of a step's processors; a late sequence skips the step
MAX_WAIT_SECONDS = 60.0

# (logits, prompt, output, parameters). It edits the logits in place, or returns new ones.
Processor = Callable[[Tensor, Sequence[int], Sequence[int], dict[str, Any]], Tensor | None]


class ProcessorThreads:
    """Calls that were slow last time queue apart, so that quick ones do not wait behind them.
    There are few threads, since each may want the GIL."""

    def __init__(self) -> None:
        self.quick = ThreadPoolExecutor(2, "processor")
        self.slow = ThreadPoolExecutor(1, "slow-processor")


class CustomLogitProcessor:
    """One sequence's calls. A result that is too late for its step is kept for a later one, which
    computes the same logits again."""

    def __init__(
        self,
        function: Processor,
        call: ProcessorCall,
        prompt: Sequence[int],
        threads: ProcessorThreads,
    ) -> None:
        self.is_slow = False
        self._function = function
        self._call = call
        self._prompt = tuple(prompt)
        self._threads = threads
        self._result: Future[Tensor] | None = None

    @property
    def is_ready(self) -> bool:
        """It has no call in progress, and none has failed."""
        result = self._result
        return result is None or (result.done() and not result.exception())

    def start(self, logits: Tensor, output: list[int]) -> Future[Tensor]:
        """`output` must not change until the result has been taken."""
        if self._result is None:
            threads = self._threads.slow if self.is_slow else self._threads.quick
            self._result = threads.submit(self._run, logits.clone(), output)
        return self._result

    def take(self) -> Tensor | None:
        """The processed logits, if they are here."""
        result = self._result
        if result is None or not result.done() or result.cancelled() or result.exception():
            return None
        self._result = None
        return result.result()

    async def wait(self) -> None:
        """Raises if the call has failed."""
        if (result := self._result) is None:
            return
        try:
            await asyncio.wait_for(asyncio.shield(asyncio.wrap_future(result)), MAX_WAIT_SECONDS)
        except TimeoutError:
            name, seconds = self._call.name, MAX_WAIT_SECONDS
            raise RequestError(
                f"The logit processor {name!r} did not return within {seconds:g} s."
            ) from None

    def cancel(self) -> None:
        """Drop a call that has not begun. The next step that wants it makes it again."""
        if (result := self._result) and result.cancel():
            self._result = None

    @torch.inference_mode()
    def _run(self, logits: Tensor, output: list[int]) -> Tensor:
        started, name = time.monotonic(), self._call.name
        use_device(logits.device)
        try:
            parameters = json.loads(self._call.parameters)
            result = self._function(logits, self._prompt, tuple(output), parameters)
            return logits if result is None else logits.copy_(result)
        except BaseException as error:  # even `sys.exit` fails only its request
            log.warning("The logit processor %r raised %s.", name, type(error).__name__)
            raise InvalidRequest(
                f"The logit processor {name!r} failed: {error!r:.300}", "custom_logit_processor"
            ) from None
        finally:
            self.is_slow = time.monotonic() - started > STEP_WAIT_SECONDS


def load_processors(registrations: Sequence[str]) -> dict[str, Processor]:
    processors = {}
    for registration in registrations:
        name, _, target = registration.partition("=")
        module, _, function = target.partition(":")
        if not (name and module and function):
            raise SetupError(f"Write --logit-processor {registration!r} as NAME=module:function.")
        try:
            processors[name] = getattr(importlib.import_module(module), function)
        except Exception as error:  # importing runs the operator's code
            raise SetupError(
                f"--logit-processor {name} could not be loaded ({error!r}): install its module, "
                "or add its folder to PYTHONPATH."
            ) from error
    return processors
