"""All that the web server can ask of the process that started it, which has the caller's rights and keys.

Nothing here names a command, a file or a policy, so a server that was taken over cannot start a run of its own.
"""

import re
from datetime import datetime
from typing import Any, Literal

from msgspec import Struct

from sandboxd.processes.channel import Message

MAX_TASK_LENGTH = 20_000
MAX_REPLY_BYTES = 64 << 20
ID = r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}"

_QUERY = r"(\?[A-Za-z0-9_.~%+=&-]*)?"
_PATHS = {
    "GET": rf"(history/(runs(/{ID}(/events)?)?|summary|denials|spend)|runs/{ID}/diff|approvals(/{ID})?"
    rf"|enclaves/ledger|outcomes/tallies|lessons){_QUERY}",
    "POST": rf"history/runs/{ID}/stop|runs/{ID}/(apply|discard)|approvals/{ID}/decision|lessons",
    "PUT": rf"lessons/{ID}",
    "DELETE": rf"lessons/{ID}",
}


class Settings(Message, frozen=True):
    """The server's first message, with the listening socket."""

    token: str
    names: list[str]  # that a request's Host may be, besides an address
    caller: str


class Ask(Message, frozen=True):
    """A request to the daemon. `Answer` is followed by the reply's bytes, which the keeper does not parse."""

    method: str
    path: str
    body: Any = None

    @property
    def is_on_the_menu(self) -> bool:
        return self.method in _PATHS and bool(re.fullmatch(f"/v1/(?:{_PATHS[self.method]})", self.path))


class ListWorkflows(Message, frozen=True):
    pass


class Start(Message, frozen=True):
    workflow: str  # a name that is looked up, never a path
    task: str
    engine: str
    apply: bool


class ListLaunches(Message, frozen=True):
    with_output_of: int | None = None


class Cancel(Message, frozen=True):
    launch: int


Request = Ask | ListWorkflows | Start | ListLaunches | Cancel


class Answer(Message, frozen=True):
    refusal: str | None = None
    status: int = 422


class Offered(Struct, frozen=True):
    id: str
    description: str = ""
    engine: str = ""
    problem: str | None = None


class Catalogue(Struct, frozen=True):
    repository: str
    workflows: list[Offered]
    engines: list[str]
    can_write: bool


class Launch(Struct):
    number: int
    order: Start
    started: datetime
    state: Literal["running", "succeeded", "failed", "cancelled"] = "running"
    output: str = ""
