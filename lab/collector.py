"""An OTLP collector: a site of the lab's that decodes the protocol's own protobuf."""

import gzip
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from lab.internet import Reply, Request


@dataclass
class Span:
    message: Any
    resource: dict[str, Any]
    attributes: dict[str, Any]
    events: list[tuple[str, dict[str, Any]]]


class Collector:
    def __init__(self) -> None:
        self.spans: list[Span] = []

    def __call__(self, request: Request) -> Reply:
        if (request.target, request.headers["Content-Type"]) != ("/v1/traces", "application/x-protobuf"):
            return Reply(status=404)
        body = gzip.decompress(request.body) if request.headers["Content-Encoding"] == "gzip" else request.body
        for group in ExportTraceServiceRequest.FromString(body).resource_spans:
            for span in (span for scope in group.scope_spans for span in scope.spans):
                events = [(event.name, _plain(event.attributes)) for event in span.events]
                self.spans.append(Span(span, _plain(group.resource.attributes), _plain(span.attributes), events))
        return Reply(headers={"Content-Type": "application/x-protobuf"})

    def named(self, name: str) -> list[Span]:
        return [span for span in self.spans if span.message.name == name]


def _plain(attributes: Iterable[Any]) -> dict[str, Any]:
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in attributes}
