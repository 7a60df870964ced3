"""Failures as gRPC statuses."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import grpc

from kvrelay import errors
from kvrelay.rpc.convert import Context, status_code

log = logging.getLogger(__name__)

PARAM_KEY = "kvrelay-param"


@asynccontextmanager
async def errors_as_status(context: Context) -> AsyncIterator[None]:
    try:
        yield
    except errors.TooLarge as error:
        # gRPC's own code and wording, by which clients tell this from a full queue.
        details = f"Request larger than max: {error.message}"
        await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, details)
    except errors.RequestError as error:
        code = grpc.StatusCode.ABORTED if isinstance(error, errors.Aborted) else status_code(error)
        await context.abort(code, error.message, ((PARAM_KEY, error.param),) if error.param else ())
    except grpc.aio.BaseError:  # a write to a client that has gone
        raise
    except Exception:
        log.exception("A request failed unexpectedly.")
        await context.abort(
            grpc.StatusCode.INTERNAL, "Internal error. The router's log has the details."
        )
