"""The daemon's hold on warm parents and on the processes that they fork."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from sandboxd.errors import Refusal
from sandboxd.processes.channel import Failed, Message, Ready, decode, frame, receive_header


class Died(Refusal):
    """A process went away without a word."""


def python_command(module: str, *arguments: str) -> list[str]:
    return [sys.executable, "-I", "-X", "utf8", "-m", module, *arguments]


def start_clean(command: list[str], stdin: socket.socket, inherits: Sequence[int] = ()) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        command,
        stdin=stdin.fileno(),
        stdout=subprocess.DEVNULL,
        pass_fds=inherits,
        env={},
        cwd="/",
        start_new_session=True,
    )


async def readable(fd: int) -> None:
    loop = asyncio.get_running_loop()
    ready: asyncio.Future[None] = loop.create_future()
    loop.add_reader(fd, lambda: None if ready.done() else ready.set_result(None))
    try:
        await ready
    finally:
        loop.remove_reader(fd)


class Child:
    """What it sends is decoded against a type and trusted no further."""

    def __init__(self, name: str, sock: socket.socket) -> None:
        sock.setblocking(False)
        self.name = name
        self._socket = sock
        self._pidfd: int | None = None

    async def greet(self) -> None:
        _, (self._pidfd,) = await self.receive(Ready)

    async def send(self, message: Message, fds: Sequence[int] = ()) -> None:
        data = frame(message)
        try:
            while (sent := _try_to_send(self._socket, data, fds)) is None:
                await asyncio.sleep(0.005)
            if rest := data[sent:]:
                await asyncio.get_running_loop().sock_sendall(self._socket, rest)
        except ConnectionError:
            raise self._died() from None

    async def receive(self, expected: Any) -> tuple[Any, list[int]]:
        """Raises Refusal if the child reports a failure or dies."""
        size, fds = await self._when_readable(lambda: receive_header(self._socket))
        body = bytearray()
        while len(body) < size:
            if not (more := await self._when_readable(partial(self._socket.recv, size - len(body)))):
                raise self._died()
            body += more
        message = decode(body, expected | Failed)
        if isinstance(message, Failed):
            raise Refusal(message.reason)
        return message, fds

    async def _when_readable(self, read: Callable[[], Any]) -> Any:
        while True:
            try:
                return read()
            except BlockingIOError:
                await readable(self._socket.fileno())
            except (EOFError, ConnectionError):
                raise self._died() from None

    def _died(self) -> Died:
        return Died(f"the {self.name} died")

    @property
    def is_idle(self) -> bool:
        """Alive, with nothing to say."""
        try:
            self._socket.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def dismiss(self) -> None:
        """Ask it to finish."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def kill(self) -> None:
        if self._pidfd is not None:
            with contextlib.suppress(ProcessLookupError):
                signal.pidfd_send_signal(self._pidfd, signal.SIGKILL)

    async def close(self) -> None:
        """Kill it and wait until it is gone. A jail's init is gone only when its whole jail is."""
        self.kill()
        self._socket.close()
        pidfd, self._pidfd = self._pidfd, None
        if pidfd is not None:
            try:
                await readable(pidfd)
            finally:
                os.close(pidfd)


class WarmParent:
    """Started on first use, and again if it dies."""

    def __init__(self, name: str, command: list[str], inherits: Sequence[int] = ()) -> None:
        self.name = name
        self._command, self._inherits = command, inherits
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self.on_death: Callable[[str], None] = lambda reason: None
        self._watched: int | None = None

    def start(self) -> socket.socket:
        if not self._running:
            ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            with theirs:
                process = start_clean(self._command, theirs, self._inherits)
            ours.setblocking(False)
            self._running = process, ours
        return self._running[1]

    async def fork(self) -> Child:
        requests = self.start()
        if self._watched is None:
            self._watched = requests.fileno()
            asyncio.get_running_loop().add_reader(self._watched, self._bury)
        ours, theirs = socket.socketpair()
        child = Child(self.name, ours)
        try:
            with theirs:
                while not _hand_over(requests, theirs):
                    await asyncio.sleep(0.005)
            await child.greet()
        except BaseException:
            await child.close()
            raise
        return child

    def _bury(self) -> None:
        self.stop()
        self.on_death(f"the parent of the {self.name} died")

    def stop(self) -> None:
        if self._watched is not None:
            asyncio.get_running_loop().remove_reader(self._watched)
            self._watched = None
        if self._running:
            (process, requests), self._running = self._running, None
            process.kill()
            process.wait()
            requests.close()


def _try_to_send(sock: socket.socket, data: bytes, fds: Sequence[int]) -> int | None:
    with contextlib.suppress(BlockingIOError):
        return socket.send_fds(sock, [data], fds)
    return None


def _hand_over(requests: socket.socket, channel: socket.socket) -> bool:
    """False while the parent's queue is full. If the parent is dead, the channel's closing says so."""
    try:
        socket.send_fds(requests, [b"\0"], [channel.fileno()])
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True
