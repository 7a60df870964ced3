"""Values that routers and workers exchange, to and from their messages."""

import grpc

from kvrelay.errors import Busy, InvalidRequest, Overloaded, RequestError, Unavailable
from kvrelay.sampling.params import SampledToken, SamplingParams
from kvrelay.v1 import worker_pb2 as pb

HEARTBEAT_SECONDS = 1.0
# A frozen peer keeps its connections open, so silence is the only sign of it.
SILENCE_SECONDS = 8.0

_CODES: dict[type[RequestError], grpc.StatusCode] = {
    InvalidRequest: grpc.StatusCode.INVALID_ARGUMENT,
    Busy: grpc.StatusCode.FAILED_PRECONDITION,
    Overloaded: grpc.StatusCode.RESOURCE_EXHAUSTED,
}


def status_code(error: RequestError) -> grpc.StatusCode:
    return _CODES.get(type(error), grpc.StatusCode.INTERNAL)


def encode_failure(error: RequestError) -> pb.SequenceFailure:
    return pb.SequenceFailure(code=status_code(error).value[0], message=error.message)


def decode_failure(failure: pb.SequenceFailure) -> RequestError:
    kinds = (kind for kind, code in _CODES.items() if code.value[0] == failure.code)
    return next(kinds, RequestError)(failure.message)


def decode_status(error: grpc.aio.AioRpcError) -> RequestError:
    """A worker's own refusal keeps its kind. Anything else means that it did not answer."""
    kinds = (kind for kind, code in _CODES.items() if code == error.code())
    return next(kinds, Unavailable)(error.details() or error.code().name)


def encode_sampling(params: SamplingParams) -> pb.TokenSampling:
    return pb.TokenSampling(
        max_new_tokens=params.max_new_tokens,
        temperature=params.temperature,
        top_k=params.top_k,
        top_p=params.top_p,
        min_p=params.min_p,
        seed=params.seed,
        stop_token_ids=params.stop_token_ids,
        top_logprobs=params.top_logprobs,
    )


def decode_sampling(message: pb.TokenSampling) -> SamplingParams:
    return SamplingParams(
        max_new_tokens=message.max_new_tokens,
        temperature=message.temperature,
        top_k=min(message.top_k, 2**31 - 1),  # kernels take it as a signed integer
        top_p=message.top_p,
        min_p=message.min_p,
        seed=message.seed,
        stop_token_ids=frozenset(message.stop_token_ids),
        top_logprobs=message.top_logprobs,
    )


def write_token(message: pb.SequenceToken, token: SampledToken) -> None:
    message.id = token.id
    message.logprob = token.logprob
    for token_id, logprob in token.top_logprobs:
        message.top_ids.append(token_id)
        message.top_logprobs.append(logprob)


def read_token(message: pb.SequenceToken) -> SampledToken:
    top = tuple(zip(message.top_ids, message.top_logprobs, strict=True)) if message.top_ids else ()
    return SampledToken(message.id, message.logprob, top)
