"""Reranking and scoring: prompts against transformers' tokenizer, and scores against its models."""

import dataclasses
import json
import shutil
from contextlib import asynccontextmanager

import pytest
import pytest_asyncio
import torch
from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing

from kvrelay.config.settings import ModelSettings
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import inference_pb2_grpc
from kvrelay_router.core.cluster import ModelCatalog
from kvrelay_router.entrypoints.server import serve_entrypoints
from tests.router.harness import (
    LIMITS,
    VOCAB_SIZE,
    clients_of,
    error_of,
    router_settings,
    running_router,
)
from tests.support.in_process import in_process_cluster
from tests.support.tiny_models import fresh_transformers_model, save_tiny_model

pytestmark = pytest.mark.asyncio(loop_scope="module")

QUERY = "What is a cat?"
DOCUMENTS = ["Rates rose again.", "A cat is a small feline.", "", "Dogs bark at night, loudly."]
PAIRS = {"query": QUERY, "documents": DOCUMENTS}
CLASSIFIER = "AutoModelForSequenceClassification"
JUDGE = (
    "Judge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".'
)
BY_ROLE = (
    "{% for role in ['system', 'query', 'document'] %}{% for each in messages %}"
    "{% if each.role == role %}{{ role }}: {{ each.content }}\n{% endif %}"
    "{% endfor %}{% endfor %}<|im_end|>Fits?"
)
BY_POSITION = (
    'The answer can only be "yes" or "no". {{ instruct | default("Search") }}: '
    "{{ messages[0].content }} / {{ messages[1].content }}<|im_end|>"
)


def close_to(expected):
    return pytest.approx(torch.as_tensor(expected).tolist(), abs=1e-4)


def judged(tokenizer, document, instruction="Find animals"):
    question = f"<Instruct>: {instruction}\n<Query>: {QUERY}\n<Document>: {document}"
    messages = [{"role": "system", "content": JUDGE}, {"role": "user", "content": question}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def scores_of(reply):
    return [each["score"] for each in reply["data"]]


def prompts_of(cluster):
    """Without the token that marks the position to score."""
    return [each.prompt[:-1] for each in cluster.scored]


def save_model(folder, tokenizer_folder, **config):
    save_tiny_model(folder, vocab_size=49152, **config)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(tokenizer_folder / name, folder)
    return folder


@asynccontextmanager
async def served(folder, **options):
    settings = router_settings()
    async with (
        in_process_cluster(folder, dtype="float32", disable_cuda_graph=True, **options) as cluster,
        serve_entrypoints(cluster.dispatcher, ModelSettings(str(folder)), settings),
        clients_of(cluster, settings) as router,
    ):
        yield router


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def causal(tokenizer_folder, tmp_path_factory):
    """A router over real workers, and the logprobs that transformers gives after some tokens."""
    folder = save_model(tmp_path_factory.mktemp("causal"), tokenizer_folder)
    model = fresh_transformers_model(folder)
    async with served(folder) as router:
        yield router, lambda ids: model(torch.tensor([ids])).logits[0, -1].log_softmax(-1)


async def test_labels_get_transformers_probabilities(causal, oracle):
    (router, logprobs), items, labels = causal, [" Yes.", " No, never."], [40, 7, 9000]
    asked = {"query": QUERY, "items": items, "label_token_ids": labels}
    expected = [logprobs(oracle.encode(QUERY + item))[labels] for item in items]
    reply = await router.post("/v1/score", **asked, return_token_logprobs=True)
    assert reply["token_logprobs"] == [close_to(each) for each in expected]
    assert reply["scores"] == [pytest.approx(each.exp().tolist(), rel=1e-3) for each in expected]
    assert reply["usage"]["prompt_tokens"] == sum(len(oracle.encode(QUERY + x)) for x in items)
    reply = await router.post("/v1/score", **asked, apply_softmax=True, temperature=2)
    assert reply["scores"] == [close_to((each / 2).softmax(0)) for each in expected]

    ids = {"query": [5, 6], "items": [[7], []], "label_token_ids": [[1, 2], [3, 4, 5]]}
    reply = await router.post("/score", **ids, item_first=True, apply_softmax=True)
    expected = [logprobs([7, 5, 6])[1:3], logprobs([5, 6])[3:6]]
    assert reply["scores"] == [close_to(each.softmax(0)) for each in expected]


async def test_a_causal_model_ranks_by_yes_and_no_in_every_shape(causal, oracle):
    router, logprobs = causal
    answers = oracle.convert_tokens_to_ids(["no", "yes"])
    odds = torch.stack([logprobs(judged(oracle, each))[answers] for each in DOCUMENTS])
    expected, told = odds.softmax(1)[:, 1], {"instruction": "Find animals"}
    order = expected.argsort(descending=True).tolist()

    listed = await router.post("/v1/rerank", **PAIRS, instruct="Find animals")
    assert [(x["index"], x["document"]) for x in listed] == [(at, DOCUMENTS[at]) for at in order]
    scores = [each["score"] for each in listed]
    assert scores == close_to(expected[order])
    for path in ("/v1/rerank", "/v2/rerank", "/rerank"):  # now cached, and to the same bits
        reply = await router.post(path, **PAIRS, **told, model="smol", top_n=2)
        assert reply["results"] == [
            {"index": at, "relevance_score": score, "document": {"text": DOCUMENTS[at]}}
            for at, score in zip(order[:2], scores, strict=False)
        ]
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
    alone = await router.post("/score", text_1=QUERY, text_2=DOCUMENTS[order[0]], **told)
    assert alone["data"] == [{"index": 0, "object": "score", "score": scores[0]}]
    logits = await router.post(
        "/score", queries=QUERY, items=DOCUMENTS, **told, use_activation=False
    )
    assert scores_of(logits) == close_to(odds[:, 1] - odds[:, 0])
    stub = inference_pb2_grpc.InferenceStub(router.channel)
    ranking = await stub.Rerank(pb.RerankRequest(**PAIRS, **told))
    assert [(x.index, x.score) for x in ranking.results] == list(zip(order, scores, strict=True))


@pytest.mark.parametrize("labels", [1, 2])
async def test_a_cross_encoder_gives_transformers_scores(tokenizer_folder, tmp_path, labels):
    from transformers import AutoTokenizer

    folder = save_model(tmp_path, tokenizer_folder, auto_class=CLASSIFIER, num_labels=labels)
    backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
    marks = [("<|endoftext|>", 0), ("<|im_start|>", 1), ("<|im_end|>", 2)]
    backend.post_processor = TemplateProcessing(
        "<|im_start|> $A", "<|im_start|> $A <|endoftext|> $B <|im_end|>", marks
    )
    backend.save(str(folder / "tokenizer.json"))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = fresh_transformers_model(folder, auto_class=CLASSIFIER)
    documents = list(filter(None, DOCUMENTS))

    def logits(*texts, **options):
        return model(torch.tensor([tokenizer.encode(*texts, **options)])).logits[0]

    def expected(**options):
        outputs = torch.stack([logits(QUERY, each, **options) for each in documents])
        return outputs[:, 0].sigmoid() if labels == 1 else outputs.softmax(1)[:, 1]

    assert tokenizer.encode("a", "b")[::2] == [1, 0, 2]
    async with served(folder, colocated=True) as router:
        pairs = {"queries": QUERY, "documents": documents}
        assert scores_of(await router.post("/score", **pairs)) == close_to(expected())
        cut = await router.post("/score", **pairs, truncate_prompt_tokens=10)
        assert scores_of(cut) == close_to(expected(truncation="only_second", max_length=10))
        listed = await router.post("/v1/rerank", query=QUERY, documents=documents)
        assert [x["score"] for x in listed] == close_to(sorted(expected().logit(), reverse=True))
        reply = await router.post("/v1/score", query=QUERY, items=documents)
        assert reply["scores"] == [close_to(logits(QUERY + each)) for each in documents]


async def test_an_embedding_model_gives_cosines(tokenizer_folder, oracle, tmp_path):
    folder = save_model(tmp_path, tokenizer_folder, auto_class="AutoModel")
    model, texts = fresh_transformers_model(folder, auto_class="AutoModel"), [QUERY, *DOCUMENTS[:2]]
    states = torch.stack([model(torch.tensor([oracle.encode(x)]))[0][0, -1] for x in texts])
    async with served(folder, colocated=True) as router:
        one_for_all = await router.post("/score", text_1=QUERY, text_2=texts)
        one_for_each = await router.post("/score", data_1=texts[::-1], data_2=texts)
    assert scores_of(one_for_all) == close_to(torch.cosine_similarity(states[:1], states))
    assert scores_of(one_for_each) == close_to(torch.cosine_similarity(states.flip(0), states))


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (BY_ROLE, f"system: Be fair\nquery: {QUERY}\ndocument: A pet.\n<|im_end|>Fits?"),
        (BY_POSITION, f'The answer can only be "yes" or "no". Be fair: {QUERY} / A pet.<|im_end|>'),
    ],
    ids=["by role", "by position"],
)
async def test_a_rerankers_template_makes_the_prompt(
    tokenizer_folder, oracle, tmp_path, template, expected
):
    (file := tmp_path / "template.jinja").write_text(template)
    asked = {"query": QUERY, "documents": [{"text": "A pet."}], "instruct": "Be fair"}
    async with running_router(tokenizer_folder, chat_template=str(file)) as router:
        await router.post("/v1/rerank", **asked)
        assert prompts_of(router.cluster) == [oracle.encode(expected)]
        router.cluster.current_limits = dataclasses.replace(LIMITS, generates=False, labels=2)
        await router.post("/v1/rerank", **asked)
        assert router.cluster.pooled[0].prompt == oracle.encode(expected)
        chat = {"messages": [{"role": "user", "content": "Hi"}]}
        refusal = error_of(await router.http.post("/v1/embeddings", json=chat), 400)
        assert "use /v1/rerank" in refusal["message"]


async def test_the_config_may_turn_off_the_separator_and_the_sigmoid(tokenizer_folder, oracle):
    overrides = json.dumps({"use_sep_token": False, "problem_type": "regression"})
    flags = {"json_model_override_args": overrides}
    async with running_router(tokenizer_folder, model_flags=flags) as router:
        router.cluster.current_limits = dataclasses.replace(LIMITS, generates=False, labels=1)
        reply = await router.post("/score", text_1="Hel", text_2="lo world")
        assert router.cluster.pooled[0].prompt == oracle.encode("Hello world")
    assert scores_of(reply) == [2 - 1]  # the scripted head's second output, less its first


async def test_truncation_cuts_the_texts_and_spares_the_template(router, oracle):
    document = "word" + " word" * 999
    asked = {"query": QUERY, "documents": [document], "instruction": "Find animals"}
    refusal = error_of(await router.http.post("/rerank", json=asked), 400)
    assert "maximum context length" in refusal["message"]
    await router.post("/rerank", **asked, truncate_prompt_tokens=-1)
    await router.post("/rerank", **asked, max_tokens_per_doc=3)
    await router.post("/rerank", **asked, truncate_prompt_tokens=90, truncation_side="left")
    fitted, shortened, left = prompts_of(router.cluster)
    words = LIMITS.context_length - 1 - len(judged(oracle, "word"))
    assert fitted == judged(oracle, "word" + " word" * words)
    assert shortened == judged(oracle, "word word word")
    assert (len(left), left[-9:]) == (90, fitted[-9:])
    assert "<Instruct>: Find animals\n<Query>: word word" in oracle.decode(left)


async def test_common_fields_reach_every_prompt_and_calls_are_counted(router):
    router.cluster.current_catalog = ModelCatalog(adapters={"sql": "/sql"})
    common = {"model": "smol:sql", "cache_salt": "mine", "priority": 4, "rid": "r"}
    reply = await router.post("/rerank", **PAIRS, **common, return_documents=False)
    await router.post("/score", items=["a"], label_token_ids=[1], **common)
    assert (reply["id"], reply["model"]) == ("r", "smol:sql")
    assert set(reply["results"][0]) == {"index", "relevance_score"}
    states = router.cluster.scored
    assert {(x.adapter, x.cache_salt, x.priority) for x in states} == {("sql", "mine", 4)}
    for api in ("rerank", "score"):
        assert await router.metric("kvrelay_requests_total", api=api, outcome="stop") >= 1


LABELS = {"query": "a", "items": ["b"], "label_token_ids": [1, 2]}


@pytest.mark.parametrize(
    ("path", "body", "param", "named"),
    [
        ("/rerank", {**PAIRS, "documents": []}, "documents", "empty"),
        ("/rerank", {**PAIRS, "query": ""}, "query", "empty"),
        ("/rerank", {**PAIRS, "documents": ["a"] * 2049}, "documents", "2048"),
        ("/rerank", {"query": "a" * 10**4, "documents": ["a"] * 2000}, "documents", "query before"),
        ("/rerank", {**PAIRS, "top_n": -1}, "top_n", "at least 0"),
        ("/rerank", {**PAIRS, "max_tokens_per_doc": -1}, "max_tokens_per_doc", "at least 0"),
        ("/rerank", {**PAIRS, "truncate_prompt_tokens": 9}, "truncate_prompt_tokens", "template"),
        ("/score", {"text_1": ["a", "b"], "text_2": ["a"]}, "text_1", "one for each"),
        ("/score", {"text_1": "a"}, "documents", "exactly one"),
        ("/score", {"queries": "a", "items": [[1]]}, "items", "must be text"),
        ("/score", {**LABELS, "text_2": "a"}, "query", "vLLM's"),
        ("/score", {}, "items", "Send query and items"),
        ("/score", {**LABELS, "label_token_ids": None}, "label_token_ids", "causal"),
        ("/score", {**LABELS, "label_token_ids": [VOCAB_SIZE]}, "label_token_ids", "token ids"),
        ("/score", {**LABELS, "label_token_ids": [1, 1]}, "label_token_ids", "repeat"),
        ("/score", {**LABELS, "label_token_ids": [[1], [2]]}, "label_token_ids", "each of 1"),
        ("/score", {**LABELS, "query": [1]}, "items", "both"),
        ("/score", {**LABELS, "query": [1] * 2000, "items": [[1]] * 2000}, "items", "query before"),
        ("/score", {**LABELS, "query": [1] * 511, "items": [[1]]}, "items", "context length"),
        ("/score", {**LABELS, "temperature": 2}, "temperature", "apply_softmax"),
        ("/score", {**LABELS, "temperature": 0}, "temperature", "above 0"),
        ("/score", {**LABELS, "instruction": "a"}, "instruction", "queries and documents"),
        ("/score", {**LABELS, "score_extraction_token": "a"}, "score_extraction_token", "not supp"),
    ],
)
async def test_bad_input_is_refused_before_any_work(router, path, body, param, named):
    error = error_of(await router.http.post(path, json=body), 400)
    assert (error["param"], named in error["message"]) == (param, True), error
    assert not router.cluster.scored


async def test_a_model_with_many_labels_has_no_relevance_score(router):
    router.cluster.current_limits = dataclasses.replace(LIMITS, generates=False, labels=3)
    assert "3 labels" in error_of(await router.http.post("/rerank", json=PAIRS), 400)["message"]
