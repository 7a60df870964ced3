"""The cluster as the fronts see it: tokens in, tokens out. `relay.Relay` is the implementation."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Literal, Protocol

from kvrelay.sampling.params import FinishReason, SampledToken, SamplingParams, ScoringParams


@dataclass(frozen=True, slots=True)
class Limits:
    """What every ready decode worker can take."""

    vocab_size: int
    context_length: int  # most tokens in a prompt and its answer
    pool_tokens: int  # likewise, by the size of the KV pool (--max-total-tokens)


@dataclass(frozen=True, slots=True)
class TokenRequest:
    """Validated against `Limits`. `id` is for logs only, and need not be unique."""

    id: str
    prompt: list[int]
    sampling: SamplingParams
    cache_salt: str = ""
    # Simultaneous requests with the same family, such as `n` choices, share their prompt's work.
    family: str | None = None


@dataclass(frozen=True, slots=True)
class ScoreRequest:
    """Validated against `Limits`, with 1 <= `scoring.start` < len(`prompt`)."""

    id: str
    prompt: list[int]
    scoring: ScoringParams
    cache_salt: str = ""


@dataclass(frozen=True, slots=True)
class Scores:
    tokens: list[SampledToken]  # the prompt's, from `start` on
    worker: str
    cached_tokens: int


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


@dataclass(frozen=True, slots=True)
class ProfileRequest:
    output_dir: str = ""  # on each worker's host; empty for its temporary folder
    num_steps: int | None = None
    record_shapes: bool = False


class Admin(Protocol):
    """Each call may raise `Unauthorized`."""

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

    def generate(self, request: TokenRequest) -> AsyncGenerator[TokenUpdate, None]:
        """Stream the answer, or raise a `RequestError`. Closing the generator aborts the work.

        Tokens that arrive while the caller is busy merge into its next update.
        """

    async def score(self, request: ScoreRequest) -> Scores:
        """The prompt's logprobs. Its KV stays cached, so a `generate` that follows reuses it."""

    async def workers(self) -> list[WorkerInfo]:
        """Every worker, asked afresh."""
