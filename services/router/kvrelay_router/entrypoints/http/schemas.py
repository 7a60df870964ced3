"""The non-streaming responses, for the OpenAPI document. A test checks the routes by them."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, RootModel

from kvrelay_router.core.admin import WorkerInfo

_Logprob = tuple[float | None, int, str | None]  # with the token's id and text
_FinishReason = Literal["stop", "length", "tool_calls", "function_call", "abort"]


class _Schema(BaseModel):
    model_config = ConfigDict(defer_build=True, protected_namespaces=())


class Error(_Schema):
    message: str
    type: str
    param: str | None
    code: int


class ErrorResponse(_Schema):
    error: Error


class UsageInfo(_Schema):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[Literal["cached_tokens"], int]


class _OpenAIResponse(_Schema):
    id: str
    object: str
    created: int
    model: str
    usage: UsageInfo
    system_fingerprint: str
    metadata: dict[Literal["weight_version"], str]


class _PromptFields(_Schema):
    prompt_token_ids: list[int] = []
    prompt_logprobs: list[dict[str, dict[str, Any]] | None] = []


class _Choice(_Schema):
    index: int
    logprobs: dict[str, list[Any]] | None
    finish_reason: _FinishReason
    matched_stop: str | int | None
    token_ids: list[int] = []
    hidden_states: list[float] = []
    # Its own, only where the reply's lists several.
    system_fingerprint: str = ""
    metadata: dict[Literal["weight_version"], str] = {}


class CompletionChoice(_Choice, _PromptFields):
    text: str


class CompletionResponse(_OpenAIResponse):
    choices: list[CompletionChoice]


class AssistantMessage(_Schema):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: str = ""
    tool_calls: list[dict[str, Any]] = []
    function_call: dict[str, str] = {}  # in place of tool_calls, if the request had functions


class ChatChoice(_Choice):
    message: AssistantMessage


class ChatCompletionResponse(_OpenAIResponse, _PromptFields):
    choices: list[ChatChoice]


class Embedding(_Schema):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class EmbeddingResponse(_OpenAIResponse):
    data: list[Embedding]


class Label(_Schema):
    index: int
    label: str
    probs: list[float]
    num_classes: int


class Labels(_OpenAIResponse):
    data: list[Label]


class PromptInfo(_Schema):
    id: str
    finish_reason: dict[str, Any]
    prompt_tokens: int
    cached_tokens: int
    weight_version: str
    system_fingerprint: str
    e2e_latency: float


class AnswerInfo(PromptInfo):
    completion_tokens: int
    transferred_tokens: int
    prefill_worker: str | None
    decode_worker: str | None
    migrations: int
    num_retractions: int
    time_stats: dict[str, float]
    input_token_logprobs: list[_Logprob] = []
    output_token_logprobs: list[_Logprob] = []
    input_top_logprobs: list[list[_Logprob] | None] = []
    output_top_logprobs: list[list[_Logprob]] = []
    hidden_states: list[Any] = []


class Generation(_Schema):
    text: str = ""
    output_ids: list[int]
    meta_info: AnswerInfo


class Generated(RootModel[Generation | list[Generation]]):
    """A list for a batch, or for `n` above 1."""


class Encoding(_Schema):
    embedding: list[float]
    meta_info: PromptInfo


class Encoded(RootModel[Encoding | list[Encoding]]):
    """A list for a batch."""


class RankedDocument(_Schema):
    index: int
    relevance_score: float
    document: dict[Literal["text"], str] = {}


class Ranking(_OpenAIResponse):
    results: list[RankedDocument]


class SglangRankedDocument(_Schema):
    index: int
    score: float
    document: str = ""
    meta_info: PromptInfo


class AnyRanking(RootModel[Ranking | list[SglangRankedDocument]]):
    """SGLang's list, if the request has `instruct` or lacks `model`."""


class PairScore(_Schema):
    index: int
    object: Literal["score"]
    score: float


class PairScores(_OpenAIResponse):
    data: list[PairScore]


class LabelScores(_OpenAIResponse):
    scores: list[list[float]]
    token_logprobs: list[list[float]] | None


class AnyScores(RootModel[PairScores | LabelScores]):
    """vLLM's for queries and documents, and SGLang's for query and items."""


class Tokenized(_Schema):
    tokens: list[int] | list[list[int]]
    count: int | list[int]
    max_model_len: int


class Detokenized(_Schema):
    text: str | list[str]


class ModelCard(_Schema):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    root: str
    parent: str | None
    max_model_len: int | None


class ModelList(_Schema):
    object: Literal["list"]
    data: list[ModelCard]


class ModelInfoResponse(_Schema):
    served_model_name: str
    model_path: str
    tokenizer_path: str
    vocab_size: int
    context_length: int
    max_total_tokens: int
    eos_token_ids: list[int]
    has_chat_template: bool
    is_generation: bool
    weight_version: str
    weight_versions: dict[str, str]
    hidden_size: int
    labels: list[str]
    adapters: dict[str, str]
    has_image_understanding: bool = False
    has_video_understanding: bool = False


class ServerInfo(ModelInfoResponse):
    """Also the router's flags, by their names."""

    version: str
    max_total_num_tokens: int
    max_req_input_len: int


class Status(_Schema):
    status: str


class Workers(_Schema):
    workers: list[WorkerInfo]


class Traces(_Schema):
    traces: dict[str, str]


class WeightsUpdated(_Schema):
    success: bool
    message: str
    num_paused_requests: int
    weight_version: str


class AdaptersChanged(_Schema):
    success: bool
    error_message: str
    loaded_adapters: dict[str, str]
