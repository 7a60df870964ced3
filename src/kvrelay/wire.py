"""Values that routers and workers exchange, to and from their messages."""

from dataclasses import asdict
from typing import Any, cast

import grpc

from kvrelay import errors
from kvrelay.errors import RequestError
from kvrelay.media.layout import MediaLayout, Run, View
from kvrelay.sampling.params import (
    Grammar,
    LogprobScale,
    Penalties,
    ProcessorCall,
    SampledToken,
    SamplingParams,
)
from kvrelay.v1 import worker_pb2 as pb

HEARTBEAT_SECONDS = 1.0
# A frozen peer keeps its connections open, so silence is the only sign of it.
SILENCE_SECONDS = 8.0
PROPOSAL_SECONDS = 1800.0  # to fetch and check a checkpoint on every worker
OFFER_SECONDS = 1.0  # to pin cached pages for a peer, which can otherwise compute them

SHED = "The request spent half of its time in a queue, and was not begun."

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


def record_version(record: pb.FleetRecord) -> tuple[int, int]:
    return record.epoch, record.tiebreak


def encode_layout(layout: MediaLayout) -> pb.MediaLayout:
    return pb.MediaLayout(
        runs=[pb.MediaRun(**run._asdict()) for run in layout.runs],
        first_placed=layout.first_placed,
        positions=layout.positions,
        next_position=layout.next_position,
        lead=layout.lead,
        views=[pb.MediaView(**view._asdict()) for view in layout.views],
    )


def decode_layout(terms: pb.RunTerms) -> MediaLayout | None:
    if not terms.HasField("media"):
        return None
    media = terms.media
    return MediaLayout(
        runs=tuple(Run(run.start, run.stop, run.digest, run.row) for run in media.runs),
        first_placed=media.first_placed,
        positions=media.positions,
        next_position=media.next_position,
        lead=media.lead,
        views=tuple(View(each.token, each.first, each.stop, each.is_ahead) for each in media.views),
    )


def encode_scale(scale: LogprobScale | None) -> pb.DistributionScale | None:
    return pb.DistributionScale(**asdict(scale)) if scale else None


def decode_scale(message: pb.TokenSampling | pb.ScoreRequest) -> LogprobScale | None:
    if not message.HasField("logprob_scale"):
        return None
    return LogprobScale(message.logprob_scale.temperature, message.logprob_scale.top_p)


def encode_sampling(params: SamplingParams) -> pb.TokenSampling:
    message = pb.TokenSampling(
        max_new_tokens=params.max_new_tokens,
        temperature=params.temperature,
        top_k=params.top_k,
        top_p=params.top_p,
        min_p=params.min_p,
        seed=params.seed,
        stop_token_ids=params.stop_token_ids,
        top_logprobs=params.top_logprobs,
        logprob_token_ids=params.logprob_token_ids,
        min_new_tokens=params.min_new_tokens,
        logit_bias=dict(params.logit_bias),
        logprob_scale=encode_scale(params.logprob_scale),
        hidden_states=params.hidden_states,
    )
    if params.penalties:
        message.penalties.CopyFrom(pb.TokenPenalties(**asdict(params.penalties)))
    if params.processor:
        message.processor = params.processor.name
        message.processor_parameters = params.processor.parameters
    if params.grammar:
        message.grammar_kind, message.grammar = params.grammar.kind, params.grammar.text
    return message


def decode_sampling(message: pb.TokenSampling) -> SamplingParams:
    penalties = message.penalties
    processor = ProcessorCall(message.processor, message.processor_parameters)
    grammar = Grammar(cast(Any, message.grammar_kind), message.grammar)
    return SamplingParams(
        max_new_tokens=message.max_new_tokens,
        temperature=message.temperature,
        top_k=min(message.top_k, 2**31 - 1),  # kernels take it as a signed integer
        top_p=message.top_p,
        min_p=message.min_p,
        seed=message.seed,
        stop_token_ids=frozenset(message.stop_token_ids),
        top_logprobs=message.top_logprobs,
        logprob_token_ids=tuple(message.logprob_token_ids),
        min_new_tokens=message.min_new_tokens,
        logit_bias=tuple(message.logit_bias.items()),
        penalties=Penalties(penalties.frequency, penalties.presence, penalties.repetition)
        if message.HasField("penalties")
        else None,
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
    for token_id, logprob in token.top_logprobs:
        message.top_ids.append(token_id)
        message.top_logprobs.append(logprob)
    for token_id, logprob in token.asked_logprobs:
        message.asked_ids.append(token_id)
        message.asked_logprobs.append(logprob)


def read_token(message: pb.SequenceToken) -> SampledToken:
    if not (message.top_ids or message.asked_ids or message.hidden_state):
        return SampledToken(message.id, message.logprob)
    top = tuple(zip(message.top_ids, message.top_logprobs, strict=True))
    asked = tuple(zip(message.asked_ids, message.asked_logprobs, strict=True))
    return SampledToken(message.id, message.logprob, top, asked, message.hidden_state)
