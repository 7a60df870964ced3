"""Failures that a person can act on. Each front turns them into its own status codes."""

from collections.abc import Sequence
from typing import Any


class SetupError(Exception):
    """A process cannot start. The message is one line that says what to do."""


class RequestError(Exception):
    """One request failed; the process and every other request carry on."""

    # From a client's batch: the first item that failed, and the result or the error of each.
    batch_index: int | None = None
    batch_results: Sequence[Any] = ()

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.param = param


class InvalidRequest(RequestError):
    """The request is wrong, and sending it again will not help."""


class Unauthorized(RequestError):
    """The caller may not make this call."""


class NotFound(RequestError):
    """The request names something, such as a model, that is not served here."""


class TooLarge(RequestError):
    """The request's body is over the size limit."""


class Busy(RequestError):
    """The call needs an idle cluster."""


class Overloaded(RequestError):
    """A queue is full. Try again later."""


class Unavailable(RequestError):
    """No worker can take the request at the moment."""


class Superseded(Unavailable):
    """No worker has the weights or the adapter that the request began under any more."""


class TimedOut(RequestError):
    """The request did not finish within its time limit."""


class Aborted(RequestError):
    """The server gave the request up, for instance because its reader fell too far behind."""
