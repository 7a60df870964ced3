"""How relevant documents are to queries, by whichever means the model has."""

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from kvrelay.errors import InvalidRequest
from kvrelay_router.core.request import FieldNames, InferenceRequest, LogprobOptions
from kvrelay_router.core.request_state import RequestKind
from kvrelay_router.core.rerank import RerankQuery, RerankRequest
from kvrelay_router.runtime.offload import offload
from kvrelay_router.serving.engine import ServingEngine
from kvrelay_router.serving.metrics import RequestMeter
from kvrelay_router.serving.pooling import PooledPrompt, serializing_seconds, softmax
from kvrelay_router.tokenizer.tokenizer import Tokenizer


class Relevance(NamedTuple):
    scores: list[float]  # one for each document
    prompts: list[PooledPrompt]  # likewise, and then those of any queries that ran by themselves

    def best(self, top_n: int | None) -> list[int]:
        """The documents' indices, the most relevant first. Equal ones keep their order."""
        return sorted(range(len(self.scores)), key=lambda at: -self.scores[at])[: top_n or None]


async def rerank(engine: ServingEngine, asked: RerankRequest, meter: RequestMeter) -> Relevance:
    """By the score head, or else by the odds of "yes" against "no", or else by embeddings."""
    model, limits = engine.model, engine.cluster.limits()
    tokenizer = model.tokenizer_for(asked.documents_field)
    is_judged = limits.generates and not limits.labels
    if not (is_judged or (limits.labels and tokenizer.template.pair_roles)):
        _refuse_template_options(asked)
    way = _judging(tokenizer) if is_judged else _pooling(limits.labels)
    engine.cluster.check_capacity(asked.options["priority"])  # before anything is tokenized
    queries = await _shortened(engine, asked.query_field, asked.queries, asked.max_tokens_per_query)
    documents = await _shortened(
        engine, asked.documents_field, asked.documents, asked.max_tokens_per_doc
    )

    def request(field: str, text: str, query: RerankQuery | None = None) -> InferenceRequest:
        options = {"names": FieldNames(field), **way, **asked.options}
        return InferenceRequest(prompt=text, query=query, **options)

    if not (is_judged or limits.labels):
        requests = [request(asked.documents_field, each) for each in documents]
        requests += [request(asked.query_field, each) for each in queries]
        results = await engine.pool(requests, meter)
        cosines = partial(_cosines, results[: len(documents)], results[len(documents) :])
        return Relevance(await offload(cosines, serializing_seconds(results)), results)

    paired = [RerankQuery(each, asked.instruction, asked.template_kwargs) for each in queries]
    requests = [
        request(asked.documents_field, each, paired[at % len(paired)])
        for at, each in enumerate(documents)
    ]
    results = await engine.pool(requests, meter)
    activates = asked.use_activation and (is_judged or model.cross_encoder.has_sigmoid)
    return Relevance(_scores(results, activates), results)


def _refuse_template_options(asked: RerankRequest) -> None:
    if asked.instruction or asked.template_kwargs:
        raise InvalidRequest(
            "This model scores a query and a document without a template, so it takes no "
            "instruction or chat_template_kwargs: write the instruction into the query.",
            "instruction" if asked.instruction else "chat_template_kwargs",
        )


def _judging(tokenizer: Tokenizer) -> dict[str, Any]:
    """As keyword arguments of `InferenceRequest`."""
    answers = [tokenizer.encode(word, add_special_tokens=False) for word in ("no", "yes")]
    if not tokenizer.has_chat_template or any(len(each) != 1 for each in answers):
        raise InvalidRequest(
            'A causal model scores documents by answering "yes" or "no", which needs one token '
            "for each and a chat template. Serve this one with --chat-template, or with "
            "--is-embedding to compare embeddings."
        )
    labels = LogprobOptions(token_ids=[token for (token,) in answers])
    return {"kind": RequestKind.SCORE, "logprobs": labels}


def _pooling(labels: int) -> dict[str, Any]:
    if labels > 2:
        raise InvalidRequest(
            f"This model has {labels} labels, and a relevance score needs one or two: use "
            "/v1/classify, or /v1/score with query and items."
        )
    return {"kind": RequestKind.POOL, "classify": labels > 0}


async def _shortened(
    engine: ServingEngine, field: str, texts: Sequence[str], max_tokens: int
) -> Sequence[str]:
    if not max_tokens:
        return texts
    shortened = []
    for text in texts:
        shortened.append(await engine.shorten(text, field, max_tokens))
        await asyncio.sleep(0)  # short texts are tokenized on the loop
    return shortened


def _cosines(documents: Sequence[PooledPrompt], queries: Sequence[PooledPrompt]) -> list[float]:
    """The vectors are of length 1. Avoids BLAS, whose sums depend on its number of threads."""
    vectors = [each.vector.astype(np.float64) for each in queries]
    return [
        float((each.vector * vectors[at % len(vectors)]).sum()) for at, each in enumerate(documents)
    ]


def _scores(results: Sequence[PooledPrompt], activates: bool) -> list[float]:
    """Of two outputs, the second stands for a relevant document."""
    outputs = np.stack([each.vector for each in results]).astype(np.float64)
    if outputs.shape[1] == 1:
        outputs = np.hstack([np.zeros_like(outputs), outputs])
    scores: list[float] = (
        softmax(outputs)[:, 1] if activates else outputs[:, 1] - outputs[:, 0]
    ).tolist()
    return scores
