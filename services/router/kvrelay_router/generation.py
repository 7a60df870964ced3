"""The one request path behind HTTP and gRPC: prompts in, deltas out."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from kvrelay.errors import NotFound, TimedOut, Unavailable
from kvrelay.text.chat import Chat
from kvrelay.text.reply.plan import ReplyPlan, plan_reply
from kvrelay.text.tokenizer import Tokenizer
from kvrelay_router.answer import Delta
from kvrelay_router.cluster import Cluster
from kvrelay_router.interleaving import interleave
from kvrelay_router.metrics import Api, RequestMeter, RouterMetrics
from kvrelay_router.options import Sampling
from kvrelay_router.planning import Planner
from kvrelay_router.prompt_run import PromptRun
from kvrelay_router.prompts import PromptEncoder
from kvrelay_router.request import GenerationRequest, count_answers

# The rest of a batch waits in the router, so that one call cannot fill the workers' queues.
MAX_ANSWERS_AT_ONCE = 128

# What SGLang's clients send when they mean whichever model is served.
_ANY_MODEL = "default"
_SHUTTING_DOWN = "The router is shutting down."


@dataclass(frozen=True, slots=True)
class ServedModel:
    name: str
    path: str
    tokenizer_path: str
    tokenizer: Tokenizer
    sampling_defaults: Sampling

    def check_name(self, name: str | None) -> None:
        if name and name not in (self.name, _ANY_MODEL):
            raise NotFound(
                f"The model {name[:200]!r} is not served here; {self.name!r} is.", "model"
            )


class Generations:
    """A front reads, generates and replies inside one `admit` block:

    async with generations.admit(api) as meter:
        async with generations.generate(requests, meter) as deltas: ...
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
        self, requests: Sequence[GenerationRequest], meter: RequestMeter
    ) -> aclosing[AsyncGenerator[Delta, None]]:
        """The deltas of every answer, each one's last with a `finish`.

        Leaving the block aborts the work, and so does the failure of any answer.
        """
        return aclosing(self._deltas(requests, meter))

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
        self, requests: Sequence[GenerationRequest], meter: RequestMeter
    ) -> AsyncGenerator[Delta, None]:
        answers = await self._unstarted_answers(requests)
        meter.expect(len(answers))
        merged = answers[0] if len(answers) == 1 else interleave(answers, MAX_ANSWERS_AT_ONCE)
        async with aclosing(merged) as deltas:
            async for delta in deltas:
                meter.record(delta)
                yield delta

    async def _unstarted_answers(
        self, requests: Sequence[GenerationRequest]
    ) -> list[AsyncGenerator[Delta, None]]:
        """Every prompt is checked before any work starts."""
        model, tokenizer = self.model, self.model.tokenizer
        for request in requests:
            model.check_name(request.model)
        planner = Planner(
            self.cluster.limits(),
            tokenizer.eos_ids,
            model.sampling_defaults,
            count_answers(requests),
        )
        answers: list[AsyncGenerator[Delta, None]] = []
        for request in requests:
            if answers:
                await asyncio.sleep(0)  # short prompts are tokenized on the loop
            prompt = request.prompt
            if isinstance(prompt, str | Chat):
                prompt = await self.tokenize(prompt, request.names.prompt)
            plan = planner.plan(request, prompt, await self._plan_reply(request, prompt))
            run = PromptRun(plan, self.cluster, tokenizer.vocabulary)
            answers += [run.answer(len(answers) + choice, choice) for choice in range(request.n)]
        return answers

    async def _plan_reply(
        self, request: GenerationRequest, token_ids: Sequence[int]
    ) -> ReplyPlan | None:
        chat = request.prompt
        if not isinstance(chat, Chat):
            return None
        plan = partial(plan_reply, self.model.tokenizer, chat, token_ids, request.grammar)
        may_write_grammar = request.grammar or chat.tool_use.shown
        return await asyncio.to_thread(plan) if may_write_grammar else plan()
