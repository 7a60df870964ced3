"""A request's run on one decode worker, with the prefills that feed it."""

import asyncio
import contextlib
from dataclasses import replace
from typing import cast

from kvrelay.errors import Aborted, Overloaded, RequestError
from kvrelay.sampling.params import FinishReason, SampledToken
from kvrelay.telemetry.spans import current_span
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.wire import SHED, decode_failure, encode_sampling, read_token
from kvrelay_router.claim import Claim
from kvrelay_router.cluster import Route, TokenRequest, TokenUpdate
from kvrelay_router.fleet import Fleet
from kvrelay_router.known_pages import PromptNames
from kvrelay_router.placement import Placement
from kvrelay_router.sourcing import Wanted, keep_ticket
from kvrelay_router.worker_link import WorkerLink

MAX_UNREAD_TOKENS = 4096


class WorkerLost(Exception):
    """The decode worker has gone. Every token that it sent has been delivered."""


class WorkerLeaving(Exception):
    """The decode worker is draining, and another can go on from the tokens delivered."""


class Attempt:
    """`tokens` is the prompt and the output so far, and grows as the worker sends more."""

    def __init__(
        self,
        request: TokenRequest,
        tokens: list[int],
        earlier: Route,
        decode: WorkerLink,
        fleet: Fleet,
        placement: Placement,
        has_elder: bool,
        claim: Claim | None = None,
        names: PromptNames | None = None,
    ) -> None:
        self._claim = claim = claim or Claim(fleet, request.terms, request.cache_salt)
        self._names = names or claim.names(tokens)
        self._binding = claim.binding_on(decode)
        self._span = current_span().child("attempt", request.id, worker=decode.description.id)
        # It waits for its elder's pages, or has had its turn before, so no wait sheds it.
        self._may_be_shed = not (has_elder or earlier.migrations)
        self.route = self._earlier = replace(
            earlier,
            decode_worker=decode.description.id,
            weight_version=self._binding.weight_version,
        )
        self._request = request
        self._tokens = tokens
        self._decode = decode
        self._fleet = fleet
        self._turns = fleet.turns
        self._placement = placement
        self._undelivered: list[SampledToken] = []
        sampling = request.sampling
        self._has_bare_tokens = not (
            sampling.top_logprobs or sampling.logprob_token_ids or sampling.hidden_states
        )
        self._finish: FinishReason | None = None
        self._error: Exception | None = None
        self._loop = asyncio.get_running_loop()
        self._reader: asyncio.Future[None] | None = None  # while it waits for news
        self._sourcing: asyncio.Task[None] | None = None
        self._missing = len(tokens)  # at its last miss

        generated = len(tokens) - len(request.prompt)
        self._has_output = generated > 0
        has_peers = len(fleet.members) > 1 + len(fleet.ready("prefill"))
        start = pb.SequenceStart(
            tokens=tokens,
            generated=generated,
            sampling=encode_sampling(request.sampling),
            cache_salt=request.cache_salt,
            pull_threshold=placement.pull_threshold(fleet.ready("prefill"), has_elder, has_peers),
            terms=self._terms(),
            is_resumed=earlier.migrations > 0,
        )
        self._until_first_token, self._until_closed = contextlib.ExitStack(), contextlib.ExitStack()
        lacking = len(tokens) - decode.tokens_held(self._names)
        self._until_first_token.enter_context(decode.load.tokens(lacking))
        self._until_closed.enter_context(decode.running(self._names))
        now, crowd = self._loop.time(), decode.load.sequences
        self._until_closed.callback(self._record_pace, now, len(tokens), crowd)
        self._stream = decode.stream
        self._key = self._stream.start(start, self)

    async def next_update(self) -> TokenUpdate:
        while not self._undelivered:
            if self._error:
                raise self._error
            self._reader = self._loop.create_future()
            await self._reader
        tokens, self._undelivered = self._undelivered, []
        return TokenUpdate(tokens, self._finish, self.route)

    def close(self) -> None:
        self._stream.end(self._key, abort=self._finish is None)
        self._stop_sourcing()
        self._until_first_token.close()
        self._until_closed.close()
        self._span.end(type(self._error).__name__ if self._error else "")

    def on_event(self, event: pb.SequenceEvent) -> None:
        match event.WhichOneof("event"):
            case "token":
                message = event.token
                if self._has_bare_tokens:  # even a message's empty lists are slow to read
                    token = SampledToken(message.id, message.logprob)
                else:
                    token = read_token(message)
                self._tokens.append(token.id)
                self._undelivered.append(token)
                self._wake_reader()
                if message.finish_reason:
                    self._finish = cast(FinishReason, message.finish_reason)
                    self.close()  # or a slow reader would count as load, and hold up a drain
                elif len(self._undelivered) > MAX_UNREAD_TOKENS:
                    self._undelivered.clear()
                    self._end(Aborted(f"The client fell {MAX_UNREAD_TOKENS} tokens behind."))
            case "miss":
                self._on_miss(event.miss)
            case "history":  # it comes just before the first token
                self._claim.bound = self._binding
                self._until_first_token.close()
                self._record(event.history)
            case "failure":
                self._end(decode_failure(event.failure))

    def on_lost(self) -> None:
        self._end(WorkerLost())

    def on_draining(self) -> None:
        with contextlib.suppress(RequestError):  # its adapter has gone, so it can only stay
            if any(link.state == "ready" for link in self._claim.workers("decode")):
                self._end(WorkerLeaving())

    def _record_pace(self, started: float, length_before: int, crowd_before: int) -> None:
        pace, tokens = self._decode.pace, len(self._tokens) - length_before
        now, crowd = self._loop.time(), self._decode.load.sequences
        pace.record(started, now, self._request.terms.deadline, tokens, (crowd_before + crowd) / 2)
        if self._finish:
            pace.record_length(tokens)

    def _terms(self) -> pb.RunTerms:
        terms = self._claim.run_terms(self._binding, self._span)
        if not self._may_be_shed:
            terms.most_queue_seconds = 0
        return terms

    def _on_miss(self, miss: pb.SequenceMiss) -> None:
        self._stop_sourcing()
        has_pulled_nothing, self._missing = miss.missing >= self._missing, miss.missing
        if miss.failed_worker_id:
            self._claim.note_failed_source(miss.failed_worker_id)
            if has_pulled_nothing and self._may_be_shed and self._claim.patience <= 0:
                self._end(Overloaded(SHED))  # by its prefill worker, most likely
                return
        self._sourcing = asyncio.create_task(self._answer_miss(miss))

    def _end(self, error: Exception) -> None:
        self._error = self._error or error
        self._wake_reader()
        self.close()

    def _wake_reader(self) -> None:
        if self._reader:
            self._turns.wake(self._reader)
            self._reader = None

    def _record(self, history: pb.SequenceHistory) -> None:
        earlier = self._earlier
        self.route = replace(
            earlier,
            prefill_worker=history.prefill_worker_id or earlier.prefill_worker,
            cached_tokens=earlier.cached_tokens if self._has_output else history.cached_tokens,
            transferred_tokens=earlier.transferred_tokens + history.transferred_tokens,
            retractions=earlier.retractions + history.retractions,
            verify_steps=earlier.verify_steps + history.verify_steps,
            queue_seconds=earlier.queue_seconds + history.queue_seconds,
            pull_seconds=earlier.pull_seconds + history.pull_seconds,
        )

    async def _answer_miss(self, miss: pb.SequenceMiss) -> None:
        """Decode has reserved room, so a prefill started now has a reader waiting for it."""
        self._span.adopt()
        fleet, request, adapter_id = self._fleet, self._request, self._binding.adapter_id
        prefill = fleet.ready("prefill") if self._claim.may_use_prefill else []
        if adapter_id:
            prefill = [link for link in prefill if adapter_id in link.standing.adapters]
        supply = self._placement.supply(prefill, fleet.members, self._decode, miss, self._names)
        if not supply.prefill:
            held = supply.holder.tokens_held(self._names) if supply.holder else 0
            left = max(0, min(miss.missing, miss.length - held))
            self._until_first_token.enter_context(self._decode.load.computing(left))

        def deliver(source: pb.PageSource) -> None:
            source.miss_number = miss.number
            self._stream.send_source(self._key, source)

        wanted = Wanted(request.id, self._names, miss.length, request.cache_salt, self._terms())
        await keep_ticket(wanted, supply, deliver)

    def _stop_sourcing(self) -> None:
        if self._sourcing:
            self._sourcing.cancel()
