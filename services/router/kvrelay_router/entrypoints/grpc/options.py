"""Reads the groups of options in a `GenerateRequest`."""

from typing import Any

from google.protobuf.message import Message as ProtoMessage

from kvrelay.rpc.convert import sampling_options_in
from kvrelay.v1 import inference_pb2
from kvrelay_router.core import constraints
from kvrelay_router.core.constraints import Constraint
from kvrelay_router.core.request import (
    HiddenStates,
    LogprobOptions,
    SamplingOverrides,
    sampling_overrides,
)
from kvrelay_router.core.truncation import Side, Truncation

_SIDES: dict[int, Side] = {
    inference_pb2.TRUNCATION_SIDE_LEFT: "left",
    inference_pb2.TRUNCATION_SIDE_RIGHT: "right",
}


def read_sampling(message: inference_pb2.SamplingParams) -> SamplingOverrides:
    processor = message.logit_processor
    return sampling_overrides(
        sampling_options_in(message),
        seed=if_set(message, "seed"),
        logit_bias=message.logit_bias,
        processor=constraints.processor_call(
            "logit_processor.name",
            processor.name,
            "logit_processor.parameters_json",
            processor.parameters_json,
        ),
    )


def read_constraint(message: inference_pb2.Constraint) -> Constraint | None:
    match message.WhichOneof("kind"):
        case "json_schema":
            return constraints.schema_constraint("constraint.json_schema", message.json_schema)
        case "regex":
            return constraints.regex_constraint("constraint.regex", message.regex)
        case "ebnf":
            return constraints.ebnf_constraint("constraint.ebnf", message.ebnf)
        case "choices":
            return constraints.choices_constraint("constraint.choices", message.choices.values)
    return None


def read_logprobs(message: inference_pb2.LogprobOptions) -> LogprobOptions:
    start = max(message.prompt_start, 1) if message.HasField("prompt_start") else None
    return LogprobOptions(
        top=message.top,
        token_ids=message.token_ids,
        prompt_start=start,
        temperature_scaled=message.temperature_scaled,
        top_p_normalized=message.top_p_normalized,
    )


def read_hidden_states(message: inference_pb2.GenerateRequest) -> HiddenStates | None:
    if not message.HasField("hidden_states"):
        return None
    return "all" if message.hidden_states.prompt else "output"


def read_truncation(message: Any, default: Side = "left") -> Truncation | None:
    """Of any request that runs the model."""
    if not message.HasField("truncate_prompt_tokens"):
        return None
    return Truncation(message.truncate_prompt_tokens, _SIDES.get(message.truncation_side, default))


def if_set(message: ProtoMessage, field: str) -> Any:
    return getattr(message, field) if message.HasField(field) else None
