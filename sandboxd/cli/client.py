"""A small HTTP client for the daemon's socket. http.client takes longer to import than a jail does to build."""

from __future__ import annotations

import _socket
import json
import os
import sys
from io import BufferedReader, FileIO

from sandboxd import __version__
from sandboxd.api import SOCKET_HEADER, VERSION_HEADER
from sandboxd.errors import Refusal, own_path

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

DEFAULT_SOCKET = "/run/sandboxd/sandboxd.sock"
DEFAULT_STATE_DIR = "/var/lib/sandboxd"
_JOIN = "Join the group with `sudo groupadd -f sandboxd && sudo usermod -aG sandboxd $USER`"
_MAX_REDIRECTS = 3
_BUFFER_BYTES = 1 << 16
_DAEMON_VARIABLES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "DOCKER_HOST")


class Refused(Refusal):
    def __init__(self, problem: dict[str, Any], status: int = 0) -> None:
        super().__init__(problem["error"])
        self.problem, self.status = problem, status


class Connection(_socket.socket):
    """The module `socket` takes 2 ms to import, and adds nothing that is needed here but `with`."""

    def __enter__(self) -> Connection:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Daemon:
    """The daemon to talk to: the one named or installed, or else for root a private one, for this command."""

    def __init__(self, needs: tuple[str, ...] = (), may_be_private: bool = True) -> None:
        """`needs` says what a private daemon should start loading at once."""
        named = os.environ.get("SANDBOXD_SOCKET")
        self._address = self._public = named or DEFAULT_SOCKET
        self._private: tuple[int, _socket.socket] | None = None
        self._first: Connection | None = None
        try:
            self._first = self._dial()
        except PermissionError:
            raise Refusal(
                f"you may not use {self._address}. {_JOIN}, restart the daemon if the group is new, and log in again"
            ) from None
        except OSError as error:
            if named:
                raise Refusal(
                    f"no daemon answers at SANDBOXD_SOCKET={named} ({error.strerror or error}); start one with "
                    f"`sudo {own_path()} serve --socket {named}`, or unset the variable"
                ) from None
            if not may_be_private:
                raise Refusal(
                    f"no daemon answers at {self._address}; start it with `sudo systemctl start sandboxd`"
                ) from None
            if os.geteuid() != 0:
                raise Refusal(
                    f"no daemon answers at {self._address}. Install one with `sudo make install`, or start one with "
                    f"`sudo {own_path()} serve`. {_JOIN} first, and log in again. Root needs none: "
                    f'`sudo --preserve-env=HOME,YOUR_KEY env PATH="$PATH" {own_path()} ...`'
                ) from None
            self._start_private(needs)

    @property
    def is_private(self) -> bool:
        return self._private is not None

    def close(self) -> None:
        """Waits until a private daemon has left nothing behind."""
        if self._private:
            (pid, lifeline), self._private = self._private, None
            lifeline.close()
            os.waitpid(pid, 0)

    def call(self, method: str, path: str, body: object = None) -> Any:
        address = self._address
        try:
            with self.open(method, path, body) as reply:
                return json.loads(reply.read() or b"null")
        finally:
            if self._address.startswith("@"):  # another command's private daemon goes when its run does
                self._address = address

    def open(self, method: str, path: str, body: object = None, accept: str = "*/*") -> BufferedReader:
        """The body of a successful reply, from whichever daemon this one says to ask."""
        for _ in range(_MAX_REDIRECTS):
            try:
                return self._ask(method, path, body, accept)
            except Refused as refusal:
                if not (other := refusal.problem.get("socket")):
                    raise
                self._address = other  # the same, if a new daemon has just taken it over
        return self._ask(method, path, body, accept)

    def _ask(self, method: str, path: str, body: object, accept: str) -> BufferedReader:
        """With HTTP/1.0 the reply is not chunked, and ends when the connection does."""
        content = b"" if body is None else json.dumps(body).encode()
        head = (
            f"{method} {path} HTTP/1.0\r\n{VERSION_HEADER}: {__version__}\r\n"
            f"Accept: {accept}\r\nContent-Length: {len(content)}\r\n\r\n"
        )
        try:
            with self.connect() as connection:
                connection.sendall(head.encode() + content)
                reply: BufferedReader = BufferedReader(FileIO(connection.detach()), _BUFFER_BYTES)
            status = reply.readline()
            while header := reply.readline().strip():
                name, _, value = os.fsdecode(header).partition(": ")
                if name == SOCKET_HEADER:
                    self._address = value
        except OSError:
            status = b""
        if not status:
            raise self.lost()
        if status.split()[1].startswith(b"2"):
            return reply
        with reply:
            text = reply.read()
        problem = json.loads(text) if text.startswith(b"{") else {"error": text.decode(errors="replace")}
        raise Refused(problem, int(status.split()[1]))

    def connect(self) -> Connection:
        first, self._first = self._first, None
        try:
            return first or self._dial()
        except FileNotFoundError:  # that daemon has finished, or this is a container with only the public socket
            self._address = self._public
            return self._dial()

    def lost(self) -> Refusal:
        last_word = b""
        if self._private:
            self._private[1].shutdown(_socket.SHUT_WR)
            last_word = self._private[1].recv(4096)
        return Refusal(os.fsdecode(last_word) or "the daemon died; the run, if it had begun, has been ended")

    def _dial(self) -> Connection:
        connection = Connection(_socket.AF_UNIX)
        connection.connect("\0" + self._address[1:] if self._address.startswith("@") else self._address)
        # A request carries the caller's keys.
        if connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)[4:8] != bytes(4):
            raise Refusal(f"whatever listens on {self._address} is not root, so it is not sandboxd")
        return connection

    def _start_private(self, needs: tuple[str, ...]) -> None:
        """The socket is bound here, so requests can queue while the daemon loads. It has no file to leave behind."""
        self._address = f"@sandboxd-{os.urandom(8).hex()}"
        state = os.environ.get("SANDBOXD_STATE_DIR") or DEFAULT_STATE_DIR
        config = os.environ.get("SANDBOXD_CONFIG", "")
        command = [sys.executable, "-I", "-X", "utf8", "-m", "sandboxd.api.daemon", state, config, *needs]
        environment = {name: os.environ[name] for name in _DAEMON_VARIABLES if name in os.environ}
        environment |= {name: value for name, value in os.environ.items() if name.startswith("OTEL_")}
        ours, other = _socket.socketpair()
        with Connection(fileno=other.detach()) as theirs, Connection(_socket.AF_UNIX) as listener:
            listener.bind("\0" + self._address[1:])
            listener.listen()
            stdio = [(os.POSIX_SPAWN_DUP2, listener.fileno(), 0), (os.POSIX_SPAWN_DUP2, theirs.fileno(), 1)]
            self._private = (
                os.posix_spawn(sys.executable, command, environment, file_actions=stdio, setsid=True),
                ours,
            )
