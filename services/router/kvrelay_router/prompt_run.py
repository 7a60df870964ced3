"""Carries out one prompt's plan: its logprobs once, and then each of its choices."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

from kvrelay.errors import Aborted, InvalidRequest
from kvrelay.text.vocabulary import Vocabulary
from kvrelay_router.answer import (
    Answer,
    Delta,
    PromptReport,
    detokenizer_for,
    word_without_stalling,
)
from kvrelay_router.cluster import Cluster, Route, Scores, TokenUpdate
from kvrelay_router.echo import Echo, echo_of_text, echo_of_tokens
from kvrelay_router.planning import Plan


class PromptRun:
    def __init__(self, plan: Plan, cluster: Cluster, vocabulary: Vocabulary) -> None:
        self._plan = plan
        self._cluster = cluster
        self._vocabulary = vocabulary
        self._reading = asyncio.Lock()  # fair, so choice 0 also reaches the cluster first
        self._report: PromptReport | None = None
        self._scores: Scores | None = None

    async def answer(self, answer_index: int, choice: int) -> AsyncGenerator[Delta, None]:
        """One choice's deltas, the last with a `finish`."""
        plan = self._plan
        async with self._reading:
            self._report = self._report or await self._read_prompt()
        answer = Answer(
            self._vocabulary, plan.request, self._report, plan.reply, answer_index, choice
        )
        scores = self._scores
        if not plan.generates:
            route = (
                Route(scores.worker, cached_tokens=scores.cached_tokens) if scores else Route("")
            )
            yield answer.extend(TokenUpdate([], "length", route))
            return
        try:
            async with aclosing(self._cluster.generate(plan.choice(choice))) as updates:
                async for update in updates:
                    delta = answer.extend(update)
                    if scores:  # what this request computed for its logprobs was no cache hit
                        route = replace(delta.route, cached_tokens=scores.cached_tokens)
                        delta = delta._replace(route=route)
                    if delta.finish:
                        break
                    yield delta
                else:
                    raise Aborted("The worker ended the answer before it was complete.")
        except InvalidRequest as refusal:
            raise self._in_callers_terms(refusal) from None
        # After a stop string the workers are told first, however slowly the client reads.
        yield delta

    async def _read_prompt(self) -> PromptReport:
        plan = self._plan
        if plan.score:
            self._scores = await self._cluster.score(plan.score)
        is_wanted = plan.scored_from < len(plan.prompt)
        scores = self._scores.tokens if self._scores and is_wanted else []
        echo = None
        if plan.request.text.echo:
            echo = await word_without_stalling(len(plan.prompt), self._echo)
        return PromptReport(plan.prompt, plan.scored_from, scores, echo)

    def _echo(self) -> Echo:
        request, token_ids = self._plan.request, self._plan.prompt
        if isinstance(request.prompt, str):
            return echo_of_text(self._vocabulary, token_ids, request.prompt)
        return echo_of_tokens(detokenizer_for(request.text, self._vocabulary, ()), token_ids)

    def _in_callers_terms(self, refusal: InvalidRequest) -> InvalidRequest:
        """Only workers can check a grammar or a processor's name."""
        request = self._plan.request
        fields = self._plan.grammar_fields
        is_about_processor = "processor" in (refusal.param or "") or not fields
        if request.sampling.processor and is_about_processor:
            fields = [request.names.processor]
        if not fields:
            return refusal
        return InvalidRequest(f"{' or '.join(fields)}: {refusal.message}", fields[0])
