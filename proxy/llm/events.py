"""What an LLM proxy reports."""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct

from firewall.alerts import Alert

BudgetName = Literal["max-ai-credits", "max-turns", "max-daily-ai-credits", "max-cache-misses", "max-permission-denied"]


class Usage(Struct):
    """Tokens. No token is in two of the first four; `reasoning` is the part of `output` spent thinking."""

    input: int = 0
    cache_read: int = 0
    cache_write: int = 0
    output: int = 0
    reasoning: int = 0

    def add(self, other: "Usage") -> None:
        for name in self.__struct_fields__:
            setattr(self, name, getattr(self, name) + getattr(other, name))


class ModelCallStarted(Struct, tag="llm.request", frozen=True, omit_defaults=True):
    """Written before the provider is called, so a call that never ends is on record too."""

    call: int
    provider: str
    endpoint: str
    model: str | None
    request_bytes: int
    reserved: float = 0  # credits
    alias: str | None = None  # what the client asked for, if that was one
    output_limit: int | None = None  # if a budget lowered it
    removed: dict[str, str] = {}  # each provider-side tool taken out, with the grant that would keep it


class ModelCallEnded(Struct, tag="llm.call", frozen=True, omit_defaults=True):
    call: int
    provider: str
    endpoint: str
    model: str | None
    status: int | None
    seconds: float
    usage: Usage | None
    credits: float
    error: str | None = None
    estimated: bool = False  # the provider gave no final count, so what was reserved is charged
    unpriced: bool = False  # the default price was used
    transcript: str | None = None  # the SHA-256 of its line in transcripts.jsonl
    upstream: str | None = None  # HOST:PORT
    streamed: bool = False
    response_bytes: int | None = None


class ModelCallRefused(Struct, tag="llm.refused", frozen=True, omit_defaults=True):
    provider: str | None
    endpoint: str
    status: int
    reason: str
    fix: str | None = None
    budget: BudgetName | None = None


ProxyEvent = ModelCallStarted | ModelCallEnded | ModelCallRefused | Alert
Sink = Callable[[ProxyEvent], None]
