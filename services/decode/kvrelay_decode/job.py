"""One sequence on a decode worker: gets its KV, and reports its tokens."""

import asyncio
import logging
import time
from collections.abc import Callable

from kvrelay.engine.loop import Observer
from kvrelay.errors import Overloaded, RequestError
from kvrelay.sampling.params import SampledToken
from kvrelay.scheduler.sequence import Phase, Sequence
from kvrelay.transfer.transport import PullFailed
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.wire import SHED, SILENCE_SECONDS, decode_sampling, encode_failure, write_token
from kvrelay.worker.parts import Worker

log = logging.getLogger(__name__)

_MAX_FAILED_PULLS = 2
_SOURCE_SECONDS = 2 * SILENCE_SECONDS  # the router may first wait out a silent prefill worker


class Job(Observer):
    def __init__(
        self,
        worker: Worker,
        start: pb.SequenceStart,
        new_event: Callable[[], pb.SequenceEvent],
        on_end: Callable[[], object],
    ) -> None:
        self._worker = worker
        self._start = start
        self._loop = worker.engine.loop
        self._puller = worker.puller
        self._setup = worker.engine.sampling
        self._is_submitted = False
        self._new_event = new_event
        self._on_end = on_end
        self._sequence = Sequence(
            list(start.tokens),
            b"",
            decode_sampling(start.sampling),
            start.pull_threshold or None,
            start.generated,
            input_embeds=start.terms.input_embeds,
            is_resumed=start.is_resumed,
        )
        self._timeline = worker.timeline(self._sequence, start.terms)
        self._arrival: float | None = time.monotonic()  # until it is first admitted
        self._history = pb.SequenceHistory()
        self._history_is_sent = False
        self._misses = 0
        self._failed_sources: list[str] = []
        self._task: asyncio.Task[None] | None = None  # preparing it, and later fetching its KV
        self._source: asyncio.Future[pb.PageSource] | None = None
        self._shedding: asyncio.TimerHandle | None = None

    def start(self) -> None:
        self._task = asyncio.create_task(self._submit())

    def use_source(self, source: pb.PageSource) -> None:
        if self._source and not self._source.done() and source.miss_number == self._misses:
            self._source.set_result(source)

    def abort(self) -> None:
        self._withdraw()
        self._timeline.end()
        self._on_end()

    def admitted(self) -> None:
        self._timeline.look()
        self._stop_shedding()
        self._history_is_sent = False
        if self._arrival is not None:
            self._history.queue_seconds = time.monotonic() - self._arrival
            self._history.cached_tokens = self._sequence.filled
            self._arrival = None
        if self._sequence.phase is Phase.PULLING:
            self._task = asyncio.create_task(self._fetch())

    def retracted(self) -> None:
        self._timeline.look()
        self._stop_task()

    def sampled(self, tokens: list[SampledToken]) -> None:
        sequence = self._sequence
        if self._setup.speculates:  # kept current, since the router may end the answer at any step
            self._history.verify_steps += 1
            self._history_is_sent = False
        if not self._history_is_sent:
            self._timeline.look()
            self._history.retractions = sequence.retractions
            self._new_event().history.CopyFrom(self._history)
            self._history_is_sent = True
            if sequence.pull_threshold:
                # Prefill has never seen the generated tokens, so after a retraction it would
                # compute them all. That pays only for a long miss.
                one_step = self._loop.scheduler.config.mixed_chunk_rows
                sequence.pull_threshold = max(sequence.pull_threshold, one_step + 1)
        for token in tokens:
            message = self._new_event().token
            write_token(message, token)
        if sequence.finish:
            message.finish_reason = sequence.finish
            self._timeline.end()
            self._on_end()

    def failed(self, error: RequestError) -> None:
        self._timeline.end(type(error).__name__)
        self._stop_shedding()
        self._new_event().failure.CopyFrom(encode_failure(error))
        self._on_end()

    def _withdraw(self) -> None:
        self._stop_task()
        self._stop_shedding()
        if self._is_submitted:
            self._loop.end(self._sequence)

    def _shed(self) -> None:
        self._withdraw()
        self.failed(Overloaded(SHED))

    def _stop_shedding(self) -> None:
        if self._shedding:
            self._shedding.cancel()

    def _stop_task(self) -> None:
        if self._task:
            self._task.cancel()

    async def _submit(self) -> None:
        self._timeline.origin.adopt()
        sequence = self._sequence
        assert sequence.sampling is not None
        try:
            self._loop.limits.check(sequence)  # before its helpers rely on its token ids
            prompt_length = len(sequence.tokens) - sequence.generated
            lead = self._start.terms.media.lead
            sequence.shaper, sequence.drafter = await self._setup.helpers(
                sequence.sampling, sequence.tokens, prompt_length, sequence.input_embeds, lead
            )
            self._worker.submit(sequence, self._start.cache_salt, self._start.terms, self)
            self._is_submitted = True
            if seconds := self._start.terms.most_queue_seconds:
                self._shedding = asyncio.get_running_loop().call_later(seconds, self._shed)
        except RequestError as error:
            self.failed(error)
        except Exception:
            log.exception("A request could not be prepared.")
            self.failed(RequestError("Internal error. The decode worker's log has the details."))

    async def _fetch(self) -> None:
        self._timeline.origin.adopt()
        sequence, scheduler = self._sequence, self._loop.scheduler
        started = time.monotonic()
        source = await self._ask_for_source()
        try:
            if source.ticket:
                await self._pull(source)
        except Exception as error:
            # Whatever went wrong, it is a cache miss. Only a surprise is worth a traceback.
            surprise = not isinstance(error, PullFailed)
            log.warning("Pulling from %s failed: %s", source.worker_id, error, exc_info=surprise)
            self._failed_sources.append(source.worker_id)
            if len(self._failed_sources) >= _MAX_FAILED_PULLS:
                sequence.pull_threshold = None
            scheduler.requeue(sequence)
            self._timeline.look(type(error).__name__)
        else:
            scheduler.start_running(sequence)
            self._timeline.look()
        self._history.pull_seconds += time.monotonic() - started
        self._loop.wake()

    async def _ask_for_source(self) -> pb.PageSource:
        self._misses += 1
        miss = self._new_event().miss
        miss.number = self._misses
        miss.length = self._sequence.prefix_length
        miss.missing = self._sequence.unplanned_prefix
        miss.lacks_media = self._sequence.lacks_media
        miss.failed_worker_id = self._failed_sources[-1] if self._failed_sources else ""
        self._source = asyncio.get_running_loop().create_future()
        try:
            async with asyncio.timeout(_SOURCE_SECONDS):
                return await self._source
        except TimeoutError:
            return pb.PageSource()

    async def _pull(self, source: pb.PageSource) -> None:
        history = self._history

        def count(tokens: int) -> None:
            history.transferred_tokens += tokens
            if not source.length:  # an offer is of a peer's cache, and no prefill
                history.prefill_worker_id = source.worker_id

        cached_by_holder = await self._puller.pull(self._sequence, source, count)
        if not self._sequence.generated and self._misses == 1:  # later, it has our own work cached
            history.cached_tokens = cached_by_holder
