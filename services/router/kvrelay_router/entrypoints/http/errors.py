"""Exceptions as HTTP statuses and error bodies."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

from starlette.exceptions import HTTPException
from starlette.responses import Response

from kvrelay import errors
from kvrelay_router.entrypoints.http.serialization import json_response
from kvrelay_router.serving.abort import AbortedOnRequest

log = logging.getLogger(__name__)

_STATUS_AND_TYPE: dict[type[Exception], tuple[int, str]] = {
    errors.InvalidRequest: (400, "invalid_request_error"),
    errors.Busy: (400, "busy_error"),  # SGLang's status for a refused flush
    errors.Unauthorized: (401, "authentication_error"),
    errors.NotFound: (404, "not_found_error"),
    errors.TooLarge: (413, "invalid_request_error"),
    errors.Overloaded: (429, "overloaded_error"),
    AbortedOnRequest: (499, "aborted_error"),  # clients would try again after a 5xx
    errors.Unavailable: (503, "unavailable_error"),
    errors.Superseded: (503, "unavailable_error"),
    errors.TimedOut: (504, "timeout_error"),
}
_SERVER_ERROR = (500, "server_error")
_RETRY_AFTER = {"Retry-After": "1"}


class HttpError(NamedTuple):
    status: int
    type: str
    message: str
    param: str | None = None  # the field at fault

    @classmethod
    def of(cls, error: Exception) -> "HttpError":
        """Logs an unexpected error, whose details the client is not told."""
        if isinstance(error, errors.RequestError):
            status, kind = _STATUS_AND_TYPE.get(type(error), _SERVER_ERROR)
            return cls(status, kind, error.message, error.param)
        if isinstance(error, HTTPException):  # such as an unknown route or method
            return cls(error.status_code, "invalid_request_error", error.detail)
        log.error("A request failed unexpectedly.", exc_info=error)
        return cls(*_SERVER_ERROR, "Internal error. The router's log has the details.")


def openai_error_body(error: HttpError) -> dict[str, Any]:
    status, kind, message, param = error
    return {"error": {"message": message, "type": kind, "param": param, "code": status}}


def error_response(
    error: Exception, body: Callable[[HttpError], dict[str, Any]] = openai_error_body
) -> Response:
    described = HttpError.of(error)
    headers = error.headers if isinstance(error, HTTPException) else None
    if described.status in (429, 503):
        headers = _RETRY_AFTER
    return json_response(body(described), described.status, headers)
