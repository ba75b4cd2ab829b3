"""Hands spans to OpenTelemetry's SDK, which posts them in batches from a thread of its own."""

import os

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.sdk.trace.sampling import TraceIdRatioBased

from nightdesk.shared.settings.main import Tracing
from nightdesk.shared.tracing.spans import Span

_PATIENCE_SECONDS = 5  # for one batch with its retries, and so for the last one when a process ends


class _GivenIds(IdGenerator):
    """Gives the SDK ids that were chosen when the work began. Spans are sent only from the event loop's thread."""

    trace = span = 0

    def generate_trace_id(self) -> int:
        return self.trace

    def generate_span_id(self) -> int:
        return self.span


class Exporter:
    """Its provider is not made the global one, or libraries would add spans of their own, with people's words."""

    def __init__(self, settings: Tracing, process: str) -> None:
        headers = {name: value.get_secret_value() for name, value in settings.headers.items()}
        address = f"{str(settings.endpoint).rstrip('/').removesuffix('/v1/traces')}/v1/traces"
        self._ids = _GivenIds()
        self._provider = TracerProvider(
            TraceIdRatioBased(settings.sample),  # by the trace's id alone, so that all processes agree
            Resource.create({"service.name": settings.service, "nightdesk.process": process}),
            shutdown_on_exit=False,
            id_generator=self._ids,
        )
        authorities = os.environ.get("SSL_CERT_FILE")  # by itself, the exporter trusts only certifi's
        otlp = OTLPSpanExporter(address, authorities, headers=headers, timeout=_PATIENCE_SECONDS)
        self._provider.add_span_processor(BatchSpanProcessor(otlp))
        self._tracer = self._provider.get_tracer("nightdesk")

    def send(self, span: Span) -> None:
        trace_id, span_id, parent_id = span.ids.split("-")
        self._ids.trace, self._ids.span = int(trace_id, 16), int(span_id, 16)
        parent = trace.NonRecordingSpan(_context(trace_id, parent_id)) if parent_id else trace.INVALID_SPAN
        attributes = {**span.attributes, "error.type": span.error}
        made = self._tracer.start_span(
            span.name,
            trace.set_span_in_context(parent, Context()),
            trace.SpanKind[span.kind],
            {name: value for name, value in attributes.items() if value is not None},
            [trace.Link(_context(*link.split("-")[:2])) for link in span.links],
            int(span.began_at * 1e9),
        )
        if span.error:
            made.set_status(trace.StatusCode.ERROR)
        made.end(int(max(span.ended_at, span.began_at) * 1e9))

    def close(self) -> None:
        self._provider.shutdown()


def _context(trace_id: str, span_id: str) -> trace.SpanContext:
    return trace.SpanContext(int(trace_id, 16), int(span_id, 16), True, trace.TraceFlags(trace.TraceFlags.SAMPLED))
