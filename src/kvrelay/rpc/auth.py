"""The one check that every call to a gRPC server passes, before any of its messages is parsed."""

import functools
from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from kvrelay.errors import Unauthorized
from kvrelay.security.bearer import KeyRing, bearer_of

# Takes a method, such as "/kvrelay.v1.Inference/Generate", and the caller's secret or "".
# It raises `Unauthorized` to refuse. It runs in the task that then serves the call.
Authorizer = Callable[[str, str], None]

HEALTH_SERVICE = "/grpc.health.v1.Health/"


class AuthInterceptor(grpc.aio.ServerInterceptor):
    def __init__(self, authorize: Authorizer) -> None:
        self._authorize = authorize

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        method = handler_call_details.method
        if not method.startswith(HEALTH_SERVICE):
            header = dict(handler_call_details.invocation_metadata).get("authorization", "")
            try:
                self._authorize(method, bearer_of(str(header)))
            except Unauthorized as error:
                # Whatever the method's own shape: a stream's handler starts without a message.
                return grpc.stream_stream_rpc_method_handler(functools.partial(_refuse, error))
        return await continuation(handler_call_details)


async def _refuse(
    error: Unauthorized, requests: object, context: grpc.aio.ServicerContext[Any, Any]
) -> None:
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, error.message)


def cluster_authorizer(token: str | None) -> Authorizer:
    """Accepts whoever has the token, or everyone if there is none."""
    tokens = KeyRing([token])

    def authorize(method: str, secret: str) -> None:
        if tokens and secret not in tokens:
            problem = "wrong" if secret else "missing"
            raise Unauthorized(
                f"The cluster token is {problem}: give every service the same --cluster-token."
            )

    return authorize
