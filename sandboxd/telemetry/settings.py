"""Reads the OTEL_* variables. The SDK would pass over a value that it cannot use; here that is a refusal."""

import math
import os
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import urlsplit

from sandboxd.errors import Refusal

_HEADER = re.compile(r"""\s*[\w!#$%&'*+.^`|~-]+\s*=[^";\\\x00-\x1f\x7f-\U0010ffff]*\s*""", re.ASCII)
_SAMPLERS = [f"{base}{name}" for base in ("parentbased_", "") for name in ("always_on", "always_off", "traceidratio")]


class Tracing(NamedTuple):
    """What the SDK, which reads the rest itself, must be told."""

    timeout_seconds: float
    certificate: str | None


def read_tracing(variables: Mapping[str, str]) -> Tracing | None:
    """None if traces are off. A refusal never repeats a URL or a header, which may hold a key."""

    def otlp(suffix: str) -> str:
        specific = f"OTEL_EXPORTER_OTLP_TRACES_{suffix}"
        return specific if variables.get(specific) else f"OTEL_EXPORTER_OTLP_{suffix}"

    def choice(name: str, choices: Collection[str], hint: str = "") -> str:
        if (value := variables.get(name, "").lower()) and value not in choices:
            raise Refusal(f"{name}={value[:40]!r} is not supported; use {' or '.join(choices)}{hint}")
        return value

    def number(name: str, default: float, least: float, most: float, expected: str) -> float:
        with suppress(ValueError):
            if least <= (value := float(variables.get(name) or default)) <= most and math.isfinite(value):
                return value
        raise Refusal(f"{name} must be {expected}")

    if variables.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return None
    exporter, endpoint = choice("OTEL_TRACES_EXPORTER", ("otlp", "none")), variables.get(otlp("ENDPOINT"))
    if exporter == "none" or not (exporter or endpoint):
        return None
    choice(otlp("PROTOCOL"), ["http/protobuf"], ", usually on port 4318, or set OTEL_TRACES_EXPORTER=none")
    choice(otlp("COMPRESSION"), ("gzip", "deflate", "none"))
    if endpoint and not _is_http(endpoint):
        raise Refusal(f"{otlp('ENDPOINT')} must be a URL such as http://collector:4318")
    if any(pair.strip() and not _HEADER.fullmatch(pair) for pair in variables.get(otlp("HEADERS"), "").split(",")):
        raise Refusal(f"{otlp('HEADERS')} must have the form NAME=VALUE,NAME=VALUE, with values percent-encoded")
    for name in map(otlp, ("CERTIFICATE", "CLIENT_CERTIFICATE", "CLIENT_KEY")):
        if (path := variables.get(name)) and not os.path.isfile(path):
            raise Refusal(f"{name} must name a PEM file, and there is none at {path}")
    if choice("OTEL_TRACES_SAMPLER", _SAMPLERS).endswith("ratio"):
        number("OTEL_TRACES_SAMPLER_ARG", 1, 0, 1, "a number from 0 to 1")
    # Milliseconds, as the specification has it. Python's SDK would read seconds.
    timeout = number(otlp("TIMEOUT"), 10_000, 1, math.inf, "a number of milliseconds, at least 1")
    return Tracing(timeout / 1000, variables.get(otlp("CERTIFICATE")))


def _is_http(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
