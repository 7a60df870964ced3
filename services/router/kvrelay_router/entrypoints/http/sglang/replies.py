"""SGLang's `/generate` route and its replies, which are cumulative when it streams."""

from collections.abc import Sequence
from typing import Any

from kvrelay.core.sampling_params import Logprobs, SampledToken
from kvrelay_router.core.request import InferenceRequest, LogprobOptions
from kvrelay_router.core.vectors import PromptEmbeds, as_vector
from kvrelay_router.entrypoints.http import schemas
from kvrelay_router.entrypoints.http.handler import GenerationRoute, Reply
from kvrelay_router.entrypoints.http.serialization import JsonArray, sse_event
from kvrelay_router.entrypoints.http.sglang.generate import GenerateBody
from kvrelay_router.serving.metrics import RequestMeter
from kvrelay_router.serving.output_processor import Delta, PromptOutput
from kvrelay_router.serving.served_model import ServedModel
from kvrelay_router.tokenizer.vocabulary import Vocabulary

# JSON has no -inf, and null means "not scored". This is the lowest float32.
IMPOSSIBLE = -3.4028234663852886e38

_Json = dict[str, Any]
_Logprob = tuple[float | None, int, str | None]


class _LogprobLists:
    """The lists in `meta_info` for one side: "input" or "output"."""

    def __init__(self, side: str, options: LogprobOptions, labels: Vocabulary | None) -> None:
        self._side = side
        self._options = options
        self._labels = labels
        self._chosen, self._top, self._asked = JsonArray(), JsonArray(), JsonArray()

    def add_unscored(self, token_id: int) -> None:
        self._chosen.append(self._logprob(token_id, None))
        self._top.append(None)
        self._asked.append(None)

    def add(self, tokens: Sequence[SampledToken]) -> None:
        for token in tokens:
            self._chosen.append(self._logprob(token.id, token.logprob))
            if self._options.top:
                self._top.append(self._listed(token.top_logprobs))
            if self._options.token_ids:
                self._asked.append(self._listed(token.asked_logprobs))

    def fields(self) -> _Json:
        fields = {f"{self._side}_token_logprobs": self._chosen.encoded()}
        if self._options.top:
            fields[f"{self._side}_top_logprobs"] = self._top.encoded()
        if self._options.token_ids:
            fields[f"{self._side}_token_ids_logprobs"] = self._asked.encoded()
        return fields

    def _listed(self, logprobs: Logprobs) -> list[_Logprob]:
        return [self._logprob(*each) for each in logprobs]

    def _logprob(self, token_id: int, logprob: float | None) -> _Logprob:
        label = self._labels.label_of(token_id) if self._labels else None
        return _finite(logprob), token_id, label


class _AnswerSoFar:
    def __init__(self, options: LogprobOptions | None, labels: Vocabulary | None) -> None:
        self._options = options
        self._labels = labels
        self._text = ""
        self._output_ids: list[int] = []
        self._input_fields: _Json = {}
        self._states: list[bytes] = []
        self._output = _LogprobLists("output", options, labels) if options else None

    def extend(self, delta: Delta, meta_info: _Json) -> _Json:
        self._text += delta.text
        self._output_ids += [token.id for token in delta.tokens]
        if delta.prompt and self._options:
            self._input_fields = self._describe_prompt(delta, delta.prompt, self._options)
        if self._output:
            self._output.add(delta.tokens)
            meta_info |= self._input_fields | self._output.fields()
        if delta.request.hidden_states:
            self._states += [
                *(delta.prompt.hidden_states if delta.prompt else ()),
                *delta.hidden_states,
            ]
            if delta.finish:  # in every event, they would be sent as many times as there are tokens
                meta_info["hidden_states"] = _hidden_states(self._states, delta)
        return {"text": self._text, "output_ids": self._output_ids, "meta_info": meta_info}

    def _describe_prompt(
        self, delta: Delta, prompt: PromptOutput, options: LogprobOptions
    ) -> _Json:
        lists = _LogprobLists("input", options, self._labels)
        has_tokens = not isinstance(delta.request.prompt, PromptEmbeds)
        if has_tokens and prompt.scored_from <= len(prompt.token_ids):
            lists.add_unscored(prompt.token_ids[prompt.scored_from - 1])
        lists.add(prompt.scores)
        return {**lists.fields(), "normalized_prompt_logprob": _finite(prompt.normalized_logprob)}


class GenerateReply(Reply):
    def __init__(
        self,
        body: GenerateBody,
        requests: Sequence[InferenceRequest],
        model: ServedModel,
        meter: RequestMeter,
    ) -> None:
        self._meter = meter
        self._labels = None
        if body.return_text_in_logprobs:
            self._labels = model.tokenizer_for("return_text_in_logprobs").vocabulary
        self._is_list = body.holds_batch or requests[0].n > 1
        self._has_text = model.tokenizer is not None
        self._unfinished: dict[int, _AnswerSoFar] = {}

    def events(self, delta: Delta) -> bytes:
        event = self._so_far(delta)
        if self._is_list:
            event["index"] = delta.answer_index
        return sse_event(event)

    def whole(self, answers: Sequence[Delta]) -> Any:
        bodies = [self._so_far(answer) for answer in answers]
        return bodies if self._is_list else bodies[0]

    def _so_far(self, delta: Delta) -> _Json:
        answer = self._unfinished.pop(delta.answer_index, None) or _AnswerSoFar(
            delta.request.logprobs, self._labels
        )
        if not delta.finish:
            self._unfinished[delta.answer_index] = answer
        body = answer.extend(delta, self._meta_info(delta))
        if not self._has_text:
            del body["text"]
        return body

    def _meta_info(self, delta: Delta) -> _Json:
        route, progress = delta.route, self._meter.progress[delta.answer_index]
        meta_info = {
            "id": delta.request.id,
            "finish_reason": _finish_reason(delta),
            "prompt_tokens": delta.prompt_tokens,
            "completion_tokens": delta.completion_tokens,
            "cached_tokens": route.cached_tokens,
            "transferred_tokens": route.transferred_tokens,
            "prefill_worker": route.prefill_worker,
            "decode_worker": route.decode_worker or None,
            "migrations": route.migrations,
            "num_retractions": route.retractions,
            "weight_version": route.weight_version,
            "system_fingerprint": route.system_fingerprint,
            "e2e_latency": progress.latest_seconds,
            "time_stats": {
                "queue_seconds": route.queue_seconds,
                "pull_seconds": route.pull_seconds,
                "first_token_seconds": progress.first_seconds,
                "total_seconds": progress.latest_seconds,
            },
        }
        if route.verify_steps:
            meta_info["spec_verify_ct"] = route.verify_steps
        return meta_info


ROUTES = [
    GenerationRoute(
        "/generate", "Continue a prompt (SGLang)", GenerateBody, schemas.Generated, GenerateReply
    )
]


def _finite(logprob: float | None) -> float | None:
    return logprob if logprob is None else max(logprob, IMPOSSIBLE)


def _hidden_states(states: Sequence[bytes], delta: Delta) -> Any:
    """An item for each token: the first holds all the prompt's rows, and the others one row."""
    if not states:
        return []
    if delta.request.hidden_states == "last":
        return as_vector(states[-1])
    prompt_rows, items = JsonArray(), JsonArray()
    for state in states[: delta.prompt_tokens]:
        prompt_rows.append(as_vector(state))
    items.append(prompt_rows.encoded())
    for state in states[delta.prompt_tokens :]:
        items.append(as_vector(state))
    return items.encoded()


def _finish_reason(delta: Delta) -> _Json | None:
    if delta.finish is None:
        return None
    if delta.finish.reason == "abort":
        return {"type": "abort", "message": "Aborted", "status_code": None, "err_type": None}
    if delta.finish.reason == "length":
        return {"type": "length", "length": delta.completion_tokens}
    return {"type": "stop", "matched": delta.finish.matched}
