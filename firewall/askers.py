"""Which program asked for a host. Only something inside the jail can tell, so the firewall asks it."""

import socket
from contextlib import suppress

from firewall.events import HostAsked, Sink
from firewall.reactor import Stream

TRIES_PER_HOST = 3  # each costs a search of the jail's processes
MAX_HOSTS = 1000
ANSWER_SECONDS = 0.25


class Askers:
    """A question is `NUMBER PROTOCOL PORT`, for a client's port; the answer is `NUMBER NAME`."""

    def __init__(self, jail: socket.socket, sink: Sink) -> None:
        jail.settimeout(ANSWER_SECONDS)
        self._jail, self._sink = jail, sink
        self._answers: dict[str, list[str]] = {}
        self._questions = 0

    def note_client(self, host: str, client: Stream) -> None:
        if self._wants(host):
            self.note(host, "tcp", client.socket.getpeername()[1])

    def note(self, host: str, protocol: str, client_port: int) -> None:
        """Blocks: the program must still be waiting for its answer when it is looked for."""
        if self._wants(host):
            known, name = self._answers.setdefault(host, []), self._ask(protocol, client_port)
            if name and name not in known:
                self._sink(HostAsked(host, name))
            known.append(name)

    def _wants(self, host: str) -> bool:
        known = self._answers.get(host)
        return len(self._answers) < MAX_HOSTS if known is None else len(known) < TRIES_PER_HOST

    def _ask(self, protocol: str, port: int) -> str:
        self._questions += 1
        with suppress(OSError):
            self._jail.send(f"{self._questions} {protocol} {port}".encode())
            while answer := self._jail.recv(64):
                number, _, name = answer.decode(errors="replace").partition(" ")
                if number == str(self._questions):  # and not one that was given up on
                    return name
        return ""
