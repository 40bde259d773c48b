"""A run's events as spans, with model calls by OpenTelemetry's GenAI conventions.

No span holds a command's arguments, a prompt, a reply or a URL. What an agent chooses is cut short and counted.
"""

import os
import re
from collections import Counter
from collections.abc import Mapping
from datetime import datetime

from msgspec.structs import asdict
from opentelemetry.context import Context
from opentelemetry.trace import INVALID_SPAN, Span, SpanKind, StatusCode, Tracer, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from firewall.alerts import Alert
from firewall.events import NetworkVerdict
from proxy.llm.events import ModelCallEnded, ModelCallRefused
from sandboxd.audit.events import CallRefused
from sandboxd.records.events import Event, RunEnded, RunStarted
from sandboxd.telemetry.outcomes import has_failed, result_of

MAX_TEXT = 256
# For each run. The refusals together stay under the SDK's 128 events a span.
MOST = {"llm.calls": 1000, "alerts": 32, "network.refusals": 64, "llm.refusals": 32, "syscall.refusals": 16}
_PROVIDER_NAMES = {
    "gemini": "gcp.gemini",
    "vertex": "gcp.vertex_ai",
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
}
# By the end of the endpoint; the first match counts. The conventions have no name for the first two.
_OPERATIONS = {
    re.compile("^GET "): "list_models",
    re.compile("(count_tokens|input_tokens|countTokens|count-tokens:rawPredict)$"): "count_tokens",
    re.compile("(/embeddings|:embedContent|:batchEmbedContents)$"): "embeddings",
    re.compile(":(generateContent|streamGenerateContent)$"): "generate_content",
    re.compile("(?<!/chat)/completions$"): "text_completion",
}
_FROM_CALLER = {"cicd.pipeline.name": "GITHUB_WORKFLOW", "cicd.pipeline.run.id": "GITHUB_RUN_ID"}

Value = str | int | float


class RunSpans:
    def __init__(self, tracer: Tracer, run_id: str, environment: Mapping[str, str]) -> None:
        self._tracer, self._run_id, self._environment = tracer, run_id, environment
        self._run: Span = INVALID_SPAN
        self._seen: Counter[str] = Counter()
        self._credits = 0.0

    def fold(self, time: datetime, event: Event) -> None:
        if isinstance(event, NetworkVerdict):
            if not event.allowed and self._has_room("network.refusals"):
                about = {"server.address": event.host, "server.port": event.port, "sandboxd.network.via": event.via}
                self._note(time, "sandboxd.network.refused", about | {"sandboxd.network.rule": event.rule})
        elif isinstance(event, CallRefused):
            if self._has_room("syscall.refusals"):
                self._note(time, "sandboxd.syscall.refused", {"sandboxd.syscall.name": event.call})
        elif isinstance(event, ModelCallRefused):
            if self._has_room("llm.refusals"):
                about = {"gen_ai.provider.name": _provider(event.provider), "http.response.status_code": event.status}
                self._note(time, "sandboxd.llm.refused", about | {"sandboxd.budget": event.budget})
        elif isinstance(event, ModelCallEnded):
            self._credits += event.credits
            if self._has_room("llm.calls"):
                self._trace_call(time, event)
        elif isinstance(event, Alert):
            if self._has_room("alerts"):  # a span, since an event would wait for the run's end
                about = {"sandboxd.alert.kind": event.kind, "sandboxd.alert.message": event.message}
                span = self._child(f"alert {event.kind}", SpanKind.INTERNAL, _nanoseconds(time), about)
                _end(span, time, event.kind)
        elif isinstance(event, RunStarted):
            self._start(time, event)
        elif isinstance(event, RunEnded):
            self._finish(time, event)

    def _has_room(self, kind: str) -> bool:
        self._seen[kind] += 1
        return self._seen[kind] <= MOST[kind]

    def _note(self, time: datetime, name: str, about: Mapping[str, Value | None]) -> None:
        self._run.add_event(name, _attributes(about), _nanoseconds(time))

    def _child(self, name: str, kind: SpanKind, start: int, about: Mapping[str, Value | None]) -> Span:
        attributes = _attributes({"sandboxd.run.id": self._run_id, **about})
        return self._tracer.start_span(_text(name), set_span_in_context(self._run), kind, attributes, start_time=start)

    def _start(self, time: datetime, started: RunStarted) -> None:
        given = self._environment
        carrier = {name: given[name.upper()][:512] for name in ("traceparent", "tracestate") if name.upper() in given}
        about: dict[str, Value | None] = {
            "sandboxd.run.id": self._run_id,
            "sandboxd.caller.uid": started.caller,
            "process.executable.name": os.path.basename(started.command[0]),
            **{key: given.get(name) for key, name in _FROM_CALLER.items()},
        }
        parent = TraceContextTextMapPropagator().extract(carrier, Context())
        self._run = self._tracer.start_span(
            "sandboxd run", parent, SpanKind.SERVER, _attributes(about), start_time=_nanoseconds(time)
        )

    def _finish(self, time: datetime, ended: RunEnded) -> None:
        result, used = result_of(ended), ended.used
        about: dict[str, Value | None] = {
            "sandboxd.run.result": result,
            "process.exit.code": ended.exit_status,
            **{f"sandboxd.run.{name}": value for name, value in (asdict(used) if used else {}).items()},
            "sandboxd.llm.credits": round(self._credits, 9),
            **{f"sandboxd.{kind}": self._seen[kind] for kind in MOST},
        }
        self._run.set_attributes(_attributes(about))
        _end(self._run, time, None if result in ("success", "skipped") else result)

    def _trace_call(self, time: datetime, call: ModelCallEnded) -> None:
        operation = next((name for pattern, name in _OPERATIONS.items() if pattern.search(call.endpoint)), "chat")
        about: dict[str, Value | None] = {
            "gen_ai.operation.name": operation,
            "gen_ai.provider.name": _provider(call.provider),
            "gen_ai.request.model": call.model,
            "http.response.status_code": call.status,
            "sandboxd.llm.credits": call.credits,
            "sandboxd.llm.estimated": call.estimated,
        }
        if usage := call.usage:
            about |= {
                "gen_ai.usage.input_tokens": usage.input + usage.cache_read + usage.cache_write,
                "gen_ai.usage.cache_read.input_tokens": usage.cache_read,
                "gen_ai.usage.cache_write.input_tokens": usage.cache_write,
                "gen_ai.usage.output_tokens": usage.output,
                "gen_ai.usage.reasoning.output_tokens": usage.reasoning,
            }
        name = f"{operation} {call.model}" if call.model else operation
        span = self._child(name, SpanKind.CLIENT, _nanoseconds(time) - int(call.seconds * 1e9), about)
        error = str(call.status) if (call.status or 0) >= 400 else "_OTHER"
        _end(span, time, error if has_failed(call) else None)


def _end(span: Span, time: datetime, error: str | None) -> None:
    if error:
        span.set_attribute("error.type", error)
        span.set_status(StatusCode.ERROR)
    span.end(_nanoseconds(time))


def _provider(name: str | None) -> str | None:
    return name and _PROVIDER_NAMES.get(name, name)


def _attributes(about: Mapping[str, Value | None]) -> dict[str, Value]:
    return {key: _text(value) if isinstance(value, str) else value for key, value in about.items() if value is not None}


def _text(text: str) -> str:
    """One string that is not UTF-8 would spoil a whole batch, with other runs' spans in it."""
    return text[:MAX_TEXT].encode(errors="replace").decode()


def _nanoseconds(time: datetime) -> int:
    return round(time.timestamp() * 1e6) * 1000
