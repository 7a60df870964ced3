"""Where traces go, if anywhere: only --otlp-traces-endpoint turns them on."""

import logging
from typing import Literal, NamedTuple
from urllib.parse import urlsplit

from kvrelay.config.settings import LogSettings
from kvrelay.errors import SetupError
from kvrelay.telemetry.spans import install_tracer

log = logging.getLogger(__name__)

_FORMS = "http(s)://host:4318/v1/traces, or for gRPC host:4317 or grpc(s)://host:4317"


class Collector(NamedTuple):
    protocol: Literal["http", "grpc", "grpcs"]
    target: str  # a URL for HTTP, and host:port for gRPC


def collector_at(endpoint: str) -> Collector:
    """The endpoint is not repeated in errors, since it may hold a password."""
    try:
        url = urlsplit(endpoint if "://" in endpoint else f"grpc://{endpoint}")
        host, port = url.hostname, url.port
    except ValueError:
        raise SetupError(f"--otlp-traces-endpoint must be {_FORMS}.") from None
    if "@" in url.netloc:
        raise SetupError(
            "--otlp-traces-endpoint may not hold a password: use OTEL_EXPORTER_OTLP_HEADERS."
        )
    has_path = url.path not in ("", "/")
    if host and url.scheme in ("http", "https"):
        return Collector("http", (url if has_path else url._replace(path="/v1/traces")).geturl())
    if host and port and url.scheme in ("grpc", "grpcs") and not has_path:
        return Collector("grpc" if url.scheme == "grpc" else "grpcs", url.netloc)
    raise SetupError(f"--otlp-traces-endpoint must be {_FORMS}.")


def start_tracing(service: str, settings: LogSettings) -> None:
    if not settings.otlp_traces_endpoint:
        return
    collector = collector_at(settings.otlp_traces_endpoint)
    try:
        from kvrelay.telemetry.otlp import OtlpTracer

        install_tracer(OtlpTracer(f"kvrelay-{service}", *collector, settings.trace_sample_ratio))
    except ImportError as error:
        raise SetupError(
            "--otlp-traces-endpoint needs OpenTelemetry: `pip install 'kvrelay[tracing]'`."
        ) from error
    log.info("Sending traces to %s.", collector.target.partition("?")[0])
