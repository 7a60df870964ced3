"""The one request path behind HTTP and gRPC: prompts in, deltas or vectors out."""

import asyncio
import math
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from kvrelay.errors import InvalidRequest
from kvrelay.settings import RouterSettings
from kvrelay.telemetry.spans import Carrier
from kvrelay.text.chat import Chat
from kvrelay.text.reply.plan import ReplyPlan, plan_reply
from kvrelay_router.abort_signals import AbortSignal, AbortSignals
from kvrelay_router.admission import Admission
from kvrelay_router.answer import Delta
from kvrelay_router.cluster import Cluster, Terms
from kvrelay_router.descriptions import describe_model
from kvrelay_router.field_checks import check_size, check_token_ids, invalid
from kvrelay_router.interleaving import interleave
from kvrelay_router.media.intake import MediaIntake
from kvrelay_router.media.memory import Share
from kvrelay_router.metrics import Api, RequestMeter, RouterMetrics
from kvrelay_router.planning import Planner
from kvrelay_router.pooling import PooledPrompt, PoolingBatch, PoolingRequest, check_against_model
from kvrelay_router.prompt_run import PromptRun
from kvrelay_router.prompt_tokens import PromptTokens
from kvrelay_router.request import GenerationRequest, PromptRequest, count_answers
from kvrelay_router.served_model import ServedModel
from kvrelay_router.terms import terms_of

# The rest of a batch waits in the router, so that one call cannot fill the workers' queues.
MAX_ANSWERS_AT_ONCE = 128
MAX_DETOKENIZED_TOKENS = 2**18  # in one text, which the tokenizer decodes with the GIL held

_Answer = Callable[..., AsyncGenerator[Delta, None]]  # `PromptRun.answer`, but for its `record`


class Generations:
    """A front reads, generates and replies inside one `admit` block:

    async with generations.admit(api) as meter:
        async with generations.generate(requests, meter) as deltas: ...
    """

    def __init__(
        self,
        cluster: Cluster,
        model: ServedModel,
        request_timeout: float,
        settings: RouterSettings | None = None,
    ) -> None:
        """A model that takes media needs `media.running()` around its requests."""
        self.cluster = cluster
        self.model = model
        self.metrics = RouterMetrics(lambda: self.is_ready)
        self.admission = Admission(self.metrics, request_timeout)
        self.aborts = AbortSignals(cluster)
        self.media = MediaIntake(model, settings or RouterSettings(), self.metrics.registry)
        self._prompts = PromptTokens(cluster, model, self.media)

    @property
    def is_ready(self) -> bool:
        return self.admission.is_open and self.cluster.is_ready

    def admit(
        self, api: Api, timeout: float = math.inf, headers: Carrier | None = None
    ) -> AbstractAsyncContextManager[RequestMeter]:
        """`timeout` is the caller's own limit, in seconds. `headers` may name its trace."""
        return self.admission.admit(api, timeout, headers)

    @asynccontextmanager
    async def generate(
        self, requests: Sequence[GenerationRequest], meter: RequestMeter
    ) -> AsyncIterator[AsyncGenerator[Delta, None]]:
        """The deltas of every answer, each one's last with a `finish`.

        Leaving the block aborts the work, and so does the failure of any answer.
        """
        with self.aborts.watch(requests) as signals, self.media.memory.share() as share:
            answers = await self._unstarted_answers(requests, meter, signals, share)
            share.drop_files()
            meter.expect(len(answers))
            deltas = answers[0](meter.record) if len(answers) == 1 else _merged(answers, meter)
            async with aclosing(deltas):
                yield deltas

    async def pool(
        self, requests: Sequence[PoolingRequest], meter: RequestMeter
    ) -> list[PooledPrompt]:
        limits = self.cluster.limits()
        for request in requests:
            check_against_model(request, limits)
        batch, all_terms = PoolingBatch(self.cluster, limits), self._terms(requests, meter)
        with self.aborts.watch(requests) as signals, self.media.memory.share() as share:
            for request, terms, signal in zip(requests, all_terms, signals, strict=True):
                prompt, media = await self._prompts.of_request(request, share, signal)
                batch.add(request, prompt, replace(terms, media=media) if media else terms, signal)
                await asyncio.sleep(0)  # short prompts are tokenized on the loop
            share.drop_files()
            results = await batch.run()
        meter.record_pooled(
            sum(each.prompt_tokens for each in results),
            sum(each.pooled.cached_tokens for each in results),
        )
        return results

    async def tokenize(
        self, prompt: str | Chat, field: str, *, add_special_tokens: bool = True
    ) -> list[int]:
        return await self._prompts.of_text(prompt, field, add_special_tokens)

    async def tokens_of(
        self, request: PromptRequest, *, add_special_tokens: bool = True
    ) -> Sequence[int]:
        """With the placeholders of its images and videos expanded."""
        self.media.check(request)
        with self.media.memory.share() as share:
            token_ids, _ = await self._prompts.of_request(
                request, share, AbortSignal(), add_special_tokens
            )
        return token_ids

    async def detokenize(self, token_ids: Sequence[int], field: str, keep_special: bool) -> str:
        tokenizer = self.model.tokenizer_for(field)
        check_size(field, token_ids, MAX_DETOKENIZED_TOKENS, "ids in one text")
        check_token_ids(field, token_ids, self.cluster.limits().prompt_vocab_size)
        return await asyncio.to_thread(tokenizer.decode, token_ids, keep_special)

    def model_info(self) -> dict[str, Any]:
        return describe_model(self.model, self.cluster)

    async def drain(self) -> None:
        """Refuse new requests, say so to probes, and return once the running ones have ended."""
        await self.admission.drain()

    def close(self) -> None:
        """End every request with an error, so that none is cut off as if it were complete."""
        self.admission.cut_short()
        self._prompts.close()

    async def _unstarted_answers(
        self,
        requests: Sequence[GenerationRequest],
        meter: RequestMeter,
        signals: Sequence[AbortSignal],
        share: Share,
    ) -> list[_Answer]:
        """Every prompt is checked before any work starts."""
        model, limits = self.model, self.cluster.limits()
        if not limits.generates:
            raise InvalidRequest(
                "This model cannot generate: it has no language-model head, or is served with "
                "--is-embedding. Ask it for embeddings or scores."
            )
        planner = Planner(limits, model.eos_ids, model.sampling_defaults, count_answers(requests))
        all_terms = self._terms(requests, meter)
        answers: list[_Answer] = []
        for request, terms, signal in zip(requests, all_terms, signals, strict=True):
            if answers:
                await asyncio.sleep(0)  # short prompts are tokenized on the loop
            if field := request.field_that_needs_text:
                model.tokenizer_for(field)
                if model.makes_images:
                    raise invalid(field, "cannot be used: this model writes image tokens, not text")
            prompt, media = await self._prompts.of_request(request, share, signal)
            terms = replace(terms, media=media) if media else terms
            plan = planner.plan(request, prompt, await self._plan_reply(request, prompt), terms)
            run = PromptRun(plan, self.cluster, model.vocabulary, signal)
            answers += [partial(run.answer, len(answers) + each, each) for each in range(request.n)]
        return answers

    def _terms(self, requests: Sequence[PromptRequest], meter: RequestMeter) -> list[Terms]:
        """Called before anything is tokenized, so that a full cluster's refusal costs little."""
        meter.span.request_id = requests[0].batch_id or requests[0].id
        adapters = self.cluster.catalogue().adapters
        terms = [terms_of(request, self.model, adapters, meter.deadline) for request in requests]
        for request in requests:
            self.media.check(request)
        self.cluster.check_room(min(each.priority for each in terms))
        return terms

    async def _plan_reply(
        self, request: GenerationRequest, token_ids: Sequence[int]
    ) -> ReplyPlan | None:
        chat = request.prompt
        if not isinstance(chat, Chat):
            return None
        tokenizer = self.model.tokenizer_for(request.names.prompt)
        plan = partial(plan_reply, tokenizer, chat, token_ids, request.grammar)
        may_write_grammar = request.grammar or chat.tool_use.shown
        return await asyncio.to_thread(plan) if may_write_grammar else plan()


async def _merged(answers: Sequence[_Answer], meter: RequestMeter) -> AsyncGenerator[Delta, None]:
    """A delta is recorded when it is taken, and not while it waits for a slow client."""
    async with aclosing(interleave([each() for each in answers], MAX_ANSWERS_AT_ONCE)) as deltas:
        async for delta in deltas:
            meter.record(delta)
            yield delta
