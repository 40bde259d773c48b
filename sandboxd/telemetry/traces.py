"""Sends spans to a collector, from a thread and a bounded queue, so that no run waits for it."""

import asyncio
import logging
import os
import ssl
import threading
from collections.abc import Callable, Mapping
from datetime import datetime

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from sandboxd import __version__
from sandboxd.errors import Refusal
from sandboxd.records.events import Event
from sandboxd.telemetry.complaints import Complaints
from sandboxd.telemetry.settings import Tracing
from sandboxd.telemetry.spans import RunSpans

FLUSH_SECONDS = 2


class Traces:
    def __init__(self, tracing: Tracing, complaints: Complaints) -> None:
        self._complaints = complaints
        log = logging.getLogger("opentelemetry")
        log.handlers, log.propagate = [_Relay(complaints)], False
        logging.getLogger("opentelemetry.trace").setLevel(logging.ERROR)  # a caller's TRACESTATE is no fault of ours
        logging.getLogger("opentelemetry.util.re").setLevel(logging.ERROR)  # it would quote a header
        ours = {"service.name": "sandboxd", "service.version": __version__, "host.name": os.uname().nodename}
        roots = ssl.get_default_verify_paths()  # the exporter would bring a list of its own
        try:
            resource = Resource.create(ours).merge(OTELResourceDetector().detect())
            self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
            exporter = OTLPSpanExporter(
                certificate_file=tracing.certificate or roots.cafile or roots.capath, timeout=tracing.timeout_seconds
            )
            self._provider.add_span_processor(BatchSpanProcessor(exporter))
        except (ValueError, RuntimeError) as error:
            raise Refusal(f"cannot use the OTEL_* variables: {error}") from None
        self._tracer = self._provider.get_tracer("sandboxd", __version__)

    def watch(self, run_id: str, environment: Mapping[str, str]) -> Callable[[datetime, Event], None]:
        return RunSpans(self._tracer, run_id, environment).fold

    async def close(self) -> None:
        # The SDK takes no time limit here, and the loop's own threads would be waited for at exit.
        flushing = threading.Thread(target=self._provider.shutdown, daemon=True)
        flushing.start()
        await asyncio.to_thread(flushing.join, FLUSH_SECONDS)
        if flushing.is_alive():
            self._complaints.add("export", f"the collector did not take the last spans in {FLUSH_SECONDS} s")


class _Relay(logging.Handler):
    """The SDK's warnings, as single lines."""

    def __init__(self, complaints: Complaints) -> None:
        super().__init__(logging.WARNING)
        self._complaints = complaints

    def emit(self, record: logging.LogRecord) -> None:
        if "TRACES_SAMPLER_ARG" not in record.getMessage():  # leaving it unset is allowed
            self._complaints.add("export", f"OpenTelemetry: {' '.join(record.getMessage().split())[:300]}")
