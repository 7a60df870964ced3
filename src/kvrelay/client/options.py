"""The keyword arguments of the clients' calls. The names are SGLang's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypedDict, cast


@dataclass(frozen=True)
class InputEmbeds:
    """A prompt of rows that take the place of tokens' embeddings: lists, an array or a tensor."""

    rows: Any


Messages = Sequence[Mapping[str, Any]]  # as OpenAI's: {"role": "user", "content": "Hello"}
_Input = str | Sequence[int] | Messages
Prompt = _Input | InputEmbeds
Inputs = _Input | Sequence[_Input]

_ALIASES = {
    "max_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "seed": "sampling_seed",
    "adapter": "lora_path",
}


class _Timeout(TypedDict, total=False):
    timeout: float | None


class PromptOptions(_Timeout, total=False):
    """For every call that takes a prompt. `None` always means the default."""

    chat_template_kwargs: Mapping[str, Any] | None
    continue_final_message: bool | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    # A path, a URL, bytes, a PIL image or a processor's output, or a list of them.
    image_data: Any
    video_data: Any
    media_options: Mapping[str, Any] | None


class RerankOptions(_Timeout, total=False):
    """For every call that runs the model."""

    model: str | None
    rid: str | None
    cache_salt: str | None
    priority: int | None
    lora_path: str | None  # the name of a loaded adapter
    adapter: str | None  # the same
    truncate_prompt_tokens: int | None
    truncation_side: Literal["left", "right"] | None


class ClassifyOptions(PromptOptions, RerankOptions, total=False):
    """For every call that runs the model on a prompt."""


class EmbedOptions(ClassifyOptions, total=False):
    dimensions: int | None


class ScoreOptions(ClassifyOptions, total=False):
    """For every call that can give logprobs."""

    logprob_start_len: int | None
    top_logprobs_num: int | None
    token_ids_logprob: Sequence[int] | None


class Options(ScoreOptions, total=False):
    """For every call that generates."""

    max_new_tokens: int | None
    min_new_tokens: int | None
    stop: str | Sequence[str] | None
    stop_regex: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None

    # The options that SamplingParams declares, repeated for type checkers and editors.
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    frequency_penalty: float | None
    presence_penalty: float | None
    repetition_penalty: float | None

    sampling_seed: int | None
    logit_bias: Mapping[int, float] | None
    allowed_token_ids: Sequence[int] | None
    bad_words: Sequence[str] | None
    custom_logit_processor: str | None
    custom_params: Mapping[str, Any] | None

    json_schema: str | Mapping[str, Any] | None
    regex: str | None
    ebnf: str | None
    choices: Sequence[str] | None

    return_logprob: bool | None
    temp_scaled_logprobs: bool | None
    top_p_normalized_logprobs: bool | None
    return_hidden_states: bool | None
    return_prompt_hidden_states: bool | None
    skip_special_tokens: bool | None
    spaces_between_special_tokens: bool | None
    no_stop_trim: bool | None
    parallel_tool_calls: bool | None
    separate_reasoning: bool | None

    # OpenAI's names for three of the above.
    max_tokens: int | None
    min_tokens: int | None
    seed: int | None


def merge_options(*layers: Mapping[str, Any] | None) -> Options:
    """Later layers win. The result has no alias and no `None`."""
    given = (item for layer in layers if layer for item in layer.items() if item[1] is not None)
    return cast(Options, {_ALIASES.get(name, name): value for name, value in given})
