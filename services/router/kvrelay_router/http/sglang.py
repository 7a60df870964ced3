"""SGLang's `/generate`: its request and its cumulative replies."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import Field

from kvrelay.errors import InvalidRequest
from kvrelay.text.vocabulary import Vocabulary
from kvrelay_router.answer import Delta
from kvrelay_router.generation import ServedModel
from kvrelay_router.http.body import Items, TokenIds, is_batch, single_prompt
from kvrelay_router.http.exchange import GenerationBody, Reply
from kvrelay_router.http.sampling_fields import SamplingFields
from kvrelay_router.metrics import RequestMeter
from kvrelay_router.request import FieldNames, GenerationRequest, new_request_id

_DEFAULT_MAX_NEW_TOKENS = 128

_Logprob = tuple[float, int, str | None]


class GenerateSampling(SamplingFields):
    neutral: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **SamplingFields.neutral,
        "min_new_tokens": (0,),
    }
    elsewhere: ClassVar[Mapping[str, str]] = {
        "max_tokens": "sampling_params.max_new_tokens",
        "seed": "sampling_params.sampling_seed",
    }

    max_new_tokens: int | None = Field(None, description="Default: 128, or as many as fit.")
    sampling_seed: int | None = Field(None, description="Default: a random one.")


class GenerateBody(GenerationBody):
    api = "generate"
    neutral: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "logprob_start_len": (-1,),
        "token_ids_logprob": ([],),
        "return_hidden_states": (False,),
        "return_routed_experts": (False,),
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
    sampling_params: GenerateSampling | None = None
    return_logprob: bool | None = None
    top_logprobs_num: int | None = Field(None, description="Alternatives at each position.")
    return_text_in_logprobs: bool | None = None
    rid: str | None = Field(None, description="Names the request in replies and logs.")
    cache_salt: str | None = Field(None, description="Cached KV is shared only within a salt.")

    def to_request(self) -> GenerationRequest:
        field, prompt = self._prompt()
        sampling = self.sampling_params or GenerateSampling.model_construct()
        if self.top_logprobs_num and not self.return_logprob:
            raise InvalidRequest("top_logprobs_num needs return_logprob.", "top_logprobs_num")
        return GenerationRequest(
            names=FieldNames(field, "max_new_tokens", "top_logprobs_num"),
            prompt=single_prompt(field, prompt),
            id=self.rid or new_request_id(),
            cache_salt=self.cache_salt,
            max_new_tokens=sampling.max_new_tokens,
            default_max_new_tokens=_DEFAULT_MAX_NEW_TOKENS,
            seed=sampling.sampling_seed,
            top_logprobs=(self.top_logprobs_num or 0) if self.return_logprob else None,
            **sampling.sampling_options(),
        )

    def reply(self, request: GenerationRequest, model: ServedModel, meter: RequestMeter) -> Reply:
        labels = model.tokenizer.vocabulary if self.return_text_in_logprobs else None
        return _GenerateReply(request, meter, labels, in_batch=is_batch(self._prompt()[1]))

    def _prompt(self) -> tuple[str, str | list[Any]]:
        if self.text is not None and self.input_ids is None:
            return "text", self.text
        if self.input_ids is not None and self.text is None:
            return "input_ids", self.input_ids
        raise InvalidRequest("Send exactly one of text and input_ids.", "text")


class _GenerateReply:
    def __init__(
        self,
        request: GenerationRequest,
        meter: RequestMeter,
        labels: Vocabulary | None,
        *,
        in_batch: bool,
    ) -> None:
        self._request = request
        self._meter = meter
        self._labels = labels
        self._in_batch = in_batch
        self._text = ""
        self._output_ids: list[int] = []
        self._logprobs: list[_Logprob] = []
        self._top_logprobs: list[list[_Logprob]] = []

    def events(self, delta: Delta) -> list[dict[str, Any]]:
        event = self._so_far(delta)
        if self._in_batch:
            event["index"] = 0
        return [event]

    def whole(self, answer: Delta) -> Any:
        body = self._so_far(answer)
        return [body] if self._in_batch else body

    def _so_far(self, delta: Delta) -> dict[str, Any]:
        self._text += delta.text
        self._output_ids += [token.id for token in delta.tokens]
        meta_info = self._meta_info(delta)
        if self._request.top_logprobs is not None:
            self._logprobs += [self._logprob(token.id, token.logprob) for token in delta.tokens]
            meta_info["output_token_logprobs"] = self._logprobs
        if self._request.top_logprobs:
            for token in delta.tokens:
                self._top_logprobs.append([self._logprob(*top) for top in token.top_logprobs])
            meta_info["output_top_logprobs"] = self._top_logprobs
        return {"text": self._text, "output_ids": self._output_ids, "meta_info": meta_info}

    def _logprob(self, token_id: int, logprob: float) -> _Logprob:
        return logprob, token_id, self._labels.label_of(token_id) if self._labels else None

    def _meta_info(self, delta: Delta) -> dict[str, Any]:
        route = delta.route
        return {
            "id": self._request.id,
            "finish_reason": _finish_reason(delta),
            "prompt_tokens": delta.prompt_tokens,
            "completion_tokens": delta.completion_tokens,
            "cached_tokens": route.cached_tokens,
            "transferred_tokens": route.transferred_tokens,
            "prefill_worker": route.prefill_worker,
            "decode_worker": route.decode_worker,
            "migrations": route.migrations,
            "num_retractions": route.retractions,
            "e2e_latency": self._meter.latest_token_seconds,
            "time_stats": {
                "queue_seconds": route.queue_seconds,
                "pull_seconds": route.pull_seconds,
                "first_token_seconds": self._meter.first_token_seconds,
                "total_seconds": self._meter.latest_token_seconds,
            },
        }


def _finish_reason(delta: Delta) -> dict[str, Any] | None:
    if delta.finish is None:
        return None
    if delta.finish.reason == "length":
        return {"type": "length", "length": delta.completion_tokens}
    return {"type": "stop", "matched": delta.finish.matched}
