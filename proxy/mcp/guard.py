"""What stands between the agent and a server whose tools the gateway understands."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, Protocol

Json = dict[str, Any]
Forward = Callable[[str, Json], Awaitable[Json]]  # a tool's name and arguments, to its result


class Denied(Exception):
    """The agent reads both, and so does the run's summary."""

    def __init__(self, reason: str, fix: str | None = None) -> None:
        super().__init__(f"{reason}; {fix}" if fix else reason)
        self.reason, self.fix = reason, fix


class Vetted(NamedTuple):
    result: Json
    withheld: int = 0  # items taken out of it


class Guard(Protocol):
    def offer(self, tool: Json) -> Json | None:
        """A tool of the server's as the agent sees it listed, or None to leave it out."""

    async def call(self, tool: str, arguments: Json, forward: Forward) -> Vetted:
        """Raises Denied. Any other exception denies too."""
