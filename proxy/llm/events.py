"""What an LLM proxy reports."""

from collections.abc import Callable

from msgspec import Struct


class Usage(Struct):
    """Tokens. No token is in two of the first four; `reasoning` is the part of `output` spent thinking."""

    input: int = 0
    cache_read: int = 0
    cache_write: int = 0
    output: int = 0
    reasoning: int = 0


class ModelCallStarted(Struct, tag="llm.request", frozen=True):
    """Written before the provider is called, so a call that never ends is on record too."""

    call: int
    provider: str
    endpoint: str
    model: str | None
    request_bytes: int


class ModelCallEnded(Struct, tag="llm.call", frozen=True, omit_defaults=True):
    call: int
    provider: str
    endpoint: str
    model: str | None
    status: int | None
    seconds: float
    usage: Usage | None
    error: str | None = None


class ModelCallRefused(Struct, tag="llm.refused", frozen=True):
    provider: str | None
    endpoint: str
    reason: str


ProxyEvent = ModelCallStarted | ModelCallEnded | ModelCallRefused
Sink = Callable[[ProxyEvent], None]
