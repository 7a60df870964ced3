"""The request of SGLang's `/generate`."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import Field

from kvrelay.errors import InvalidRequest
from kvrelay_router.constraints import only_constraint
from kvrelay_router.field_checks import invalid
from kvrelay_router.generation import ServedModel
from kvrelay_router.http.body import Items, TokenIds, is_batch, listed_prompts
from kvrelay_router.http.exchange import GenerationBody, Reply
from kvrelay_router.http.sampling_fields import SamplingFields
from kvrelay_router.http.sglang_replies import GenerateReply
from kvrelay_router.metrics import RequestMeter
from kvrelay_router.options import Length, LogprobOptions
from kvrelay_router.request import MAX_BATCH_PROMPTS, FieldNames, GenerationRequest, new_request_id

_DEFAULT_MAX_NEW_TOKENS = 128

Value = TypeVar("Value")
# One for each prompt of a batch.
Each = Annotated[list[Value | None], Field(fail_fast=True, max_length=MAX_BATCH_PROMPTS)]


class GenerateSampling(SamplingFields):
    elsewhere: ClassVar[Mapping[str, str]] = {
        "max_tokens": "sampling_params.max_new_tokens",
        "min_tokens": "sampling_params.min_new_tokens",
        "seed": "sampling_params.sampling_seed",
        "include_stop_str_in_output": "sampling_params.no_stop_trim",
    }

    max_new_tokens: int | None = Field(None, description="Default: 128, or as many as fit.")
    min_new_tokens: int | None = Field(None, description="No stop ends an answer this short.")
    sampling_seed: int | None = Field(None, description="Default: a random one.")

    def request_options(self, processor: str | None) -> dict[str, Any]:
        """As keyword arguments of `GenerationRequest`."""
        return {
            "n": self.answers_per_prompt(),
            "length": Length(
                most=self.max_new_tokens,
                default_most=_DEFAULT_MAX_NEW_TOKENS,
                least=self.min_new_tokens or 0,
            ),
            "sampling": self.to_sampling(self.sampling_seed, processor),
            "stops": self.to_stops(),
            "text": self.to_text_options(),
            "constraint": only_constraint(self.to_constraints()),
        }


class GenerateBody(GenerationBody):
    api = "generate"
    neutral: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "return_hidden_states": (False,),
        "return_routed_experts": (False,),
        "temp_scaled_logprobs": (False,),
        "top_p_normalized_logprobs": (False,),
        "image_data": ([],),
        "video_data": ([],),
        "audio_data": ([],),
        "lora_path": ("",),
        "priority": (0,),
        "log_metrics": (True,),
    }
    elsewhere: ClassVar[Mapping[str, str]] = {
        **{name: f"sampling_params.{name}" for name in GenerateSampling.model_fields},
        **GenerateSampling.elsewhere,
        "prompt": "text",
    }

    text: str | Items[str] | None = Field(None, description="The prompt. Or send input_ids.")
    input_ids: TokenIds | Items[TokenIds] | None = None
    sampling_params: GenerateSampling | Each[GenerateSampling] | None = None
    custom_logit_processor: str | Each[str] | None = Field(
        None, description="A name registered with --logit-processor."
    )
    return_logprob: bool | Each[bool] | None = None
    logprob_start_len: int | Each[int] | None = Field(
        None, description="List the prompt's logprobs from this position. Default, or -1: its last."
    )
    top_logprobs_num: int | Each[int] | None = Field(
        None, description="Alternatives at each position."
    )
    token_ids_logprob: TokenIds | Each[TokenIds] | None = Field(
        None, description="Tokens to list at each position."
    )
    return_text_in_logprobs: bool | None = None
    rid: str | Each[str] | None = Field(None, description="Names the request in replies and logs.")
    cache_salt: str | Each[str] | None = Field(
        None, description="Cached KV is shared only within a salt."
    )

    @property
    def holds_batch(self) -> bool:
        return is_batch(self._prompt()[1])

    def to_requests(self) -> list[GenerationRequest]:
        field, prompt = self._prompt()
        prompts = listed_prompts(field, prompt)
        count = len(prompts)
        names = FieldNames(
            field, "max_new_tokens", "min_new_tokens", "return_logprob", "top_logprobs_num"
        )
        return [
            GenerationRequest(
                names=names, prompt=each, id=rid, cache_salt=salt, logprobs=logprobs, **options
            )
            for each, rid, salt, logprobs, options in zip(
                prompts,
                self._ids(count),
                self._for_each("cache_salt", count),
                self._logprob_options(count),
                self._request_options(count),
                strict=True,
            )
        ]

    def reply(
        self, requests: Sequence[GenerationRequest], model: ServedModel, meter: RequestMeter
    ) -> Reply:
        labels = model.tokenizer.vocabulary if self.return_text_in_logprobs else None
        return GenerateReply(meter, labels, is_list=self.holds_batch or requests[0].n > 1)

    def _prompt(self) -> tuple[str, str | list[Any]]:
        if self.text is not None and self.input_ids is None:
            return "text", self.text
        if self.input_ids is not None and self.text is None:
            return "input_ids", self.input_ids
        raise InvalidRequest("Send exactly one of text and input_ids.", "text")

    def _for_each(self, field: str, count: int) -> list[Any]:
        """A field that holds one value for all the prompts, or a list with one for each."""
        value = getattr(self, field)
        if not isinstance(value, list) or (field == "token_ids_logprob" and not is_batch(value)):
            return [value] * count
        if len(value) != count:
            raise invalid(
                field, f"must list one value for each of {count} prompts, not {len(value)}"
            )
        return value

    def _ids(self, count: int) -> list[str]:
        if self.rid and isinstance(self.rid, str) and self.holds_batch:
            return [f"{self.rid}_{item}" for item in range(count)]
        return [rid or new_request_id() for rid in self._for_each("rid", count)]

    def _request_options(self, count: int) -> list[dict[str, Any]]:
        defaults = GenerateSampling.model_construct()
        # Parameters that the prompts share, a large grammar perhaps, are checked only once.
        checked: dict[tuple[int, str | None], dict[str, Any]] = {}
        options = []
        for params, processor in zip(
            self._for_each("sampling_params", count),
            self._for_each("custom_logit_processor", count),
            strict=True,
        ):
            key = id(params), processor
            if key not in checked:
                checked[key] = (params or defaults).request_options(processor)
            options.append(checked[key])
        return options

    def _logprob_options(self, count: int) -> list[LogprobOptions | None]:
        wanted = self._for_each("return_logprob", count)
        tops = self._for_each("top_logprobs_num", count)
        token_ids = self._for_each("token_ids_logprob", count)
        starts = [
            -1 if each is None else each for each in self._for_each("logprob_start_len", count)
        ]
        if min(starts) < -1:
            raise invalid("logprob_start_len", "must be at least -1")
        # The position that SGLang lists first has no logprob, so scoring starts at the next.
        scored_from = [start + 1 or None for start in starts]
        for field, values in (
            ("top_logprobs_num", tops),
            ("token_ids_logprob", token_ids),
            ("logprob_start_len", scored_from),
        ):
            if any(values) and not any(wanted):
                raise invalid(field, "needs return_logprob")
        return [
            LogprobOptions(top=top or 0, token_ids=ids or (), prompt_start=start) if wants else None
            for wants, top, ids, start in zip(wanted, tops, token_ids, scored_from, strict=True)
        ]
