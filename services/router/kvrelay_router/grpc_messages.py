"""Converts between the public protobuf messages and the router's own types."""

import dataclasses
from typing import Any

from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message as ProtoMessage

from kvrelay.errors import InvalidRequest
from kvrelay.sampling.params import SampledToken
from kvrelay.text.chat import Chat, Message
from kvrelay.text.vocabulary import Vocabulary
from kvrelay.v1 import admin_pb2, inference_pb2
from kvrelay_router.answer import Delta, Finish
from kvrelay_router.cluster import WorkerInfo
from kvrelay_router.request import (
    MAX_MESSAGES,
    FieldNames,
    GenerationRequest,
    Prompt,
    new_request_id,
)

# A Struct is converted value by value in Python, on the event loop.
MAX_TEMPLATE_KWARGS_BYTES = 128 * 2**10


def read_request(message: inference_pb2.GenerateRequest) -> GenerationRequest:
    """Repeated fields are not copied: their lengths have yet to be checked."""
    _refuse_unknown_fields(message)
    prompt: Prompt
    if message.HasField("input_ids"):
        field, prompt = "input_ids", message.input_ids.ids
    else:
        field, prompt = read_text_prompt(message)
    sampling = message.sampling
    return GenerationRequest(
        names=FieldNames(field, "max_new_tokens", "logprobs.top", "request_id"),
        prompt=prompt,
        id=message.request_id or new_request_id(),
        model=message.model,
        cache_salt=message.cache_salt,
        max_new_tokens=_if_set(sampling, "max_new_tokens"),
        temperature=_if_set(sampling, "temperature"),
        top_k=_if_set(sampling, "top_k"),
        top_p=_if_set(sampling, "top_p"),
        min_p=_if_set(sampling, "min_p"),
        seed=_if_set(sampling, "seed"),
        stop=sampling.stop,
        stop_token_ids=sampling.stop_token_ids,
        ignore_eos=sampling.ignore_eos,
        top_logprobs=message.logprobs.top if message.HasField("logprobs") else None,
    )


def read_text_prompt(
    message: inference_pb2.GenerateRequest | inference_pb2.TokenizeRequest,
) -> tuple[str, str | Chat]:
    """The field that holds the prompt, and the prompt."""
    if message.HasField("text"):
        return "text", message.text
    if not message.HasField("chat"):
        raise InvalidRequest("The request has no prompt.", "prompt")
    if len(message.chat.messages) > MAX_MESSAGES:
        raise InvalidRequest(f"chat may hold at most {MAX_MESSAGES} messages.", "chat")
    if message.chat.template_kwargs.ByteSize() > MAX_TEMPLATE_KWARGS_BYTES:
        raise InvalidRequest(
            f"template_kwargs may hold at most {MAX_TEMPLATE_KWARGS_BYTES} bytes.",
            "template_kwargs",
        )
    try:
        template_kwargs = MessageToDict(message.chat.template_kwargs)
    except ValueError as error:
        raise InvalidRequest(
            "template_kwargs may hold only finite numbers.", "template_kwargs"
        ) from error
    turns = [Message(turn.role, turn.content, turn.name) for turn in message.chat.messages]
    return "chat", Chat(turns, template_kwargs)


def write_delta(
    delta: Delta, request: GenerationRequest, vocabulary: Vocabulary
) -> inference_pb2.GenerateResponse:
    route = delta.route
    response = inference_pb2.GenerateResponse(
        request_id=request.id,
        text=delta.text,
        output_ids=[token.id for token in delta.tokens],
        finish=_write_finish(delta.finish) if delta.finish else None,
        usage=inference_pb2.Usage(
            prompt_tokens=delta.prompt_tokens,
            completion_tokens=delta.completion_tokens,
            cached_tokens=route.cached_tokens,
        ),
        route=inference_pb2.RouteInfo(
            decode_worker=route.decode_worker,
            prefill_worker=route.prefill_worker,
            transferred_tokens=route.transferred_tokens,
            migrations=route.migrations,
            retractions=route.retractions,
            queue_seconds=route.queue_seconds,
            pull_seconds=route.pull_seconds,
        ),
    )
    if request.top_logprobs is not None:
        response.output_logprobs.extend(
            _write_logprobs(token, vocabulary) for token in delta.tokens
        )
    return response


def write_worker(worker: WorkerInfo) -> admin_pb2.WorkerInfo:
    fields = dataclasses.asdict(worker)
    fields["role"] = f"ROLE_{worker.role.upper()}"
    fields["state"] = f"STATE_{worker.state.upper()}"
    return admin_pb2.WorkerInfo(**fields)


def _write_finish(finish: Finish) -> inference_pb2.Finish:
    if finish.reason == "length":
        return inference_pb2.Finish(reason=inference_pb2.Finish.REASON_LENGTH)
    stopped = inference_pb2.Finish.REASON_STOP
    if isinstance(finish.matched, str):
        return inference_pb2.Finish(reason=stopped, matched_text=finish.matched)
    return inference_pb2.Finish(reason=stopped, matched_token_id=finish.matched)


def _write_logprobs(token: SampledToken, vocabulary: Vocabulary) -> inference_pb2.PositionLogprobs:
    def entry(token_id: int, logprob: float) -> inference_pb2.TokenLogprob:
        return inference_pb2.TokenLogprob(
            token_id=token_id, logprob=logprob, token_bytes=vocabulary.bytes_of(token_id)
        )

    return inference_pb2.PositionLogprobs(
        chosen=entry(token.id, token.logprob), top=[entry(*top) for top in token.top_logprobs]
    )


def _if_set(message: ProtoMessage, field: str) -> Any:
    return getattr(message, field) if message.HasField(field) else None


def _refuse_unknown_fields(message: ProtoMessage) -> None:
    """protobuf would let a newer client's option pass unnoticed."""
    size = message.ByteSize()
    message.DiscardUnknownFields()
    if message.ByteSize() != size:
        raise InvalidRequest("The request sets a field that this version of kvrelay does not have.")
