"""What a gateway reports."""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct

from firewall.alerts import Alert

# "error" is the server's own answer; "failed" is the lack of one.
Verdict = Literal["answered", "error", "denied", "timeout", "cancelled", "failed"]


class ToolCallStarted(Struct, tag="mcp.request", frozen=True):
    """Written before the server is called, so a call that never ends is on record too."""

    call: int
    server: str
    tool: str  # or a method, such as resources/read
    arguments: str  # JSON, with credentials masked, and cut if it is long


class ToolCallEnded(Struct, tag="mcp.call", frozen=True, omit_defaults=True):
    call: int
    server: str
    tool: str
    arguments: str
    verdict: Verdict
    request_bytes: int
    result_bytes: int
    seconds: float
    reason: str | None = None
    fix: str | None = None
    withheld: int = 0  # items that a filter took out
    file: str | None = None  # where the jail finds a large result
    unlisted: bool = False  # the name is the agent's, and not one that the server offers


class ServerChanged(Struct, tag="mcp.server", frozen=True, omit_defaults=True):
    server: str
    state: Literal["started", "stopped"]
    reason: str | None = None


class OutputProposed(Struct, tag="output.proposed", frozen=True, omit_defaults=True):
    kind: str | None  # None if there is no such type
    state: Literal["validated", "rejected"]
    reason: str
    item: int | None = None  # its line in proposals.jsonl
    sha256: str | None = None  # of that line, with its newline


GatewayEvent = ToolCallStarted | ToolCallEnded | ServerChanged | OutputProposed | Alert
Sink = Callable[[GatewayEvent], None]
