"""Converts prompts and options to protobuf requests. The server checks their ranges."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, cast

from kvrelay.client.chat_fields import json_text, message_fields, tool_choice_fields, tool_fields
from kvrelay.client.media import media_list_fields
from kvrelay.client.options import InputEmbeds, Messages, Prompt, PromptOptions
from kvrelay.core.sampling_params import SAMPLING_OPTIONS
from kvrelay.errors import InvalidRequest
from kvrelay.v1.inference_pb2 import GenerateRequest, TokenizeRequest

_CONSTRAINTS = ("json_schema", "regex", "ebnf", "choices")
_SAMPLING_FIELDS = (
    *SAMPLING_OPTIONS,
    "max_new_tokens",
    "min_new_tokens",
    "stop_token_ids",
    "ignore_eos",
)


def _unchanged(value: Any) -> Any:
    return value


def _strings(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


# For each option: its field in a GenerateRequest, and the field's value. `None` sets nothing.
FIELDS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    **{name: (f"sampling.{name}", _unchanged) for name in _SAMPLING_FIELDS},
    "stop": ("sampling.stop", _strings),
    "stop_regex": ("sampling.stop_regex", _strings),
    "bad_words": ("sampling.bad_words", _strings),
    "allowed_token_ids": ("sampling.allowed_token_ids", lambda ids: {"ids": ids}),
    "truncate_prompt_tokens": ("truncate_prompt_tokens", _unchanged),
    "truncation_side": ("truncation_side", lambda side: f"TRUNCATION_SIDE_{str(side).upper()}"),
    "sampling_seed": ("sampling.seed", lambda seed: operator.index(seed) % 2**64),
    "logit_bias": (
        "sampling.logit_bias",
        lambda bias: {int(id): by for id, by in dict(bias).items()},
    ),
    "custom_logit_processor": ("sampling.logit_processor.name", _unchanged),
    "custom_params": ("sampling.logit_processor.parameters_json", json_text),
    "json_schema": ("constraint.json_schema", json_text),
    "regex": ("constraint.regex", _unchanged),
    "ebnf": ("constraint.ebnf", _unchanged),
    "choices": ("constraint.choices.values", _strings),
    "return_logprob": ("logprobs", lambda wanted: {} if wanted else None),
    "top_logprobs_num": ("logprobs.top", lambda count: count or None),
    "token_ids_logprob": ("logprobs.token_ids", lambda ids: list(ids) or None),
    "logprob_start_len": ("logprobs.prompt_start", lambda start: None if start == -1 else start),
    "temp_scaled_logprobs": ("logprobs.temperature_scaled", lambda wanted: wanted or None),
    "top_p_normalized_logprobs": ("logprobs.top_p_normalized", lambda wanted: wanted or None),
    "return_hidden_states": ("hidden_states", lambda wanted: {} if wanted else None),
    "return_prompt_hidden_states": ("hidden_states.prompt", lambda wanted: wanted or None),
    "skip_special_tokens": ("text_options.keep_special_tokens", operator.not_),
    "spaces_between_special_tokens": ("text_options.spaces_between_special_tokens", _unchanged),
    "no_stop_trim": ("text_options.keep_stop", _unchanged),
    "chat_template_kwargs": ("chat.template_kwargs", dict),
    "continue_final_message": ("chat.continue_final_message", _unchanged),
    "tools": ("chat.tools", lambda tools: [tool_fields(tool) for tool in tools]),
    "tool_choice": ("chat.tool_choice", tool_choice_fields),
    "parallel_tool_calls": ("chat.single_tool_call", operator.not_),
    "separate_reasoning": ("chat.reasoning_in_text", operator.not_),
    "image_data": ("media", lambda given: media_list_fields("image", given)),
    "video_data": ("media", lambda given: media_list_fields("video", given)),
    "media_options": ("media_options_json", json_text),
    "model": ("model", _unchanged),
    "rid": ("request_id", _unchanged),
    "cache_salt": ("cache_salt", _unchanged),
    "priority": ("priority", _unchanged),
    "lora_path": ("adapter", _unchanged),
}


def generate_request(prompt: Prompt, options: Mapping[str, Any], n: int = 1) -> GenerateRequest:
    """`options` come from `merge_options`."""
    with invalid_argument("prompt"):
        request = GenerateRequest(**_prompt_field(prompt))
    if len(constraints := [name for name in _CONSTRAINTS if name in options]) > 1:
        raise InvalidRequest(f"Set only one of {' and '.join(constraints)}.", constraints[1])
    with invalid_argument("n"):
        request.sampling.n = n
    for name, value in options.items():
        if name != "timeout":
            _set_option(request, name, value)
    return request


def tokenize_request(prompt: Prompt, options: Mapping[str, Any]) -> TokenizeRequest:
    if others := options.keys() - PromptOptions.__optional_keys__:
        raise InvalidRequest(f"tokenize has no option {min(others)}.", min(others))
    request = generate_request(prompt, options)
    if request.WhichOneof("prompt") not in ("text", "chat"):
        raise InvalidRequest("Only text and messages can be tokenized.", "prompt")
    return TokenizeRequest(**prompt_fields(request))


def prompt_fields(request: GenerateRequest) -> dict[str, Any]:
    """The prompt and its media, which the other calls' requests hold under the same names."""
    names = (str(request.WhichOneof("prompt")), "media", "media_options_json")
    return {name: getattr(request, name) for name in names}


def _prompt_field(prompt: Prompt) -> dict[str, Any]:
    if isinstance(prompt, str):
        return {"text": prompt}
    if isinstance(prompt, InputEmbeds):
        rows = prompt.rows.tolist() if hasattr(prompt.rows, "tolist") else prompt.rows
        return {"input_embeds": {"rows": [{"values": list(row)} for row in rows]}}
    is_list = isinstance(prompt, Sequence) and not isinstance(prompt, bytes)
    if not is_list or (prompt and isinstance(prompt[0], str | list)):
        raise TypeError("give text, a list of token ids or of messages, or use generate_batch")
    if prompt and isinstance(prompt[0], Mapping):
        return {"chat": {"messages": [message_fields(turn) for turn in cast(Messages, prompt)]}}
    return {"input_ids": {"ids": prompt}}


def _set_option(request: GenerateRequest, name: str, value: Any) -> None:
    if name == "n":
        raise InvalidRequest("n is not an option: for several answers, call sample().", name)
    if name not in FIELDS:
        raise InvalidRequest(f"There is no option {name}.", name)
    path, convert = FIELDS[name]
    if path.startswith("chat.") and not request.HasField("chat"):
        raise InvalidRequest(f"{name} needs a prompt of messages.", name)
    with invalid_argument(name):
        if (nested := convert(value)) is not None:
            for field in reversed(path.split(".")):
                nested = {field: nested}
            request.MergeFrom(GenerateRequest(**nested))


@contextlib.contextmanager
def invalid_argument(name: str) -> Iterator[None]:
    """Reports a value that cannot be converted as an `InvalidRequest` about `name`."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise InvalidRequest(f"{name} is not valid: {error}", name) from None
