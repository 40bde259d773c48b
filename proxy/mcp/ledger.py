"""Puts every call on record, however it ends."""

import asyncio
import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import msgspec
from mcp.shared.exceptions import MCPError

from firewall.canaries import CanaryWatch
from proxy.mcp.events import Sink, ToolCallEnded, ToolCallStarted, Verdict
from proxy.mcp.guard import Denied
from proxy.mcp.hosting import Failure
from proxy.mcp.masks import Masks

MAX_ARGUMENTS_LENGTH = 32_000
MAX_NAME_LENGTH = 200
MAX_REASON_LENGTH = 2000
_LONGEST_CREDENTIAL = 4000


@dataclass
class Entry:
    """What the caller learns along the way."""

    verdict: Verdict = "answered"
    result_bytes: int = 0
    withheld: int = 0
    file: str | None = None
    unlisted: bool = False


class Ledger:
    def __init__(self, sink: Sink, masks: Masks, redact: Callable[[str], str], canaries: dict[str, str]) -> None:
        """`redact` masks whatever has the shape of a credential."""
        self._sink, self._masks, self._redact = sink, masks, redact
        self._canaries = CanaryWatch(canaries, sink)
        self._numbers = itertools.count(1)

    @contextmanager
    def call(self, server: str, tool: str, arguments: object) -> Iterator[Entry]:
        raw, began, entry = msgspec.json.encode(arguments), time.monotonic(), Entry()
        self._canaries.check(raw, f"a call to the MCP server {server}")
        text = self._shown(raw.decode(), MAX_ARGUMENTS_LENGTH)
        about = next(self._numbers), server, self._shown(tool, MAX_NAME_LENGTH), text
        self._sink(ToolCallStarted(*about))
        reason = fix = None
        try:
            yield entry
        except BaseException as error:
            entry.verdict, reason, fix = _judge(error)
            raise
        finally:
            measures = len(raw), entry.result_bytes, round(time.monotonic() - began, 6)
            why = reason and self._shown(reason, MAX_REASON_LENGTH), fix and self._shown(fix, MAX_REASON_LENGTH)
            self._sink(
                ToolCallEnded(*about, entry.verdict, *measures, *why, entry.withheld, entry.file, entry.unlisted)
            )

    def _shown(self, text: str, most: int) -> str:
        """Masked before it is cut, or half a secret would stay."""
        if len(text := self._masks.text(text)) <= most:
            return self._redact(text)
        tail = most // 8  # or padding could hide what a call was really for
        start, end = (
            self._redact(text[: most - tail + _LONGEST_CREDENTIAL]),
            self._redact(text[-tail - _LONGEST_CREDENTIAL :]),
        )
        return f"{start[: most - tail]}[cut]{end[-tail:]}"


def _judge(error: BaseException) -> tuple[Verdict, str | None, str | None]:
    match error:
        case Denied():
            return "denied", error.reason, error.fix
        case MCPError():
            return "error", error.message, None
        case TimeoutError():
            return "timeout", "it did not answer in time", "raise its `timeout`"
        case asyncio.CancelledError():
            return "cancelled", None, None
    return "failed", explain(error), None


def explain(error: BaseException) -> str:
    """The words of an error that was not foreseen could quote what a filter was about to withhold."""
    if isinstance(error, TimeoutError):
        return "it did not answer in time"
    return str(error) if isinstance(error, Failure) else f"the gateway could not handle it ({type(error).__name__})"
