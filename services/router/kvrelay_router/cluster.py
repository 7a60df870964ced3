"""The cluster as the fronts see it: tokens in, tokens out. `relay.Relay` is the implementation."""

import math
from collections.abc import AsyncGenerator, Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal, Protocol

from kvrelay.media.prompt import Media
from kvrelay.sampling.params import FinishReason, SampledToken, SamplingParams, ScoringParams


@dataclass(frozen=True, slots=True)
class Limits:
    """What every ready decode worker can take."""

    vocab_size: int
    context_length: int  # most tokens in a prompt and its answer
    pool_tokens: int  # likewise, by the size of the KV pool (--max-total-tokens)
    hidden_size: int = 0
    generates: bool = True  # the model has a language-model head, and no --is-embedding
    labels: int = 0  # outputs of its score head, if it has one
    input_vocab_size: int = 0  # if a prompt's ids have another bound than the output's

    @property
    def prompt_vocab_size(self) -> int:
        return self.input_vocab_size or self.vocab_size


@dataclass(frozen=True, slots=True)
class Binding:
    """The very weights and adapter that some work ran under."""

    weights_id: str = ""
    adapter_id: str = ""
    weight_version: str = "default"  # the operator's label for the weights


@dataclass(frozen=True, slots=True)
class Terms:
    """What a prompt runs under, whatever is asked of it."""

    adapter: str = ""  # a name in `Catalogue.adapters`; any other raises `NotFound`
    input_embeds: bytes = b""  # float32 [len(prompt), hidden_size]; the prompt is then all zeros
    priority: int = 0  # a signed 32-bit integer; higher goes first
    deadline: float = math.inf  # on the event loop's clock; only for shedding load
    binding: Binding | None = None  # of this answer's `Scores`, so that it never mixes weights
    media: Media | None = None  # its `layout.lead` counts against `Limits`, beside the prompt


@dataclass(frozen=True, slots=True)
class TokenRequest:
    """Validated against `Limits`. `id` is for logs only, and need not be unique."""

    id: str
    prompt: list[int]
    sampling: SamplingParams
    cache_salt: str = ""
    # Simultaneous requests with the same family, such as `n` choices, share their prompt's work.
    family: str | None = None
    terms: Terms = Terms()


@dataclass(frozen=True, slots=True)
class ScoreRequest:
    """Validated against `Limits`, with 1 <= `scoring.start` < len(`prompt`)."""

    id: str
    prompt: list[int]
    scoring: ScoringParams
    cache_salt: str = ""
    terms: Terms = Terms()


@dataclass(frozen=True, slots=True)
class Scores:
    tokens: list[SampledToken]  # the prompt's, from `start` on
    worker: str
    cached_tokens: int
    binding: Binding = Binding()


@dataclass(frozen=True, slots=True)
class PoolRequest:
    """Validated against `Limits`. `classify` needs a score head."""

    id: str
    prompt: list[int]
    classify: bool = False
    cache_salt: str = ""
    terms: Terms = Terms()


@dataclass(frozen=True, slots=True)
class Pooled:
    vector: bytes  # float32, not normalized: the pooled hidden state, or the score head's logits
    worker: str
    cached_tokens: int
    binding: Binding = Binding()


@dataclass(frozen=True, slots=True)
class Route:
    """Where a request has run so far, and what that saved."""

    decode_worker: str
    prefill_worker: str | None = None
    cached_tokens: int = 0  # prompt tokens that no worker had to compute
    transferred_tokens: int = 0  # tokens whose KV decode pulled
    migrations: int = 0
    retractions: int = 0
    verify_steps: int = 0  # steps that sampled for it, counted under --speculative-algorithm
    queue_seconds: float = 0.0  # waiting for room on the decode worker
    pull_seconds: float = 0.0  # waiting for prefill and the transfer
    weight_version: str = "default"


@dataclass(frozen=True, slots=True)
class TokenUpdate:
    """One or more new tokens. With `finish == "stop"`, the last is the stop token."""

    tokens: list[SampledToken]
    finish: FinishReason | None
    route: Route


@dataclass(frozen=True, slots=True)
class Pages:
    """The last four add up to `total`; `cached` pages are evictable."""

    total: int = 0
    free: int = 0
    cached: int = 0
    in_use: int = 0
    quarantined: int = 0


@dataclass(frozen=True, slots=True)
class WorkerInfo:
    """One entry of `GET /workers`. A worker never yet reached has an empty id and pid 0."""

    id: str
    role: Literal["prefill", "decode"]
    address: str
    pid: int
    state: Literal["starting", "ready", "draining", "down"]
    backend: str
    transport: str
    running: int
    waiting: int
    pages: Pages
    prompt_rows: int  # rows run since it started, to fill the KV of known tokens
    decode_rows: int  # rows run since it started, each to sample a token
    reason: str = ""  # why it is not ready, or lacks an adapter
    weights_id: str = ""
    adapters: tuple[str, ...] = ()  # the names of those that it can run
    host_pages: int = 0  # in its host tier


@dataclass(frozen=True, slots=True)
class ProfileRequest:
    output_dir: str = ""  # on each worker's host; empty for its temporary folder
    num_steps: int | None = None
    record_shapes: bool = False


@dataclass(frozen=True, slots=True)
class Catalogue:
    """What the fleet serves at the moment."""

    weights_path: str = ""  # empty until the weights are updated: those of --model
    weight_version: str = "default"
    adapters: Mapping[str, str] = field(default_factory=dict)  # name: path


@dataclass(frozen=True, slots=True)
class AbortOrder:
    tenant: str  # only this caller's requests are stopped
    request_id: str  # empty for all of them


class Admin(Protocol):
    """The fronts check that the caller may. Changes raise `Busy` while another is under way."""

    async def update_weights(
        self, path: str, revision: str = "", version: str = "", abort: AbortOrder | None = None
    ) -> None:
        """Returns once every worker serves them. `abort` is sent once the files have passed."""

    async def load_adapter(self, name: str, path: str) -> None:
        """Returns once every worker has it. `InvalidRequest` for bad files, or a name in use."""

    async def unload_adapter(self, name: str) -> None:
        """Its running requests finish. `InvalidRequest` for an unknown name."""

    async def flush_cache(self) -> None:
        """Empty every worker's prefix cache. Raises `Busy` while any request runs."""

    async def start_profile(self, profile: ProfileRequest) -> None:
        """Raises `Busy` if one is being recorded."""

    async def stop_profile(self) -> dict[str, str]:
        """The path of each worker's trace, by its id."""


class Cluster(Protocol):
    @property
    def admin(self) -> Admin: ...

    @property
    def is_ready(self) -> bool:
        """Whether a request could be generated now."""

    def limits(self) -> Limits:
        """Raises `Unavailable` until a decode worker has joined."""

    def catalogue(self) -> Catalogue: ...

    def check_room(self, priority: int) -> None:
        """Raises `Overloaded` if every queue is full. Cheap, so call it before tokenizing."""

    async def abort(self, order: AbortOrder) -> None:
        """Tell every router, this one included."""

    def on_abort(self, obey: Callable[[AbortOrder], None]) -> None:
        """Have `obey` called once for each order, whichever router took it."""

    def generate(self, request: TokenRequest) -> AsyncGenerator[TokenUpdate, None]:
        """Stream the answer, or raise a `RequestError`. Closing the generator aborts the work.

        Tokens that arrive while the caller is busy merge into its next update.
        """

    async def score(self, request: ScoreRequest) -> Scores:
        """The prompt's logprobs. Its KV stays cached, so a `generate` that follows reuses it."""

    async def pool(self, request: PoolRequest) -> Pooled:
        """The prompt as one vector."""

    async def workers(self) -> list[WorkerInfo]:
        """Every worker, asked afresh."""
