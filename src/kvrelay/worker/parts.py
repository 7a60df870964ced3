"""What a role's service has to work with."""

from collections.abc import Callable
from dataclasses import dataclass, field

import grpc

from kvrelay.cache.names import PageName, root_name
from kvrelay.engine.assembly import LoadedEngine
from kvrelay.engine.features import Features
from kvrelay.engine.loop import Observer
from kvrelay.errors import Unavailable
from kvrelay.scheduler.priority import PIN_PRIORITY
from kvrelay.scheduler.sequence import Sequence
from kvrelay.tasks import first_to_end
from kvrelay.telemetry.spans import tracer
from kvrelay.telemetry.timeline import StageDurations, Timeline, no_durations
from kvrelay.transfer.lender import Lender
from kvrelay.transfer.puller import Puller
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.wire import decode_layout
from kvrelay.worker.record import RecordKeeper
from kvrelay.worker.watch import Newsdesk


@dataclass(frozen=True)
class Worker:
    description: pb.WorkerDescription
    address: str
    engine: LoadedEngine
    lender: Lender
    puller: Puller
    keeper: RecordKeeper
    news: Newsdesk
    stage_durations: StageDurations = field(default_factory=no_durations)
    features: Features | None = None  # if the model has a vision tower

    async def run(self) -> None:
        """Until cancelled, or until a step or a change of weights fails."""
        await first_to_end(self.engine.loop.run(), self.keeper.run())

    def root(self, cache_salt: str) -> PageName:
        return root_name(self.engine.model_id, cache_salt)

    def bind(self, sequence: Sequence, cache_salt: str, terms: pb.RunTerms) -> None:
        """Give `sequence` its root and its terms. Submit it before awaiting anything."""
        keeper = self.keeper
        # Before a swap it still takes a stream in that only its old weights can finish.
        is_closed = keeper.is_swapping or (keeper.has_stale_weights and not sequence.is_resumed)
        if is_closed or terms.weights_id not in ("", self.engine.weights_id):
            raise Unavailable("The worker has other weights, or is changing them.")
        sequence.adapter, sequence.input_embeds = terms.adapter_id, terms.input_embeds
        sequence.media = decode_layout(terms)
        sequence.priority = min(terms.priority, PIN_PRIORITY - 1)
        sequence.root = root_name(
            self.engine.model_id, cache_salt, sequence.adapter, sequence.input_embeds
        )

    def timeline(self, sequence: Sequence, terms: pb.RunTerms) -> Timeline:
        origin = tracer().resume(terms.request_id, terms.trace_context)
        return Timeline(sequence, origin, self.description.id, self.stage_durations)

    def submit(
        self, sequence: Sequence, cache_salt: str, terms: pb.RunTerms, observer: Observer
    ) -> None:
        self.bind(sequence, cache_salt, terms)
        self.engine.loop.submit(sequence, observer)


@dataclass(frozen=True)
class Role:
    """Both roles run the same engine, and differ only in the service that feeds it."""

    name: str
    service: str  # its full name in worker.proto
    register: Callable[[Worker, grpc.aio.Server], None]
    decodes: bool
