"""The one request path behind HTTP and gRPC: prompt in, deltas out."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from typing import Any

from kvrelay.errors import Aborted, NotFound, TimedOut, Unavailable
from kvrelay.text.chat import Chat
from kvrelay.text.tokenizer import Tokenizer
from kvrelay_router.answer import Answer, Delta
from kvrelay_router.cluster import Cluster
from kvrelay_router.metrics import Api, RequestMeter, RouterMetrics
from kvrelay_router.prompts import PromptEncoder
from kvrelay_router.request import GenerationRequest

# What SGLang's clients send when they mean whichever model is served.
_ANY_MODEL = "default"
_SHUTTING_DOWN = "The router is shutting down."


@dataclass(frozen=True, slots=True)
class ServedModel:
    name: str
    path: str
    tokenizer_path: str
    tokenizer: Tokenizer

    def check_name(self, name: str | None) -> None:
        if name and name not in (self.name, _ANY_MODEL):
            raise NotFound(
                f"The model {name[:200]!r} is not served here; {self.name!r} is.", "model"
            )


class Generations:
    """A front reads, generates and replies inside one `admit` block:

    async with generations.admit(api) as meter:
        async with generations.generate(request, meter) as deltas: ...
    """

    def __init__(self, cluster: Cluster, model: ServedModel, request_timeout: float) -> None:
        self.cluster = cluster
        self.model = model
        self.metrics = RouterMetrics(lambda: cluster.is_ready)
        self._prompts = PromptEncoder(model.tokenizer)
        self._request_timeout = request_timeout
        self._deadlines: set[asyncio.Timeout] = set()
        self._closed = False

    @asynccontextmanager
    async def admit(self, api: Api) -> AsyncIterator[RequestMeter]:
        """Counts a request and holds it to its time limit, even while its client stalls."""
        with self.metrics.measure(api) as meter:
            if self._closed:
                raise Unavailable(_SHUTTING_DOWN)
            deadline = asyncio.timeout(self._request_timeout)
            try:
                async with deadline:
                    self._deadlines.add(deadline)
                    yield meter
            except TimeoutError:
                if not deadline.expired():
                    raise
                if self._closed:
                    raise Unavailable(_SHUTTING_DOWN) from None
                raise TimedOut(
                    f"The request took more than {self._request_timeout:g} s (--request-timeout)."
                ) from None
            finally:
                self._deadlines.discard(deadline)

    def generate(
        self, request: GenerationRequest, meter: RequestMeter
    ) -> aclosing[AsyncGenerator[Delta, None]]:
        """The answer's deltas, the last with a `finish`. Leaving the block aborts the work."""
        return aclosing(self._deltas(request, meter))

    async def tokenize(self, prompt: str | Chat, field: str) -> list[int]:
        return await self._prompts.encode(prompt, field, self.cluster.limits())

    def model_info(self) -> dict[str, Any]:
        """Keyed by the fields of `GetModelInfoResponse`."""
        model, limits = self.model, self.cluster.limits()
        return {
            "served_model_name": model.name,
            "model_path": model.path,
            "tokenizer_path": model.tokenizer_path,
            "vocab_size": limits.vocab_size,
            "context_length": limits.context_length,
            "max_total_tokens": limits.pool_tokens,
            "eos_token_ids": sorted(model.tokenizer.eos_ids),
            "has_chat_template": model.tokenizer.has_chat_template,
        }

    def close(self) -> None:
        """End every request with an error, so that none is cut off as if it were complete."""
        self._closed = True
        for deadline in self._deadlines:
            if not deadline.expired():
                deadline.reschedule(0)
        self._prompts.close()

    async def _deltas(
        self, request: GenerationRequest, meter: RequestMeter
    ) -> AsyncGenerator[Delta, None]:
        self.model.check_name(request.model)
        tokenizer = self.model.tokenizer
        prompt = request.prompt
        if isinstance(prompt, str | Chat):
            prompt = await self.tokenize(prompt, request.names.prompt)
        token_request = request.for_cluster(prompt, self.cluster.limits(), tokenizer.eos_ids)
        answer = Answer(tokenizer.vocabulary, token_request.prompt, request.stop)
        async with aclosing(self.cluster.generate(token_request)) as updates:
            async for update in updates:
                delta = answer.extend(update)
                meter.record(delta)
                if delta.finish:
                    break
                yield delta
            else:
                raise Aborted("The worker ended the answer before it was complete.")
        # After a stop string the workers are told first, however slowly the client reads.
        yield delta
