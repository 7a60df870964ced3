"""Spans that OpenTelemetry's SDK records and exports. Imported only when tracing is on."""

import logging
import os
import threading

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.sdk.trace.sampling import ParentBasedTraceIdRatio
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from kvrelay.telemetry.spans import Attribute, Carrier, Span, Tracer

_CLOSE_SECONDS = 2.0
_BATCH_MILLISECONDS = 1000  # what a killed process loses
_W3C = TraceContextTextMapPropagator()


class _RecordedSpan(Span):
    def __init__(self, source: trace.Tracer, span: trace.Span, request_id: str = "") -> None:
        super().__init__(request_id)
        self._source = source
        self._span = span
        self._as_parent = trace.set_span_in_context(span, Context())

    @property
    def trace_id(self) -> str:
        return trace.format_trace_id(self._span.get_span_context().trace_id)

    def carrier(self) -> Carrier:
        carrier: dict[str, str] = {}
        _W3C.inject(carrier, self._as_parent)
        return carrier

    def child(self, name: str, request_id: str = "", **attributes: Attribute) -> Span:
        span = self._source.start_span(name, self._as_parent, attributes=_named(attributes))
        return _RecordedSpan(self._source, span, request_id or self.request_id)

    def note(self, **attributes: Attribute) -> None:
        if self._span.is_recording():
            self._span.set_attributes(_named(attributes))

    def end(self, error: str = "") -> None:
        span = self._span
        if not span.is_recording():
            return
        if self.request_id:
            span.set_attribute("kvrelay.request_id", self.request_id)
        if error:
            span.set_attribute("error.type", error)
            span.set_status(trace.StatusCode.ERROR)
        span.end()


class OtlpTracer(Tracer):
    """Its provider is not the global one, so no library adds spans of its own."""

    def __init__(self, service: str, protocol: str, target: str, sample_ratio: float) -> None:
        # It would log, word for word, every malformed `tracestate` that a caller sends.
        logging.getLogger("opentelemetry.trace.span").setLevel(logging.ERROR)
        named = {} if os.environ.get("OTEL_SERVICE_NAME") else {"service.name": service}
        self._provider = TracerProvider(
            ParentBasedTraceIdRatio(sample_ratio), Resource.create(named), shutdown_on_exit=False
        )
        # It sends from a thread, and drops spans when its queue is full.
        sender = BatchSpanProcessor(
            _exporter(protocol, target), schedule_delay_millis=_BATCH_MILLISECONDS
        )
        self._provider.add_span_processor(sender)
        self._source = self._provider.get_tracer("kvrelay")

    def begin(self, name: str, caller: Carrier) -> Span:
        span = self._source.start_span(name, _W3C.extract(caller), trace.SpanKind.SERVER)
        return _RecordedSpan(self._source, span) if span.is_recording() else Span()

    def resume(self, request_id: str, carrier: Carrier) -> Span:
        parent = trace.get_current_span(_W3C.extract(carrier))
        if not parent.get_span_context().trace_flags.sampled:
            return Span(request_id)
        return _RecordedSpan(self._source, parent, request_id)

    def close(self) -> None:
        # The SDK would go on trying a dead collector for much longer.
        closing = threading.Thread(target=self._provider.shutdown, daemon=True)
        closing.start()
        closing.join(_CLOSE_SECONDS)


def _named(attributes: dict[str, Attribute]) -> dict[str, Attribute]:
    return {f"kvrelay.{name}": value for name, value in attributes.items()}


def _exporter(protocol: str, target: str) -> SpanExporter:
    if protocol == "http":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        return over_http.OTLPSpanExporter(target)
    from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

    return over_grpc.OTLPSpanExporter(target, insecure=protocol == "grpc")
