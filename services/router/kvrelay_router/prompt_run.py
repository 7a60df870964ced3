"""Carries out one prompt's plan: its logprobs and states once, and then each of its choices."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from dataclasses import replace

from kvrelay.errors import Aborted, InvalidRequest, Superseded
from kvrelay.sampling.params import SamplingParams
from kvrelay.text.vocabulary import Vocabulary
from kvrelay_router.abort_signals import AbortedOnRequest, AbortGuard, AbortSignal
from kvrelay_router.answer import (
    Answer,
    Delta,
    Finish,
    PromptReport,
    detokenizer_for,
    word_without_stalling,
)
from kvrelay_router.cluster import Cluster, Route, Scores, TokenRequest, TokenUpdate
from kvrelay_router.echo import Echo, echo_of_text, echo_of_tokens
from kvrelay_router.planning import Plan

_INCOMPLETE = "The worker ended the answer before it was complete."


class PromptRun:
    def __init__(
        self, plan: Plan, cluster: Cluster, vocabulary: Vocabulary, abort: AbortSignal | None = None
    ) -> None:
        self._plan = plan
        self._cluster = cluster
        self._vocabulary = vocabulary
        self._abort = abort or AbortSignal()
        self._reading = asyncio.Lock()  # fair, so choice 0 also reaches the cluster first
        self._report: PromptReport | None = None
        self._scores: Scores | None = None
        self._has_answered = False

    async def answer(
        self, answer_index: int, choice: int, record: Callable[[Delta], None] = lambda delta: None
    ) -> AsyncGenerator[Delta, None]:
        """One choice's deltas, the last with a `finish`. `record` sees each before it is given.

        It is one generator, because every token would pay for each layer.
        """
        plan, guard, last = self._plan, AbortGuard(self._abort), None
        while last is None:
            report = await self._shared_report()
            answer = Answer(
                self._vocabulary, plan.request, report, plan.reply, answer_index, choice
            )
            if self._report and not plan.generates:
                last = answer.extend(TokenUpdate([], "length", self._route_of_prompt()))
                break
            route = None
            try:
                request = self._bound(plan.choice(choice))
                async with aclosing(self._cluster.generate(request)) as updates:
                    while True:
                        with guard:
                            update = await anext(updates)
                        if self._scores:
                            update = _with_cache_hit_of(self._scores, update)
                        route, delta = update.route, answer.extend(update)
                        if delta.finish:
                            break
                        self._has_answered = True
                        record(delta)
                        yield delta
                last = delta
            except StopAsyncIteration:
                raise Aborted(_INCOMPLETE) from None
            except AbortedOnRequest:
                ending = TokenUpdate([], "length", route or self._route_of_prompt())
                last = answer.extend(ending)._replace(finish=Finish("abort"))
            except Superseded:  # the weights changed after the prompt was scored: score it again
                if self._report is report:
                    self._report = None
                if self._has_answered:
                    raise
            except InvalidRequest as refusal:
                raise self._in_callers_terms(refusal, plan.first_choice.sampling) from None
        # After a stop string the workers are told first, however slowly the client reads.
        self._has_answered = True
        record(last)
        yield last

    async def _shared_report(self) -> PromptReport:
        """The first choice to ask reads the prompt. After an abort, the report is empty."""
        prompt = self._plan.prompt
        while True:
            try:
                async with self._reading:
                    with suppress(AbortedOnRequest):
                        self._report = self._report or await self._abort.guard(self._read_prompt)
                return self._report or PromptReport(prompt, len(prompt), [], None)
            except Superseded:
                if self._has_answered:
                    raise

    async def _read_prompt(self) -> PromptReport:
        plan, request = self._plan, self._plan.request
        for trial in plan.trials:
            try:
                await self._one_token(trial)
            except InvalidRequest as refusal:
                raise self._in_callers_terms(refusal, trial.sampling) from None
        scores, states = [], []
        if plan.score:
            self._scores = await self._cluster.score(plan.score)
            scores = self._scores.tokens[plan.scored_from - plan.score.scoring.start :]
            if plan.score.scoring.hidden_states:
                states = [token.hidden_state for token in self._scores.tokens]
        if request.hidden_states and not plan.generates:
            sampling = SamplingParams(max_new_tokens=1, hidden_states=True)
            step = self._bound(replace(plan.first_choice, sampling=sampling))
            states.append((await self._one_token(step)).tokens[0].hidden_state)
        echo = None
        if request.text.echo:
            echo = await word_without_stalling(len(plan.prompt), self._echo)
        return PromptReport(plan.prompt, plan.scored_from, scores, echo, states)

    async def _one_token(self, request: TokenRequest) -> TokenUpdate:
        async with aclosing(self._cluster.generate(request)) as updates:
            async for update in updates:
                return update
        raise Aborted(_INCOMPLETE)

    def _bound(self, request: TokenRequest) -> TokenRequest:
        """To the weights that scored the prompt."""
        if not self._scores:
            return request
        return replace(request, terms=replace(request.terms, binding=self._scores.binding))

    def _route_of_prompt(self) -> Route:
        if scores := self._scores:
            version = scores.binding.weight_version
            return Route(scores.worker, cached_tokens=scores.cached_tokens, weight_version=version)
        return Route("", weight_version=self._cluster.catalogue().weight_version)

    def _echo(self) -> Echo:
        request, token_ids = self._plan.request, self._plan.prompt
        if isinstance(request.prompt, str):
            return echo_of_text(self._vocabulary, token_ids, request.prompt)
        return echo_of_tokens(detokenizer_for(request.text, self._vocabulary, ()), token_ids)

    def _in_callers_terms(self, refusal: InvalidRequest, refused: SamplingParams) -> InvalidRequest:
        """Only workers can check a grammar or a processor's name."""
        request, fields = self._plan.request, self._plan.grammar_fields
        if request.constraint and refused.grammar is request.grammar:
            fields = [request.constraint.field]
        is_about_processor = "processor" in (refusal.param or "") or not fields
        if refused.processor and is_about_processor:
            fields = [request.names.processor]
        if not fields:
            return refusal
        return InvalidRequest(f"{' or '.join(fields)}: {refusal.message}", fields[0])


def _with_cache_hit_of(scores: Scores, update: TokenUpdate) -> TokenUpdate:
    """What a request computed for its own scores was no cache hit."""
    return replace(update, route=replace(update.route, cached_tokens=scores.cached_tokens))
