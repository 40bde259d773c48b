"""The server's way to everything that it shows: a question to the keeper. It blocks."""

import json
import socket
from typing import Any, TypeVar

from sandboxd.console import menu
from sandboxd.errors import Refusal
from sandboxd.feedback.asking import with_query
from sandboxd.processes.channel import Channel, decode

PATIENCE_SECONDS = 300
NO_ANSWER = "the daemon does not answer; start it, and reload this page"
_T = TypeVar("_T")


class Declined(Refusal):
    def __init__(self, reason: str, status: int = 422) -> None:
        super().__init__(reason)
        self.status = status


class Source:
    def __init__(self, keeper: socket.socket) -> None:
        self._keeper = keeper

    def get(self, expected: type[_T], path: str, **query: object) -> _T:
        return self.ask(expected, menu.Ask("GET", address(f"/v1/{path}", **query)))

    def post(self, path: str, **body: object) -> None:
        self.call("POST", f"/v1/{path}", body)

    def call(self, method: str, path: str, body: object = None) -> Any:
        """As a client of the daemon has it."""
        return json.loads(self.fetch(menu.Ask(method, path, body)) or b"null")

    def ask(self, expected: type[_T], request: menu.Request) -> _T:
        reply: _T = decode(self.fetch(request), expected)
        return reply

    def fetch(self, request: menu.Request) -> bytes:
        ours, theirs = socket.socketpair()
        try:
            with ours:
                with theirs:
                    socket.send_fds(self._keeper, [b"?"], [theirs.fileno()])
                ours.settimeout(PATIENCE_SECONDS)
                (channel := Channel(ours)).send(request)
                answer, _ = channel.receive(menu.Answer)
                if answer.refusal is not None:
                    raise Declined(answer.refusal, answer.status)
                with ours.makefile("rb") as reply:
                    return reply.read()
        except (OSError, EOFError):
            raise Declined(NO_ANSWER, 503) from None


def address(path: str, **query: object) -> str:
    """A form sends the fields that were left empty too."""
    return with_query(path, {name: value for name, value in query.items() if value != ""})
