"""The unstreamed replies, for the OpenAPI document. A test holds the routes to them."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, RootModel

from kvrelay_router.cluster import WorkerInfo

_Logprob = tuple[float | None, int, str | None]  # with the token's id and text
_Ending = Literal["stop", "length", "tool_calls", "abort"]


class _Shape(BaseModel):
    model_config = ConfigDict(defer_build=True, protected_namespaces=())


class Error(_Shape):
    message: str
    type: str
    param: str | None
    code: int


class Failure(_Shape):
    error: Error


class Usage(_Shape):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[Literal["cached_tokens"], int]


class _OpenAIReply(_Shape):
    id: str
    object: str
    created: int
    model: str
    usage: Usage
    metadata: dict[Literal["weight_version"], str]


class _Choice(_Shape):
    index: int
    logprobs: dict[str, list[Any]] | None
    finish_reason: _Ending
    matched_stop: str | int | None
    hidden_states: list[float] = []


class CompletionChoice(_Choice):
    text: str


class Completion(_OpenAIReply):
    choices: list[CompletionChoice]


class AssistantMessage(_Shape):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: str = ""
    tool_calls: list[dict[str, Any]] = []


class ChatChoice(_Choice):
    message: AssistantMessage


class ChatCompletion(_OpenAIReply):
    choices: list[ChatChoice]


class Embedding(_Shape):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class Embeddings(_OpenAIReply):
    data: list[Embedding]


class Label(_Shape):
    index: int
    label: str
    probs: list[float]
    num_classes: int


class Labels(_OpenAIReply):
    data: list[Label]


class PromptInfo(_Shape):
    id: str
    finish_reason: dict[str, Any]
    prompt_tokens: int
    cached_tokens: int
    weight_version: str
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


class Generation(_Shape):
    text: str = ""
    output_ids: list[int]
    meta_info: AnswerInfo


class Generated(RootModel[Generation | list[Generation]]):
    """A list for a batch, or for `n` above 1."""


class Encoding(_Shape):
    embedding: list[float]
    meta_info: PromptInfo


class Encoded(RootModel[Encoding | list[Encoding]]):
    """A list for a batch."""


class Tokenized(_Shape):
    tokens: list[int] | list[list[int]]
    count: int | list[int]
    max_model_len: int


class Detokenized(_Shape):
    text: str | list[str]


class ModelCard(_Shape):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    root: str
    parent: str | None
    max_model_len: int | None


class ModelList(_Shape):
    object: Literal["list"]
    data: list[ModelCard]


class ModelInfo(_Shape):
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
    hidden_size: int
    labels: list[str]
    adapters: dict[str, str]
    has_image_understanding: bool = False
    has_video_understanding: bool = False


class ServerInfo(ModelInfo):
    """Also the router's flags, by their names."""

    version: str
    max_total_num_tokens: int
    max_req_input_len: int


class Status(_Shape):
    status: str


class Workers(_Shape):
    workers: list[WorkerInfo]


class Traces(_Shape):
    traces: dict[str, str]


class WeightsUpdated(_Shape):
    success: bool
    message: str
    num_paused_requests: int
    weight_version: str


class AdaptersChanged(_Shape):
    success: bool
    error_message: str
    loaded_adapters: dict[str, str]
