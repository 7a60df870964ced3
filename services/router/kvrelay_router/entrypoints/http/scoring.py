"""`/v1/rerank` and `/v1/score`, each of which takes SGLang's request and vLLM's."""

import sys
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np
from pydantic import Field

from kvrelay.errors import InvalidRequest
from kvrelay_router.core.cluster import ModelLimits
from kvrelay_router.core.field_checks import check_size, invalid
from kvrelay_router.core.request import (
    MAX_LOGPROB_TOKEN_IDS,
    FieldNames,
    InferenceRequest,
    LogprobOptions,
)
from kvrelay_router.core.request_state import RequestKind
from kvrelay_router.core.rerank import (
    MAX_DOCUMENTS,
    MAX_PAIRED_CHARACTERS,
    RerankRequest,
    check_paired_size,
)
from kvrelay_router.entrypoints.http import schemas
from kvrelay_router.entrypoints.http.fields import (
    Items,
    OpenAIPromptFields,
    OpenFields,
    TokenIds,
    example,
    is_batch,
    limited,
)
from kvrelay_router.entrypoints.http.handler import PromptBody, PromptRoute, ResponseWriter
from kvrelay_router.entrypoints.http.pooling import TruncationFields, meta_info, reply_envelope
from kvrelay_router.runtime.offload import offload
from kvrelay_router.runtime.request_memory import hold, reading_seconds
from kvrelay_router.serving.engine import ServingEngine
from kvrelay_router.serving.input_processor import MAX_BATCH_TOKENS
from kvrelay_router.serving.metrics import RequestMeter
from kvrelay_router.serving.pooling import PooledPrompt, serializing_seconds, softmax
from kvrelay_router.serving.rerank import Relevance, rerank

_Json = dict[str, Any]
_Texts = str | Items[str]
_LABELS = FieldNames("items", logprob_token_ids="label_token_ids")
_OF_PAIRS = (
    "instruction",
    "chat_template_kwargs",
    "max_tokens_per_query",
    "max_tokens_per_doc",
    "use_activation",
)
_OF_LABELS = (
    "query",
    "label_token_ids",
    "apply_softmax",
    "temperature",
    "item_first",
    "return_token_logprobs",
)


class Document(OpenFields):
    text: str


class _PairFields(PromptBody, OpenAIPromptFields, TruncationFields):
    instruction: str | None = Field(None, description="What makes a document relevant.")
    chat_template_kwargs: dict[str, Any] | None = None
    max_tokens_per_query: int | None = limited("Cut each query to this many tokens.", 0)
    max_tokens_per_doc: int | None = limited("Cut each document to this many tokens.", 0)
    use_activation: bool | None = Field(None, description="false gives logits.")

    def _options(self) -> _Json:
        return self.prompt_options(f"{self.api}-") | {"truncation": self.truncation}

    def _pairs(self, **asked: Any) -> RerankRequest:
        defaults: _Json = {
            "instruction": self.instruction,
            "use_activation": self.use_activation is not False,
        }
        return RerankRequest(
            template_kwargs=self.chat_template_kwargs or {},
            max_tokens_per_query=self.max_tokens_per_query or 0,
            max_tokens_per_doc=self.max_tokens_per_doc or 0,
            options=self._options(),
            **defaults | asked,
        )


class RerankBody(_PairFields):
    api = "rerank"
    model_config = example(query="What is a cat?", documents=["Rates rose.", "A small feline."])

    query: str
    documents: str | Items[str | Document] = Field(json_schema_extra={"maxItems": MAX_DOCUMENTS})
    instruct: str | None = Field(None, description="SGLang's name for instruction.")
    top_n: int | None = limited("Return only this many. Default, or 0: all.", 0)
    return_documents: bool | None = Field(None, description="Default: true.")

    def to_request(self, wants_logits: bool) -> RerankRequest:
        """`wants_logits` is the default, which `use_activation` overrides."""
        if (self.top_n or 0) < 0:
            raise invalid("top_n", "must be at least 0")
        if self.instruct and self.instruction:
            raise InvalidRequest("Send only one of instruct and instruction.", "instruct")
        documents = [self.documents] if isinstance(self.documents, str) else self.documents
        return self._pairs(
            query_field="query",
            documents_field="documents",
            queries=[self.query],
            documents=[each if isinstance(each, str) else each.text for each in documents],
            instruction=self.instruct or self.instruction,
            use_activation=not wants_logits if self.use_activation is None else self.use_activation,
        )


class ScoreBody(_PairFields):
    api = "score"
    model_config = example(query="A cat is", items=[" an", " not an"], label_token_ids=[5, 6])
    neutral: ClassVar[Mapping[str, tuple[Any, ...]]] = {"return_pooled_hidden_states": (False,)}

    # vLLM's: one of the first three, and one of the next three or `items`.
    queries: _Texts | None = Field(None, description="One for all documents, or one for each.")
    text_1: _Texts | None = Field(None, description="The same as queries.")
    data_1: _Texts | None = Field(None, description="The same as queries.")
    documents: _Texts | None = None
    text_2: _Texts | None = Field(None, description="The same as documents.")
    data_2: _Texts | None = Field(None, description="The same as documents.")

    # SGLang's.
    query: str | TokenIds | None = Field(None, description="Goes before each of the items.")
    items: _Texts | Items[TokenIds] | None = None
    label_token_ids: TokenIds | Items[TokenIds] | None = Field(
        None, description="The tokens to score after each item: one list for all, or one for each."
    )
    apply_softmax: bool | None = Field(None, description="Make each item's scores add up to 1.")
    temperature: float | None = limited("Of that softmax. Default: 1.", exclusiveMinimum=0)
    item_first: bool | None = Field(None, description="Put each item before the query.")
    return_token_logprobs: bool | None = None

    @property
    def has_pairs(self) -> bool:
        """Whether it is vLLM's request."""
        names = ("queries", "text_1", "data_1", "documents", "text_2", "data_2")
        return any(getattr(self, name) is not None for name in names)

    def to_pairs(self) -> RerankRequest:
        self.refuse_unless(False, _OF_LABELS, "items, and none of vLLM's queries and documents")
        query_field, queries = self.only_one_of("queries", "text_1", "data_1")
        field, documents = self.only_one_of("documents", "text_2", "data_2", "items")
        if not all(isinstance(each, str) for each in _listed(documents)):
            raise invalid(field, f"must be text, as {query_field} is")
        return self._pairs(
            query_field=query_field,
            documents_field=field,
            queries=_listed(queries),
            documents=_listed(documents),
        )

    def to_label_requests(self, limits: ModelLimits) -> list[InferenceRequest]:
        """As in SGLang, `label_token_ids` has no effect on a model with a score head."""
        self.refuse_unless(False, _OF_PAIRS, "queries and documents, and not query and items")
        if self.temperature not in (None, 1):
            self.refuse_unless(bool(self.apply_softmax), ["temperature"], "apply_softmax")
            if not 0 < (self.temperature or 0) < np.inf:
                raise invalid("temperature", "must be above 0")
        prompts, options = self._prompts(), {"names": _LABELS, **self._options()}
        if limits.labels or not limits.generates:
            self.refuse_unless(False, ["return_token_logprobs"], "a causal model")
            options |= {"kind": RequestKind.POOL, "classify": True}
            return [InferenceRequest(prompt=each, **options) for each in prompts]
        return [
            InferenceRequest(kind=RequestKind.SCORE, prompt=prompt, logprobs=labels, **options)
            for prompt, labels in zip(prompts, self._labels(len(prompts)), strict=True)
        ]

    def label_scores(self, results: Sequence[PooledPrompt]) -> _Json:
        outputs = [each.vector.astype(np.float64) for each in results]
        if self.apply_softmax:
            scores = [softmax(each, self.temperature or 1) for each in outputs]
        else:
            scores = outputs if results[0].request.classify else list(map(np.exp, outputs))
        logprobs = outputs if self.return_token_logprobs else None
        return {"object": "scoring", "scores": scores, "token_logprobs": logprobs}

    def _prompts(self) -> list[Any]:
        if not self.items:
            raise InvalidRequest("Send query and items, or queries and documents.", "items")
        items = _listed(self.items)
        check_size("items", items, MAX_DOCUMENTS, "items")
        query = self.query or type(items[0])()
        if type(query) is not type(items[0]):
            raise invalid("items", "and query must both be text, or both be token ids")
        sizes = [len(query) + len(each) for each in items]
        if isinstance(query, str):
            check_paired_size("items", sizes, MAX_PAIRED_CHARACTERS, "characters")
        else:
            check_paired_size("items", sizes, 2 * MAX_BATCH_TOKENS, "tokens")
        return [each + query if self.item_first else query + each for each in items]

    def _labels(self, count: int) -> list[LogprobOptions]:
        field, given = "label_token_ids", self.label_token_ids or []
        lists: Sequence[Any] = given if is_batch(given) else [given]
        if is_batch(given) and len(lists) != count:
            raise invalid(field, f"must hold one list for each of {count} items, not {len(lists)}")
        for each in lists:
            if not each:
                raise invalid(field, "must name the tokens to score, since the model is causal")
            check_size(field, each, MAX_LOGPROB_TOKEN_IDS, "ids")
            if len(set(each)) < len(each):
                raise invalid(field, "must not repeat a token")
        return [LogprobOptions(token_ids=each) for each in lists] * (count // len(lists))


class RerankRoute(PromptRoute):
    tag = "scoring"
    can_stream = False

    async def run(
        self, body: RerankBody, engine: ServingEngine, meter: RequestMeter, writer: ResponseWriter
    ) -> bytes:
        # The two requests look alike, but only SGLang's has `instruct`, and it has no `model`.
        is_sglang = self.path == "/v1/rerank" and (
            body.model is None or "instruct" in body.model_fields_set
        )
        wants_logits = is_sglang and engine.cluster.limits().labels > 0
        asked = await offload(partial(body.to_request, wants_logits), reading_seconds())
        relevance = await rerank(engine, asked, meter)

        def reply() -> Any:
            texts = None if body.return_documents is False else asked.documents
            if is_sglang:
                return [
                    _sglang_result(relevance, at, texts, meter) for at in relevance.best(body.top_n)
                ]
            results = [_jina_result(relevance, at, texts) for at in relevance.best(body.top_n)]
            name = engine.model.name_in_reply(body.model)
            return reply_envelope(relevance.prompts, name, results=results)

        return await writer.json(reply, reading_seconds() + serializing_seconds(relevance.prompts))


class ScoreRoute(PromptRoute):
    tag = "scoring"
    can_stream = False

    async def run(
        self, body: ScoreBody, engine: ServingEngine, meter: RequestMeter, writer: ResponseWriter
    ) -> bytes:
        name = engine.model.name_in_reply(body.model)
        if body.has_pairs:
            asked = await offload(body.to_pairs, reading_seconds())
            scores, results = await rerank(engine, asked, meter)
            content = partial(_score_list, scores)
        else:
            read = partial(body.to_label_requests, engine.cluster.limits())
            requests = await offload(read, reading_seconds())
            hold(sum(sys.getsizeof(each.prompt) for each in requests))  # each repeats the query
            results = await engine.pool(requests, meter)
            content = partial(body.label_scores, results)
        return await writer.json(
            lambda: reply_envelope(results, name, **content()), serializing_seconds(results)
        )


ROUTES = [
    RerankRoute("/v1/rerank", "Rank documents (SGLang or vLLM)", RerankBody, schemas.AnyRanking),
    RerankRoute("/v2/rerank", "Rank documents (Cohere)", RerankBody, schemas.Ranking),
    RerankRoute("/rerank", "Rank documents (vLLM)", RerankBody, schemas.Ranking),
    ScoreRoute("/v1/score", "Score labels or pairs (SGLang or vLLM)", ScoreBody, schemas.AnyScores),
    ScoreRoute("/score", "The same as /v1/score", ScoreBody, schemas.AnyScores),
]


def _listed(given: str | list[Any]) -> list[Any]:
    return [given] if isinstance(given, str) else given


def _score_list(scores: Sequence[float]) -> _Json:
    return {"data": [{"index": at, "object": "score", "score": x} for at, x in enumerate(scores)]}


def _jina_result(relevance: Relevance, index: int, texts: Sequence[str] | None) -> _Json:
    document = {"document": {"text": texts[index]}} if texts else {}
    return {"index": index, "relevance_score": relevance.scores[index], **document}


def _sglang_result(
    relevance: Relevance, index: int, texts: Sequence[str] | None, meter: RequestMeter
) -> _Json:
    document = {"document": texts[index]} if texts else {}
    info = meta_info(relevance.prompts[index], meter)
    return {"index": index, "score": relevance.scores[index], **document, "meta_info": info}
