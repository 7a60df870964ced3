"""The tracing interface: which request the current task works for, and the spans of that work.

A plain `Span` records nothing and only carries the request's id, for log lines.
"""

import contextlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar

Attribute = str | int | float | bool
Carrier = Mapping[str, str]  # W3C Trace Context: `traceparent` and `tracestate`


class Span:
    """Attributes and errors never hold a prompt, an answer, a key or an error's message."""

    def __init__(self, request_id: str = "") -> None:
        self.request_id = request_id

    @property
    def trace_id(self) -> str:
        """Empty unless the request is being traced."""
        return ""

    def carrier(self) -> Carrier:
        """For another process to make its spans children of this one."""
        return {}

    def child(self, name: str, request_id: str = "", **attributes: Attribute) -> "Span":
        return Span(request_id or self.request_id)

    def note(self, **attributes: Attribute) -> None:
        pass

    def end(self, error: str = "") -> None:
        """`error` is a kind, such as a class's name. Only the first call counts."""

    def adopt(self) -> None:
        """The rest of the current task, and the tasks that it starts, work for this span."""
        _current.set(self)


class Tracer:
    """Records nothing. `otlp.OtlpTracer` is the one that exports."""

    def begin(self, name: str, caller: Carrier) -> Span:
        """The first span of a request, under its caller's if it has one."""
        return Span()

    def resume(self, request_id: str, carrier: Carrier) -> Span:
        """Stands for a span of another process, so it is only there to have children."""
        return Span(request_id)

    def close(self) -> None:
        """Flushes the spans that have ended, with a short timeout."""


_NO_SPAN = Span()
_current: ContextVar[Span] = ContextVar("span", default=_NO_SPAN)
_tracer = Tracer()


def current_span() -> Span:
    return _current.get()


def tracer() -> Tracer:
    return _tracer


def install_tracer(new: Tracer) -> None:
    global _tracer
    _tracer = new


@contextlib.contextmanager
def spanned(name: str, **attributes: Attribute) -> Iterator[Span]:
    """Records the block as a child of the current span."""
    span = current_span().child(name, "", **attributes)
    try:
        yield span
    except Exception as error:
        span.end(type(error).__name__)
        raise
    finally:
        span.end()
