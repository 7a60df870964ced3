"""Converts between the public protobuf messages and the router's own types."""

import dataclasses
from collections.abc import MutableSequence

from google.protobuf.message import Message as ProtoMessage

from kvrelay.errors import InvalidRequest
from kvrelay.sampling.params import SampledToken
from kvrelay.text.chat import Chat
from kvrelay.text.vocabulary import Vocabulary
from kvrelay.v1 import admin_pb2, inference_pb2
from kvrelay_router.answer import Delta, Finish, PromptReport
from kvrelay_router.cluster import Route, WorkerInfo
from kvrelay_router.float_rows import as_vector, read_input_embeds
from kvrelay_router.grpc_chat import read_chat
from kvrelay_router.grpc_media import read_media
from kvrelay_router.grpc_options import (
    if_set,
    read_constraint,
    read_hidden_states,
    read_logprobs,
    read_sampling,
)
from kvrelay_router.options import (
    Length,
    Stops,
    TextOptions,
)
from kvrelay_router.request import (
    FieldNames,
    GenerationRequest,
    Prompt,
    TokenizeRequest,
    new_request_id,
)

# A response with the route that it tells, and its parts that are slow to look up.
_Reusable = tuple[Route, inference_pb2.GenerateResponse, MutableSequence[int], inference_pb2.Usage]


def read_request(message: inference_pb2.GenerateRequest) -> GenerationRequest:
    """Repeated fields are not copied: their lengths have yet to be checked."""
    refuse_unknown_fields(message)
    prompt: Prompt
    if message.HasField("input_ids"):
        field, prompt = "input_ids", message.input_ids.ids
    elif message.HasField("input_embeds"):
        rows = [row.values for row in message.input_embeds.rows]
        field, prompt = "input_embeds", read_input_embeds(rows)
    else:
        field, prompt = read_text_prompt(message)
    sampling, text = message.sampling, message.text_options
    return GenerationRequest(
        names=FieldNames(
            prompt=field,
            max_new_tokens="max_new_tokens",
            min_new_tokens="min_new_tokens",
            logprobs="logprobs",
            top_logprobs="logprobs.top",
            logprob_token_ids="logprobs.token_ids",
            prompt_start="logprobs.prompt_start",
            processor="logit_processor",
            id="request_id",
            adapter="adapter",
            hidden_states="hidden_states",
        ),
        prompt=prompt,
        id=message.request_id or new_request_id(),
        model=message.model,
        cache_salt=message.cache_salt,
        adapter=message.adapter,
        priority=message.priority,
        n=sampling.n if sampling.HasField("n") else 1,
        length=Length(most=if_set(sampling, "max_new_tokens"), least=sampling.min_new_tokens),
        sampling=read_sampling(sampling),
        stops=Stops(
            strings=sampling.stop, token_ids=sampling.stop_token_ids, ignore_eos=sampling.ignore_eos
        ),
        text=TextOptions(
            keep_special_tokens=text.keep_special_tokens,
            spaces_between_special_tokens=text.spaces_between_special_tokens,
            keep_stop=text.keep_stop,
        ),
        constraint=read_constraint(message.constraint),
        logprobs=read_logprobs(message.logprobs) if message.HasField("logprobs") else None,
        hidden_states=read_hidden_states(message),
        **read_media(message),
    )


def read_tokenize(message: inference_pb2.TokenizeRequest) -> TokenizeRequest:
    field, prompt = read_text_prompt(message)
    return TokenizeRequest(names=FieldNames(field), prompt=prompt, **read_media(message))


def read_text_prompt(
    message: inference_pb2.GenerateRequest | inference_pb2.TokenizeRequest | inference_pb2.Input,
) -> tuple[str, str | Chat]:
    """The field that holds the prompt, and the prompt."""
    if message.HasField("text"):
        return "text", message.text
    if not message.HasField("chat"):
        raise InvalidRequest("The request has no prompt.", "prompt")
    return "chat", read_chat(message.chat)


def write_delta(delta: Delta, vocabulary: Vocabulary) -> inference_pb2.GenerateResponse:
    route = delta.route
    response = inference_pb2.GenerateResponse(
        request_id=delta.request.id,
        index=delta.answer_index,
        text=delta.text,
        reasoning_content=delta.reasoning,
        tool_calls=[
            inference_pb2.ToolCallDelta(
                index=part.position, id=part.id, name=part.name, arguments_json=part.arguments
            )
            for part in delta.calls
        ],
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
            verify_steps=route.verify_steps,
        ),
        weight_version=route.weight_version,
        output_hidden_states=map(_write_vector, delta.hidden_states),
    )
    if delta.prompt and delta.choice == 0:
        response.prompt_hidden_states.extend(map(_write_vector, delta.prompt.hidden_states))
    if logprobs := delta.request.logprobs:
        response.output_logprobs.extend(
            _write_logprobs(token, vocabulary) for token in delta.tokens
        )
        if delta.prompt and delta.choice == 0 and logprobs.prompt_start:
            _write_prompt_logprobs(delta.prompt, vocabulary, response.prompt_logprobs)
    return response


class PlainResponses:
    """Words one call's plain deltas. Changing a message costs a fraction of building one."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._latest: dict[int, _Reusable] = {}  # by the answer's index

    def write(self, delta: Delta) -> inference_pb2.GenerateResponse:
        """The result must be sent before the next call."""
        latest = self._latest.get(delta.answer_index)
        if latest is None or latest[0] is not delta.route:
            response = write_delta(delta, self._vocabulary)
            parts = response.output_ids, response.usage
            self._latest[delta.answer_index] = delta.route, response, *parts
            return response
        _, response, output_ids, usage = latest
        response.text = delta.text
        output_ids[:] = [token.id for token in delta.tokens]
        usage.completion_tokens = delta.completion_tokens
        return response


def write_worker(worker: WorkerInfo) -> admin_pb2.WorkerInfo:
    fields = dataclasses.asdict(worker)
    fields["role"] = f"ROLE_{worker.role.upper()}"
    fields["state"] = f"STATE_{worker.state.upper()}"
    return admin_pb2.WorkerInfo(**fields)


def _write_vector(data: bytes) -> inference_pb2.Vector:
    return inference_pb2.Vector(values=as_vector(data).tolist())


def _write_prompt_logprobs(
    prompt: PromptReport, vocabulary: Vocabulary, message: inference_pb2.PromptLogprobs
) -> None:
    message.start = prompt.scored_from
    message.positions.extend(_write_logprobs(token, vocabulary) for token in prompt.scores)
    if (normalized := prompt.normalized_logprob) is not None:
        message.normalized_logprob = normalized


def _write_finish(finish: Finish) -> inference_pb2.Finish:
    reason = f"REASON_{finish.reason.upper()}"
    if isinstance(finish.matched, str):
        return inference_pb2.Finish(reason=reason, matched_text=finish.matched)
    return inference_pb2.Finish(reason=reason, matched_token_id=finish.matched)


def _write_logprobs(token: SampledToken, vocabulary: Vocabulary) -> inference_pb2.PositionLogprobs:
    def entry(token_id: int, logprob: float) -> inference_pb2.TokenLogprob:
        return inference_pb2.TokenLogprob(
            token_id=token_id, logprob=logprob, token_bytes=vocabulary.bytes_of(token_id)
        )

    return inference_pb2.PositionLogprobs(
        chosen=entry(token.id, token.logprob),
        top=[entry(*top) for top in token.top_logprobs],
        requested=[entry(*asked) for asked in token.asked_logprobs],
    )


def refuse_unknown_fields(message: ProtoMessage) -> None:
    """protobuf would let a newer client's option pass unnoticed."""
    size = message.ByteSize()
    message.DiscardUnknownFields()
    if message.ByteSize() != size:
        raise InvalidRequest("The request sets a field that this version of kvrelay does not have.")
