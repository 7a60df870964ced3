"""The request of SGLang's `/generate`."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from kvrelay.core.sampling_params import ProcessorCall
from kvrelay_router.core.constraints import processor_call
from kvrelay_router.core.field_checks import invalid
from kvrelay_router.core.request import (
    MAX_TOP_LOGPROBS,
    FieldNames,
    HiddenStates,
    InferenceRequest,
    LogprobOptions,
    Prompt,
)
from kvrelay_router.core.request_state import RequestKind
from kvrelay_router.core.vectors import read_input_embeds
from kvrelay_router.entrypoints.http.fields import (
    Each,
    Items,
    MediaDataFields,
    SglangPromptFields,
    TokenIds,
    example,
    is_batch,
    limited,
    listed_prompts,
)
from kvrelay_router.entrypoints.http.handler import GenerationBody
from kvrelay_router.entrypoints.http.sampling_fields import SamplingFields

_DEFAULT_MAX_NEW_TOKENS = 128
_HIDDEN_STATES: dict[bool | str, HiddenStates] = {True: "all", "last": "last"}

_Wanted = bool | Literal["last"]
_Rows = Items[Annotated[Items[float], Field(json_schema_extra={"minItems": 1})]]


class GenerateSampling(SamplingFields):
    elsewhere: ClassVar[Mapping[str, str]] = {
        "max_tokens": "sampling_params.max_new_tokens",
        "min_tokens": "sampling_params.min_new_tokens",
        "seed": "sampling_params.sampling_seed",
        "include_stop_str_in_output": "sampling_params.no_stop_trim",
    }

    max_new_tokens: int | None = limited("Default: 128, or as many as fit.", 0)
    min_new_tokens: int | None = limited("No stop ends an answer this short.", 0)
    sampling_seed: int | None = Field(None, description="Default: a random one.")

    def request_options(self, processor: str | None) -> dict[str, Any]:
        """As keyword arguments of `InferenceRequest`."""
        return {
            **self.generation_options(self.sampling_seed, processor),
            "max_tokens": self.max_new_tokens,
            "default_max_tokens": _DEFAULT_MAX_NEW_TOKENS,
            "min_tokens": self.min_new_tokens or 0,
        }


class GenerateBody(GenerationBody, SglangPromptFields, MediaDataFields):
    api = "generate"
    model_config = example(
        "text",
        "input_ids",
        "input_embeds",
        text="The capital of France is",
        sampling_params={"max_new_tokens": 8},
    )
    neutral: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "return_routed_experts": (False,),
        "audio_data": ([],),
        "log_metrics": (True,),
    }
    elsewhere: ClassVar[Mapping[str, str]] = {
        **{name: f"sampling_params.{name}" for name in GenerateSampling.model_fields},
        **GenerateSampling.elsewhere,
        "prompt": "text",
    }

    text: str | Items[str] | None = Field(
        None, description="The prompt. Or input_ids or input_embeds."
    )
    input_ids: TokenIds | Items[TokenIds] | None = None
    input_embeds: _Rows | Items[_Rows] | None = Field(
        None, description="A row of hidden_size numbers in the place of each token."
    )
    sampling_params: GenerateSampling | Each[GenerateSampling] | None = None
    custom_logit_processor: str | Each[str] | None = Field(
        None, description="A name registered with --logit-processor."
    )
    return_logprob: bool | Each[bool] | None = None
    logprob_start_len: int | Each[int] | None = limited(
        "List the prompt's logprobs from this position. Default, or -1: its last.", -1
    )
    top_logprobs_num: int | Each[int] | None = limited(
        "Alternatives at each position.", 0, MAX_TOP_LOGPROBS
    )
    token_ids_logprob: TokenIds | Each[TokenIds] | None = Field(
        None, description="Tokens to list at each position."
    )
    return_text_in_logprobs: bool | None = None
    temp_scaled_logprobs: bool | Each[bool] | None = Field(
        None, description="Divide the logits by the temperature before taking logprobs."
    )
    top_p_normalized_logprobs: bool | Each[bool] | None = Field(
        None, description="Renormalize logprobs over the tokens that top_p keeps."
    )
    return_hidden_states: _Wanted | Each[_Wanted] | None = Field(
        None, description='Those of the prompt and the answer, or only the "last".'
    )

    @property
    def holds_batch(self) -> bool:
        field, prompt = self._prompt()
        if field == "input_embeds":
            return bool(prompt and prompt[0]) and isinstance(prompt[0][0], list)
        return is_batch(prompt)

    def to_requests(self) -> list[InferenceRequest]:
        field, prompt = self._prompt()
        prompts: Sequence[Prompt]
        if field == "input_embeds":
            matrices: Any = listed_prompts(field, prompt if self.holds_batch else [prompt])
            prompts = list(map(read_input_embeds, matrices))
        else:
            prompts = listed_prompts(field, prompt)
        count = len(prompts)
        names = FieldNames(field, logprobs="return_logprob", top_logprobs="top_logprobs_num")
        return [
            InferenceRequest(
                kind=RequestKind.GENERATE,
                names=names,
                prompt=each,
                logprobs=logprobs,
                hidden_states=_HIDDEN_STATES.get(states),
                **labels,
                **options,
                **media,
            )
            for each, labels, logprobs, states, options, media in zip(
                prompts,
                self.prompt_options(count, is_batch=self.holds_batch),
                self._logprob_options(count),
                self.for_each("return_hidden_states", count),
                self._request_options(count),
                self.media_of_prompts(count, is_batch=self.holds_batch),
                strict=True,
            )
        ]

    def for_each(self, field: str, count: int) -> list[Any]:
        if field == "token_ids_logprob" and not is_batch(self.token_ids_logprob or []):
            return [self.token_ids_logprob] * count
        return super().for_each(field, count)

    def _prompt(self) -> tuple[str, Any]:
        return self.only_one_of("text", "input_ids", "input_embeds")

    def _request_options(self, count: int) -> list[dict[str, Any]]:
        defaults = GenerateSampling.model_construct()
        # Parameters that the prompts share, a large grammar perhaps, are checked only once.
        checked: dict[tuple[int, bool], dict[str, Any]] = {}
        options = []
        for params, processor in zip(
            self.for_each("sampling_params", count),
            self.for_each("custom_logit_processor", count),
            strict=True,
        ):
            key = id(params), bool(processor)
            if key not in checked:
                checked[key] = (params or defaults).request_options(processor)
            options.append(_with_processor(checked[key], processor))
        return options

    def _logprob_options(self, count: int) -> list[LogprobOptions | None]:
        wanted = self.for_each("return_logprob", count)
        tops = self.for_each("top_logprobs_num", count)
        token_ids = self.for_each("token_ids_logprob", count)
        scaled = self.for_each("temp_scaled_logprobs", count)
        normalized = self.for_each("top_p_normalized_logprobs", count)
        starts = [
            -1 if each is None else each for each in self.for_each("logprob_start_len", count)
        ]
        if min(starts) < -1:
            raise invalid("logprob_start_len", "must be at least -1")
        # The position that SGLang lists first has no logprob, so scoring starts at the next.
        scored_from = [start + 1 or None for start in starts]
        for field, values in (
            ("top_logprobs_num", tops),
            ("token_ids_logprob", token_ids),
            ("temp_scaled_logprobs", scaled),
            ("top_p_normalized_logprobs", normalized),
        ):
            if any(values) and not any(wanted):
                raise invalid(field, "needs return_logprob")
        return [
            LogprobOptions(
                top=tops[item] or 0,
                token_ids=token_ids[item] or (),
                prompt_start=scored_from[item],
                temperature_scaled=bool(scaled[item]),
                top_p_normalized=bool(normalized[item]),
            )
            if wanted[item]
            else None
            for item in range(count)
        ]


def _with_processor(options: dict[str, Any], name: str | None) -> dict[str, Any]:
    """Under another name, with the parameters that have been checked already."""
    sampling = options["sampling"]
    if not name or name == sampling["processor"].name:
        return options
    processor_call("custom_logit_processor", name, "custom_params", None)  # checks the name
    call = ProcessorCall(name, sampling["processor"].parameters)
    return {**options, "sampling": {**sampling, "processor": call}}
