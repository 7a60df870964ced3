"""Values that routers and workers exchange, to and from their messages."""

from array import array
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager
from dataclasses import asdict, dataclass
from typing import Any, cast

import grpc
from google.protobuf.message import Message

from kvrelay import errors
from kvrelay.core.media_layout import MediaLayout, Run, View
from kvrelay.core.sampling_params import (
    SAMPLING_OPTIONS,
    Grammar,
    Logprobs,
    LogprobScale,
    ProcessorCall,
    SampledToken,
    SamplingParams,
)
from kvrelay.errors import RequestError
from kvrelay.v1 import worker_pb2 as pb

Context = grpc.aio.ServicerContext[Any, Any]

SHED = "The request spent half of its time in a queue, and was not begun."

_MESSAGE_END = 300  # characters; gRPC drops a status of over 8 KiB, and may spend 12 bytes on each
_OPTION_DEFAULTS = {name: getattr(SamplingParams(1), name) for name in SAMPLING_OPTIONS}

_CODES: dict[type[RequestError], grpc.StatusCode] = {
    errors.InvalidRequest: grpc.StatusCode.INVALID_ARGUMENT,
    errors.Unauthorized: grpc.StatusCode.UNAUTHENTICATED,
    errors.NotFound: grpc.StatusCode.NOT_FOUND,
    errors.Busy: grpc.StatusCode.FAILED_PRECONDITION,
    errors.Overloaded: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.Unavailable: grpc.StatusCode.UNAVAILABLE,
    errors.Superseded: grpc.StatusCode.UNAVAILABLE,
    errors.TimedOut: grpc.StatusCode.DEADLINE_EXCEEDED,
    errors.Aborted: grpc.StatusCode.ABORTED,
    RequestError: grpc.StatusCode.INTERNAL,
}
_WORKER_REFUSALS = {
    _CODES[kind]: kind
    for kind in (
        errors.InvalidRequest,
        errors.Busy,
        errors.Overloaded,
        errors.Unavailable,
        RequestError,
    )
}


def status_code(error: RequestError) -> grpc.StatusCode:
    return _CODES.get(type(error), grpc.StatusCode.INTERNAL)


@asynccontextmanager
async def refusals_as_status(context: Context) -> AsyncIterator[None]:
    """For a worker's handlers. `decode_status` gives the router the error back."""
    try:
        yield
    except RequestError as error:
        message = error.message
        if len(message) > 2 * _MESSAGE_END:
            message = f"{message[:_MESSAGE_END]}…{message[-_MESSAGE_END:]}"
        await context.abort(status_code(error), message)


def encode_failure(error: RequestError) -> pb.SequenceFailure:
    return pb.SequenceFailure(
        code=status_code(error).value[0], message=error.message, param=error.param
    )


def decode_failure(failure: pb.SequenceFailure) -> RequestError:
    kinds = (kind for code, kind in _WORKER_REFUSALS.items() if code.value[0] == failure.code)
    return next(kinds, RequestError)(failure.message, failure.param or None)


def decode_status(error: grpc.aio.AioRpcError) -> RequestError:
    """A worker's own refusal keeps its kind. Anything else means that it did not answer."""
    kind = _WORKER_REFUSALS.get(error.code(), errors.Unavailable)
    return kind(error.details() or error.code().name)


def encode_layout(layout: MediaLayout) -> pb.MediaLayout:
    return pb.MediaLayout(
        runs=[pb.MediaRun(**run._asdict()) for run in layout.runs],
        first_placed=layout.first_placed,
        positions=layout.positions,
        next_position=layout.next_position,
        cross_prefix=layout.cross_prefix,
        views=[pb.MediaView(**view._asdict()) for view in layout.views],
    )


def decode_layout(context: pb.RunContext) -> MediaLayout | None:
    if not context.HasField("media"):
        return None
    media = context.media
    return MediaLayout(
        runs=tuple(Run(run.start, run.stop, run.digest, run.row) for run in media.runs),
        first_placed=media.first_placed,
        positions=media.positions,
        next_position=media.next_position,
        cross_prefix=media.cross_prefix,
        views=tuple(View(each.token, each.first, each.stop, each.is_ahead) for each in media.views),
    )


def encode_scale(scale: LogprobScale | None) -> pb.DistributionScale | None:
    return pb.DistributionScale(**asdict(scale)) if scale else None


def decode_scale(message: pb.TokenSampling | pb.ScoreRequest) -> LogprobScale | None:
    if not message.HasField("logprob_scale"):
        return None
    return LogprobScale(message.logprob_scale.temperature, message.logprob_scale.top_p)


def sampling_options_in(message: Message) -> dict[str, Any]:
    """Those that are set in a `TokenSampling`, or in the public `SamplingParams`."""
    return {
        field.name: value for field, value in message.ListFields() if field.name in SAMPLING_OPTIONS
    }


def encode_sampling(params: SamplingParams) -> pb.TokenSampling:
    message = pb.TokenSampling(
        max_new_tokens=params.max_new_tokens,
        seed=params.seed,
        stop_token_ids=params.stop_token_ids,
        top_logprobs=params.top_logprobs,
        logprob_token_ids=params.logprob_token_ids,
        min_new_tokens=params.min_new_tokens,
        logit_bias=dict(params.logit_bias),
        allowed_token_ids=params.allowed_token_ids,
        bad_words=[pb.BadWord(ids=word) for word in params.bad_words],
        logprob_scale=encode_scale(params.logprob_scale),
        hidden_states=params.hidden_states,
    )
    for name, default in _OPTION_DEFAULTS.items():
        if (value := getattr(params, name)) != default:
            setattr(message, name, value)
    if params.processor:
        message.processor = params.processor.name
        message.processor_parameters = params.processor.parameters
    if params.grammar:
        message.grammar_kind, message.grammar = params.grammar.kind, params.grammar.text
    return message


def decode_sampling(message: pb.TokenSampling) -> SamplingParams:
    options = sampling_options_in(message)
    options["top_k"] = min(message.top_k, 2**31 - 1)  # kernels take it as a signed integer
    processor = ProcessorCall(message.processor, message.processor_parameters)
    grammar = Grammar(cast(Any, message.grammar_kind), message.grammar)
    return SamplingParams(
        max_new_tokens=message.max_new_tokens,
        **options,
        seed=message.seed,
        stop_token_ids=frozenset(message.stop_token_ids),
        top_logprobs=message.top_logprobs,
        logprob_token_ids=tuple(message.logprob_token_ids),
        min_new_tokens=message.min_new_tokens,
        logit_bias=tuple(message.logit_bias.items()),
        allowed_token_ids=tuple(message.allowed_token_ids),
        bad_words=tuple(tuple(word.ids) for word in message.bad_words),
        processor=processor if processor.name else None,
        grammar=grammar if message.grammar_kind else None,
        logprob_scale=decode_scale(message),
        hidden_states=message.hidden_states,
    )


def write_token(message: pb.SequenceToken, token: SampledToken) -> None:
    message.id = token.id
    message.logprob = token.logprob
    if token.hidden_state:
        message.hidden_state = token.hidden_state
    if token.top_logprobs:
        message.top_ids.extend([token_id for token_id, _ in token.top_logprobs])
        message.top_logprobs.extend([logprob for _, logprob in token.top_logprobs])
    if token.asked_logprobs:
        message.asked_ids.extend([token_id for token_id, _ in token.asked_logprobs])
        message.asked_logprobs.extend([logprob for _, logprob in token.asked_logprobs])


def read_token(message: pb.SequenceToken) -> SampledToken:
    if not (message.top_ids or message.asked_ids or message.hidden_state):
        return SampledToken(message.id, message.logprob)
    top = _packed(message.top_ids, message.top_logprobs)
    asked = _packed(message.asked_ids, message.asked_logprobs)
    return SampledToken(message.id, message.logprob, top, asked, message.hidden_state)


@dataclass(frozen=True, slots=True)
class PackedLogprobs:
    """8 bytes for each, where a tuple of pairs takes 120 and gives the garbage collector work."""

    data: bytes  # the token ids as uint32, and then their logprobs as float32

    def __iter__(self) -> Iterator[tuple[int, float]]:
        view, half = memoryview(self.data), len(self.data) // 2
        return zip(view[:half].cast("I"), view[half:].cast("f"), strict=True)


def _packed(token_ids: Iterable[int], logprobs: Iterable[float]) -> Logprobs:
    data = array("I", token_ids).tobytes() + array("f", logprobs).tobytes()
    return PackedLogprobs(data) if data else ()
